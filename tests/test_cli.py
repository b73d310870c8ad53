import subprocess
import sys

import pytest

from segcli import console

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
