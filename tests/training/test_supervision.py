import pytest
import torch
import torch.nn.functional as F

from segcli import models
from segcli.config import compose
from segcli.data import IGNORE
from segcli.errors import UserError
from segcli.models.loss import Criterion, align_target
from segcli.training.learning.learner import Learner
from segcli.training.processes.cluster import Cluster
from segcli.training.sampling.batches import Batch

# Each model's options, and each coarse stage's cell size and the place in a cell whose label it learns.
MODELS = {
    "mini": ({"widths": [4, 4, 4]}, [(4, 0), (2, 0)]),
    "strided": ({"widths": [4, 4, 4], "output_stride": 2}, [(4, 0)]),
    "pyramid": ({"name": "resnet18", "encoder": "test_resnet", "widths": [4] * 5}, [(16, 0), (8, 0), (4, 0)]),
    "padding-encoder": (
        {"name": "resnet18", "encoder": "test_convnext", "output_stride": 4},
        [(16, 0), (8, 0)],
    ),
    "mobile": ({"name": "mobile", "encoder": "test_efficientnet"}, [(16, 0), (8, 4)]),
    "dinov2": ({"name": "dinov2", "encoder": "test_vit", "widths": [4] * 4}, [(16, 8), (8, 4), (4, 2)]),
}


def learner_and_batch(options, weight):
    torch.manual_seed(0)
    config = compose([f"train.deep_supervision={weight}", "train.weight_decay=0", "train.precision=float32"])
    model = models.build(**{"name": "mini", "num_classes": 3, "pretrained": False} | options)
    labels = torch.tensor([IGNORE, 0, 1, 2])[torch.randint(4, (2, 45, 70))]
    batch = Batch(torch.randn(2, 3, 45, 70), align_target(labels, model.geometry))
    return Learner(model, Criterion(config.loss), config, torch.device("cpu"), Cluster()), batch


@pytest.mark.parametrize(("options", "stages"), MODELS.values(), ids=MODELS)
def test_each_stage_learns_its_cells_labels_and_the_reported_loss_stays(options, stages):
    learner, batch = learner_and_batch(options, 0.4)
    coarse = []

    def keep(_, __, outputs):
        for logits in outputs.coarse:
            logits.register_hook(lambda gradient, logits=logits: coarse.append((logits.detach(), gradient)))

    # Copies, since a stage's own logits also feed the finer ones.
    learner.network.register_forward_hook(
        lambda _, __, out: out._replace(coarse=[*map(torch.clone, out.coarse)])
    )
    learner.network.register_forward_hook(keep)
    loss, stride = learner.backward([batch], 0), learner.model.geometry.stride
    pixels = (batch.target[:, ::stride, ::stride] != IGNORE).sum()
    coarse.sort(key=lambda stage: stage[0].numel())
    for (logits, gradient), (cell, place) in zip(coarse, stages, strict=True):
        labels = batch.target[:, place::cell, place::cell]
        inside = logits.requires_grad_()[..., : labels.shape[1], : labels.shape[2]]
        total = F.cross_entropy(inside, labels, ignore_index=IGNORE, reduction="sum")
        (0.4 * (cell / stride) ** 2 * total / pixels).backward()
        torch.testing.assert_close(gradient, logits.grad)

    plain, _ = learner_and_batch(options, 0)
    torch.testing.assert_close(loss, plain.backward([batch], 0))
    ours, theirs = (next(each.model.encoder.parameters()).grad for each in (learner, plain))
    assert not torch.allclose(ours, theirs, rtol=0.01)


def test_the_extra_classifiers_learn():
    learner, batch = learner_and_batch(MODELS["mini"][0], 0.4)
    before = [head.weight.clone() for head in learner.network.heads]
    learner.step([batch], 0.01, 0)
    changed = [not head.weight.equal(old) for head, old in zip(learner.network.heads, before, strict=True)]
    assert changed == [True, True]


@pytest.mark.parametrize(
    "settings", [["model.padding=valid"], ["model.pool_window=3", "model.pool_stride=2"]]
)
def test_stages_that_lie_off_the_grid_are_refused(settings):
    with pytest.raises(UserError, match=r"train\.deep_supervision.*model\.padding=same"):
        compose([*settings, "train.deep_supervision=0.4"])
