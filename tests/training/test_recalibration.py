import pytest
import torch
from torch import nn

from scripts.reliability.kill_check import differences
from segcli.data import IGNORE
from segcli.training.learning import batch_norms, biases
from tests.conftest import TINY
from tests.reliability.helpers import last, stopping_after
from tests.training.test_recipe_effects import learner_and_batch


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
    offsets = overeager(biases.MIN_CROPS - 1)
    assert offsets[2] == 0 and offsets[:2].min() > 0


def test_crops_without_labels_give_no_offsets():
    sample = biases.sample(torch.randn(2, 3, 4, 4), torch.full((2, 4, 4), IGNORE), stride=1, batches=1)
    assert not biases.fit([sample]).any()


def test_each_class_gets_its_area_also_where_the_model_is_unsure():
    torch.manual_seed(0)
    target = torch.multinomial(torch.tensor([0.8, 0.15, 0.05]), 8 * 32 * 32, True).view(8, 32, 32)
    right = nn.functional.one_hot(target).movedim(-1, 1)
    logits = 2 * right + torch.randn(right.shape)
    offsets = biases.fit([biases.sample(logits, target, stride=1, batches=1)])
    before, after = (
        (each.argmax(1).flatten().bincount() / target.flatten().bincount()).tolist()
        for each in (logits, logits + offsets[:, None, None])
    )
    assert before[2] > 2 and after == pytest.approx([1, 1, 1], abs=0.02)


def test_the_class_weights_leave_the_biases_and_learning_goes_on_as_before():
    weights, states = torch.tensor([0.5, 1, 8]), []
    for fit_biases in ("true", "false"):
        learner, batch = learner_and_batch(f"train.fit_biases={fit_biases}", widths=[4])
        learner.criterion.weight = weights
        for step in range(biases.UNWEIGHTED_FROM - 2, biases.UNWEIGHTED_FROM + 3):
            learner.step([batch], 0.01, step)
        states.append(learner.model.state_dict())
    states[0]["classifier.bias"] += biases.INFLATION * weights.log()
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("recalibrate", "as_in_prediction"), [("true", True), ("false", False)])
def test_the_last_steps_teach_the_function_that_will_predict(recalibrate, as_in_prediction):
    learner, batch = learner_and_batch(f"train.recalibrate={recalibrate}", widths=[4])
    learner.step([batch], 0.01, 160, fraction_done=0.5)
    assert not torch.allclose(learner.model(batch.image)[:1], learner.model(batch.image[:1]), atol=1e-4)
    learner.step([batch], 0.01, 161, fraction_done=0.95)
    together, alone = learner.model(batch.image)[:1], learner.model(batch.image[:1])
    assert torch.allclose(together, alone, atol=1e-4) == as_in_prediction


def test_a_run_settles_resumes_exactly_and_reports_what_it_saved(cli, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_norms, "MIN_STEPS", 1)
    monkeypatch.setattr(biases, "UNWEIGHTED_FROM", 5)
    monkeypatch.setattr("segcli.training.learning.recalibration.batch_count", lambda *_: 4)
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    command = "train", "--data", tiny_data, *TINY, "train.max_steps=20", "train.val_every=20", "--resume"
    assert cli(*command, "--out", whole).code == 0
    for steps in (5, 13):  # at each of the two changes
        with stopping_after(steps):
            assert cli(*command, "--out", stopped).code == 1
    assert cli(*command, "--out", stopped).code == 0
    assert differences(stopped, whole) == []
    saved = last(whole)
    assert saved.weights["encoder.0.block.norms.0.num_batches_tracked"] == 20 * batch_norms.FREEZE_AFTER
    assert cli("eval", whole, "--json").json()["mean_iou"] == pytest.approx(saved.scores["mean_iou"])
