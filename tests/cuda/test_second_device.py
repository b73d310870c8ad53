"""The commands on a device other than the CPU, where a tensor that was left on the wrong side is an error."""

import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from segcli.data import shapes
from tests.conftest import TINY, run_cli

VIT = "model=dinov2", "model.encoder=test_vit", "model.pretrained=false", "model.widths=[4,4,4,4]"


def test_the_commands_keep_each_tensor_on_its_side(tmp_path):
    # In a process of its own, since torch cannot forget a device.
    command = sys.executable, "-m", __name__, str(tmp_path)
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert len(list((tmp_path / "masks").rglob("*.npy"))) == 4


def use_the_card(card, folder):
    def run(*arguments):
        finished = run_cli(*arguments)
        assert finished.code == 0, finished.err
        return finished.err

    with pytest.raises(RuntimeError, match="on the card and on the CPU"):
        torch.ones(2, device=card) + torch.ones(2)
    with pytest.raises(RuntimeError, match="numpy"):
        torch.ones(2, device=card).numpy()

    data, teacher, student = (folder / name for name in ("data", "teacher", "student"))
    shapes.write_folder(data, 4, 40)
    train = "train", "--data", data, "data.val_share=0.5", "train.max_steps=1"
    with mock.patch("segcli.training.learning.recalibration.batch_count", lambda *_: 1):
        log = run(*train, "--out", teacher, *VIT, "train.batch_size=2", "train.crop=32")
    assert f"on {card}" in log and "so they stay there" in log
    varied = "data.scale=0.8", "augment.rotate=true", "train.average=0.9", "train.accumulate=2", "loss=focal"
    run(*train, "--out", student, "--teacher", teacher, *TINY, *varied)
    with mock.patch("segcli.training.planning.footprint.IMAGES_SHARE", 0):
        assert "the CPU makes the crops" in run("train", "--out", student, "--resume", "train.max_steps=2")
    run("eval", student, "--objects", "--flip", "--scales", "0.75,1", "--report", folder / "report.html")
    outputs = "--overlays", "--confidence", "--probabilities", "--objects"
    run("predict", student, data / "images", "--out", folder / "masks", "--tile", 24, *outputs)
    run("tune", student, "--class", "dots", "--recall", 0.5, "--out", folder / "tuned.safetensors")


if __name__ == "__main__":
    from tests.cuda import stand_in_card

    with stand_in_card.as_only_device():
        use_the_card(stand_in_card.CARD, Path(sys.argv[1]))
