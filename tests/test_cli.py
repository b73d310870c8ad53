import json
import os
import shutil
import subprocess
import sys

import pytest

from segcli import checkpoint, console
from segcli.cli import main
from segcli.config.model import ModelConfig
from segcli.training.planning.sweep import combinations
from tests.conftest import TINY

COMMANDS = [
    "train",
    "eval",
    "export",
    "predict",
    "tune",
    "suggest",
    "audit",
    "check",
    "compare",
    "info",
    "label",
]


def test_help_answers_without_torch():
    script = f"""
import sys
from segcli.cli import main
for command in [[], *([name] for name in {COMMANDS})]:
    try:
        main([*command, "--help"])
    except SystemExit as stop:
        assert stop.code == 0
assert "torch" not in sys.modules
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert all(f"segcli {name}" in finished.stdout for name in COMMANDS)
    assert "<bool>" not in finished.stdout


def test_info_says_which_kernels_run_and_what_a_checkpoint_holds(cli, tiny_run):
    facts = cli("info", tiny_run, "--json").json()
    assert facts["backends"]["cpu"] == "native"
    assert "cuda" in facts["backends"] and "cpu" in facts["devices"]
    assert (facts["model"]["name"], len(facts["model"]["classes"])) == ("mini", 4)
    assert f"{cli('eval', tiny_run, '--json').json()['images']} images" in cli("info", tiny_run).out
    assert f"native: {facts['reasons']['cpu']}" in cli("info").out


@pytest.mark.parametrize("command", ["eval", "export", "info", "compare"])
def test_a_missing_model_is_named(cli, command, tmp_path):
    finished = cli(command, tmp_path / "[bold]nothing")
    assert finished.code == 2
    assert "[bold]nothing does not exist" in finished.err and not finished.out


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("eval --json", "MODEL"),
        ("check --jsn --json", "--jsn"),
        ("evl --json", "evl"),
        ("info x --json", "x"),
    ],
)
def test_a_failure_prints_json(cli, line, problem):
    finished = cli(*line.split())
    document = json.loads(finished.out)
    assert finished.code == 2 and problem in document["problems"][0] and document["warnings"] == []


def test_json_holds_the_warnings_of_a_success_and_of_a_failure(cli, tiny_run, tmp_path):
    checkpoint.save(checkpoint.load(tiny_run), tmp_path / checkpoint.LAST)
    for words in ["info"], ["eval", "--split=none"]:
        document = json.loads(cli(*words, tmp_path, "--json").out)
        assert "Using last" in document["warnings"][0] and ("problems" in document) == ("eval" in words)


def test_a_crash_prints_json(monkeypatch, capsys):
    monkeypatch.setattr("segcli.cli.info._installation", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["info", "--json"])
    assert json.loads(capsys.readouterr().out)["problems"] == ["ZeroDivisionError: division by zero"]


def test_a_light_install_says_what_it_lacks(tiny_run, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from segcli.cli import main; main()"
    command = [sys.executable, "-c", script, "predict", tiny_run, tmp_path, "--out", tmp_path, "--json"]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == 1 and "A light install runs only" in finished.stderr
    assert "torch" in json.loads(finished.stdout)["problems"][0] and "Traceback" not in finished.stderr


def test_a_pipe_that_lacks_a_character_gets_its_code(tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "細胞")
    command = [sys.executable, "-m", "segcli", "check", "--data", data]
    finished = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert finished.returncode == 0 and rb"\u7d30" in finished.stdout, finished.stderr


def test_long_lines_break_between_words_but_commands_stay_whole():
    path = "/a/long-path/" * 3
    assert console.wrapped(f"data    {path} holds ten images", 30).splitlines() == [
        "data",
        f"        {path}",
        "        holds ten images",
    ]
    assert "\n" not in console.wrapped(f"  segcli eval {path} --split test", 30)


def test_a_terminal_hears_of_a_command_before_torch_loads():
    script = """
import sys
sys.addaudithook(lambda event, arguments: event == "import" and arguments[0] == "torch" and sys.exit(7))
from segcli.cli import main
tune = "tune m --class c --recall 1 --out o"
for command in ("train", "eval m", "predict m i --out o", "export m", "compare m", "info", tune):
    try:
        main(command.split())
    except SystemExit as stop:
        assert stop.code == 7
"""
    environment = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (finished.returncode, finished.stderr.count("Loading PyTorch")) == (0, 7), finished.stderr


def test_another_encoder_is_named():
    assert ModelConfig("resnet18").title == "resnet18"
    assert "resnet50" in ModelConfig("resnet18", encoder="resnet50").title


def test_users_text_cannot_steer_the_terminal():
    assert console.printable("a\x1b[2Jb\r\u202eé\udcff") == r"a\x1b[2Jb\r\u202eé\udcff"


@pytest.mark.parametrize(
    ("flag", "setting"),
    [("--epochs", "train.epochs"), ("--batch-size", "train.batch_size"), ("--model", "model")],
)
def test_a_setting_written_as_a_flag_gets_its_spelling(cli, flag, setting):
    finished = cli("train", flag, "3")
    assert finished.code == 2 and f"Write {setting}=VALUE" in finished.err


@pytest.mark.parametrize("flag", ["--teacher", "--init"])
def test_a_models_name_is_not_taken_for_a_run(cli, flag):
    finished = cli("train", flag, "dinov2")
    assert finished.code == 2 and "Train one with model=dinov2" in finished.err


@pytest.mark.parametrize(
    "words", [["info"], ["compare"], ["train", "--config"], ["train", "model=mini", "--data"]]
)
def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, words):
    finished = cli(*words, "~no-such-user")
    assert finished.code == 2 and "~no-such-user" in finished.err


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has drives")
@pytest.mark.parametrize("path", [r"C:\Users\ann", "c:/Users/ann", "C:Usersann"])
@pytest.mark.parametrize(
    "line",
    [
        "train --data PATH",
        "train --out PATH train.max_steps=1",
        "train --config PATH",
        "train --config mine.yaml",
        "train --init PATH",
        "check --data PATH",
        "check --data DATA --preview PATH",
        "eval RUN --data PATH",
        "export RUN --out PATH",
        "predict PATH DATA --out masks",
        "predict RUN PATH --out masks",
        "predict RUN DATA --out PATH",
    ],
)
def test_a_drive_letter_is_refused(cli, tiny_run, tiny_data, tmp_path, monkeypatch, line, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(f"data.root: {path}")
    words = {"PATH": path, "RUN": tiny_run, "DATA": tiny_data / "images"}
    finished = cli(*(words.get(word, word) for word in line.split()))
    assert finished.code == 2 and f"{path} starts with the Windows drive" in finished.err
    assert [file.name for file in tmp_path.iterdir()] == ["mine.yaml"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no colons in names")
def test_a_name_like_a_drive_works_as_a_full_path_and_once_it_exists(
    cli, tiny_run, tiny_data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    image = min((tiny_data / "images").rglob("*.png"))
    for out in tmp_path / "C:/masks", "C:/more", "a:1":
        assert cli("predict", tiny_run, image, "--out", out).code == 0
        assert (tmp_path / out / image.name).is_file()


def test_a_run_trained_on_windows_opens(tiny_run, tmp_path):
    saved = checkpoint.load(tiny_run)
    saved.config.data.root = r"C:\data\photos"
    checkpoint.save(saved, tmp_path / checkpoint.BEST)
    assert checkpoint.load(tmp_path).config.data.root == r"C:\data\photos"


def test_compare_opens_folders_of_runs_and_names_the_settings_that_differ(cli, tiny_run, tmp_path):
    saved = checkpoint.load(tiny_run)
    checkpoint.save(saved, tmp_path / "first" / checkpoint.BEST)
    saved.config.seed = 7
    checkpoint.save(saved, tmp_path / "sweep/other" / checkpoint.BEST)
    finished = cli("compare", tmp_path)
    assert "seed=7" in finished.out and "warning" not in finished.err


def test_a_sweep_goes_on_after_a_run_that_cannot_start(cli, tiny_data, tmp_path):
    settings = ("train.max_steps=1", "loss.class_weights=none,[1,2],sqrt")
    finished = cli("train", "-m", "--data", tiny_data, "--out", tmp_path, *TINY, *settings)
    assert finished.code == 1 and "has 2 entries" in finished.err and "1 of the 3 runs failed" in finished.err
    assert "loss.class_weights=sqrt" in finished.out


def test_a_sweep_keeps_a_quoted_path_whole():
    assert list(combinations(["train.init='/Ann's, old/run'"]).values()) == [["train.init='/Ann's, old/run'"]]
