import subprocess
import sys
from dataclasses import replace

import pytest

from segcli import checkpoint, console
from segcli.training.planning.sweep import combinations
from tests.conftest import TINY

COMMANDS = ["train", "eval", "export", "predict", "check", "compare", "info"]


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


def test_info_says_which_kernels_run_and_what_a_checkpoint_holds(cli, tiny_run):
    facts = cli("info", tiny_run, "--json").json()
    assert facts["backends"]["cpu"] == "native"
    assert "cuda" in facts["backends"] and "cpu" in facts["devices"]
    assert (facts["model"]["name"], len(facts["model"]["classes"])) == ("mini", 4)
    assert f"native: {facts['reasons']['cpu']}" in cli("info").out


@pytest.mark.parametrize("command", ["eval", "export", "info", "compare"])
def test_a_missing_model_is_named(cli, command, tmp_path):
    finished = cli(command, tmp_path / "[bold]nothing")
    assert finished.code == 2
    assert "[bold]nothing does not exist" in finished.err and not finished.out


def test_users_text_cannot_steer_the_terminal():
    assert console.printable("a\x1b[2Jb\r\u202eé\udcff") == r"a\x1b[2Jb\r\u202eé\udcff"


@pytest.mark.parametrize(
    ("flag", "setting"),
    [("--epochs", "train.epochs"), ("--batch-size", "train.batch_size"), ("--model", "model")],
)
def test_a_setting_written_as_a_flag_gets_its_spelling(cli, flag, setting):
    finished = cli("train", flag, "3")
    assert finished.code == 2 and f"Write {setting}=VALUE" in finished.err


@pytest.mark.parametrize(
    "words", [["info"], ["compare"], ["train", "--config"], ["train", "model=mini", "--data"]]
)
def test_a_tilde_that_names_no_user_is_part_of_the_name(cli, words):
    finished = cli(*words, "~no-such-user")
    assert finished.code == 2 and "~no-such-user" in finished.err


def test_compare_opens_folders_of_runs_and_warns_only_of_other_data(cli, tiny_run, tmp_path):
    saved = checkpoint.load(tiny_run)
    checkpoint.save(saved, tmp_path / "first" / checkpoint.BEST)
    saved.config.data.root = None
    checkpoint.save(saved, tmp_path / "sweep/moved" / checkpoint.BEST)
    finished = cli("compare", tmp_path)
    assert "data.root=null" in finished.out and finished.err == ""
    saved.spec = replace(saved.spec, fingerprint="other")
    checkpoint.save(saved, tmp_path / "sweep/other" / checkpoint.BEST)
    finished = cli("compare", tmp_path, "--json")
    assert len(finished.json()) == 3 and "different images" in finished.err


def test_a_sweep_goes_on_after_a_run_that_cannot_start(cli, tiny_data, tmp_path):
    settings = ("train.max_steps=1", "loss.class_weights=none,[1,2],sqrt")
    finished = cli("train", "-m", "--data", tiny_data, "--out", tmp_path, *TINY, *settings)
    assert finished.code == 1 and "has 2 entries" in finished.err and "1 of the 3 runs failed" in finished.err
    assert "loss.class_weights=sqrt" in finished.out


def test_a_sweep_keeps_a_quoted_path_whole():
    assert list(combinations(["train.init='/Ann's, old/run'"]).values()) == [["train.init='/Ann's, old/run'"]]
