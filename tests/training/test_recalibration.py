import pytest
import torch
from torch import nn

from segcli.data import IGNORE
from segcli.training.learning import biases
from segcli.training.learning.recalibration import fresh_statistics
from tests.conftest import TINY
from tests.reliability.helpers import last


def test_the_statistics_become_the_mean_over_the_batches():
    model = nn.Sequential(nn.Dropout(), nn.BatchNorm2d(1))
    with fresh_statistics(model):
        for value in (1.0, 2.0, 6.0):
            model(torch.full((2, 1, 2, 2), value))
    assert model[1].running_mean.item() == pytest.approx(3)
    assert model[0].training and model[1].training and model[1].momentum == 0.1


def test_a_failure_leaves_the_statistics_alone():
    norm = nn.BatchNorm2d(1).eval()
    norm.running_mean.fill_(2)
    with pytest.raises(OSError), fresh_statistics(norm):
        norm(torch.full((2, 1, 2, 2), 5.0))
        raise OSError
    assert norm.running_mean.item() == 2 and not norm.training


def overeager(crops_with_class_2):
    """Logits at stride 2 that are noisy but right, except that class 2 gets 1.2 too much."""
    torch.manual_seed(0)
    target = torch.randint(2, (8, 64, 64))
    target[:crops_with_class_2, :20], target[:, -4:] = 2, IGNORE
    right = nn.functional.one_hot(target[:, ::2, ::2].clamp(min=0), 3).movedim(-1, 1)
    logits = 3 * right + 0.7 * torch.randn(right.shape) + torch.tensor([0, 0, 1.2]).view(3, 1, 1)
    return biases.fit([biases.sample(logits, target, stride=2, batches=1)])


def test_the_offsets_undo_a_planted_bias():
    offsets = overeager(8)
    assert (offsets[:2] - offsets[2]).tolist() == pytest.approx([1.3, 1.3], abs=0.4)


def test_a_class_in_few_crops_gets_no_offset():
    offsets = overeager(biases.FEWEST_CROPS - 1)
    assert offsets[2] == 0 and offsets[:2].min() > 0


def test_crops_without_labels_give_no_offsets():
    sample = biases.sample(torch.randn(2, 3, 4, 4), torch.full((2, 4, 4), IGNORE), stride=1, batches=1)
    assert not biases.fit([sample]).any()


def test_a_run_ends_with_both_and_reports_what_it_saved(cli, tiny_data, tmp_path):
    command = "train", "--data", tiny_data, *TINY, "train.max_steps=160", "train.val_every=160"
    assert cli(*command, "--out", tmp_path / "with").code == 0
    assert (
        cli(*command, "--out", tmp_path / "without", "train.recalibrate=false", "train.fit_biases=false").code
        == 0
    )
    saved, plain = last(tmp_path / "with"), last(tmp_path / "without").weights
    differing = {
        key.rsplit("norms.")[-1].lstrip("0123456789.")
        for key in plain
        if not plain[key].equal(saved.weights[key])
    }
    assert differing == {"running_mean", "running_var", "num_batches_tracked", "classifier.bias"}
    assert cli("eval", tmp_path / "with", "--json").json()["mean_iou"] == pytest.approx(
        saved.scores["mean_iou"]
    )
