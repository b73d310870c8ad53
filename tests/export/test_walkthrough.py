"""Runs the walk-through's own commands and code."""

import re
import shlex
from pathlib import Path

import numpy as np
from PIL import Image

PAGE = Path(__file__).parents[2] / "docs" / "walkthrough.md"
# Offline and short.
QUICK = [
    "model=mini",
    "model.widths=[8]",
    "train.max_steps=40",
    "train.batch_size=4",
    "train.crop=48",
    "device=cpu",
]


def blocks(language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def test_the_page_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = []
    for line in "".join(blocks("sh")).splitlines():
        program, command, *arguments = shlex.split(line)
        ran.append(command)
        if (program, command) == ("python", "-c"):
            exec(*arguments, {})
            continue
        assert program == "segcli"
        done = cli(command, *arguments, *(QUICK if command == "train" else []))
        assert done.code == 0, f"{line}\n{done.err}"
    assert ran == ["-c", "check", "train", "eval", "predict", "export"]
    assert Path("runs/photos/report.html").is_file()

    (code,) = blocks("python")
    assert "segcli" not in code
    assert len([line for line in code.splitlines() if line]) <= 10
    exec(code, {})
    ours, theirs = (
        np.asarray(Image.open(name).convert("RGB")) for name in ("predicted/0007.png", "mask.png")
    )
    assert len(np.unique(ours.reshape(-1, 3), axis=0)) > 1
    assert (ours == theirs).all(-1).mean() > 0.99
