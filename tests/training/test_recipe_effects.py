"""Settings that would fail no other test if they did nothing."""

import pytest
import torch

from segcli import models
from segcli.config import compose
from segcli.models.loss import Criterion
from segcli.training.learning.learner import Learner
from segcli.training.processes.cluster import Cluster
from segcli.training.sampling.batches import Batch, Batches
from tests.prediction.helpers import random_image, spec_of, split_of


def learner_and_batch(*settings, name="mini", **options):
    torch.manual_seed(0)
    config = compose([f"model={name}", "train.weight_decay=0", "train.precision=float32", *settings])
    model = models.build(name, 3, pretrained=False, **options)
    batch = Batch(torch.rand(2, 3, 64, 64) * 255, torch.randint(3, (2, 64, 64)))
    return Learner(model, Criterion(config.loss), config, torch.device("cpu"), Cluster()), batch


@pytest.mark.parametrize(
    ("name", "encoder", "key", "share"),
    [
        ("resnet18", "test_resnet", "conv1.0.weight", 1),
        ("dinov2", "test_vit", "stage4.0.mlp.fc1.weight", 0.03),
        ("dinov2", "test_vit", "stage3.0.mlp.fc1.weight", 0.03 * 0.6),
    ],
)
@pytest.mark.parametrize("encoder_lr", [0.3, 0.05])
def test_a_pretrained_encoder_learns_at_its_share_of_the_rate(name, encoder, key, share, encoder_lr):
    learner, batch = learner_and_batch(f"train.encoder_lr={encoder_lr}", name=name, encoder=encoder)
    weights = learner.model.encoder.get_parameter(key), learner.model.classifier.weight
    before = [weight.detach().clone() for weight in weights]
    learner.step([batch], 0.01, 0)
    # AdamW's first step moves a weight by the rate itself.
    moves = [float((weight.detach() - old).abs().max()) for weight, old in zip(weights, before, strict=True)]
    assert moves == pytest.approx([0.01 * encoder_lr * share, 0.01], rel=0.02)


def test_the_average_trails_the_weights_and_is_the_result():
    learner, batch = learner_and_batch("train.average=0.8", widths=[4])
    expected = learner.model.classifier.weight.detach().clone()
    for step in range(100, 104):
        learner.step([batch], 0.05, step)
        expected = 0.8 * expected + 0.2 * learner.model.classifier.weight.detach()
    torch.testing.assert_close(learner.result.classifier.weight, expected)
    assert not torch.allclose(expected, learner.model.classifier.weight, atol=0.01)


@pytest.mark.parametrize(("share", "fewest", "most"), [(0, 0, 10), (0.33, 20, 45), (1, 85, 100)])
def test_rare_classes_get_their_share_of_the_crops(share, fewest, most):
    mask = torch.zeros(200, 200, dtype=torch.long)
    mask[100:104, 100:104] = 1
    split = split_of(spec_of(2), [(random_image(200, 200), mask)])
    config = compose([f"augment.rare_classes={share}", "train.batch_size=100", "augment.scale=false"])
    batch = Batches(split, split.spec, config, (16, 16), models.build("mini", 2, widths=[4]).geometry)[0]
    assert fewest <= (batch.target == 1).flatten(1).any(1).sum() <= most
