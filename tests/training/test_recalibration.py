import pytest
import torch
from torch import nn

from segcli import checkpoint
from segcli.training.recalibration import recalibrate
from tests.conftest import TINY


def test_the_statistics_become_the_mean_over_the_batches():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(1))
    recalibrate(model, [torch.full((2, 1, 2, 2), value) for value in (1.0, 2.0, 6.0)])
    assert model[1].running_mean.item() == pytest.approx(3)
    assert model[0].training and model[1].training and model[1].momentum == 0.1


def test_a_failure_leaves_the_statistics_alone():
    def images():
        yield torch.full((2, 1, 2, 2), 5.0)
        raise OSError

    norm = nn.BatchNorm2d(1).eval()
    norm.running_mean.fill_(2)
    with pytest.raises(OSError):
        recalibrate(norm, images())
    assert norm.running_mean.item() == 2 and not norm.training


def test_a_run_ends_with_it_and_no_weight_changes(cli, tiny_data, tmp_path):
    weights = []
    for wanted in ("true", "false"):
        settings = "train.max_steps=160", "train.val_every=160", f"train.recalibrate={wanted}"
        assert cli("train", "--data", tiny_data, "--out", tmp_path / wanted, *TINY, *settings).code == 0
        weights.append(checkpoint.load(tmp_path / wanted).weights)
    differing = {key.split(".")[-1] for key in weights[0] if not weights[0][key].equal(weights[1][key])}
    assert differing == {"running_mean", "running_var", "num_batches_tracked"}
