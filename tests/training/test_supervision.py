import pytest
import torch

from segcli import models
from segcli.config import compose
from segcli.errors import UserError
from segcli.models.loss import Criterion, align_target
from segcli.training.learning.learner import Learner
from segcli.training.processes.cluster import Cluster
from segcli.training.sampling.batches import Batch

MODELS = {
    "mini": {"widths": [4, 4, 4]},
    "strided": {"widths": [4, 4, 4], "output_stride": 2},
    "pyramid": {"name": "resnet18", "encoder": "test_resnet", "widths": [4] * 5},
    "padding-encoder": {"name": "resnet18", "encoder": "test_convnext", "output_stride": 4},
}


def gradients(options, weight):
    torch.manual_seed(0)
    config = compose([f"train.deep_supervision={weight}", "train.weight_decay=0"])
    model = models.build(**{"name": "mini", "num_classes": 3, "pretrained": False} | options)
    batch = Batch(torch.randn(2, 3, 45, 70), align_target(torch.randint(3, (2, 45, 70)), model.geometry))
    learner = Learner(model, Criterion(config.loss), config, torch.device("cpu"), Cluster())
    return learner.backward([batch], 0), model.classifier.weight.grad, next(model.decoder.parameters()).grad


@pytest.mark.parametrize("options", MODELS.values(), ids=MODELS)
def test_coarse_stages_get_more_gradient_and_the_reported_loss_stays(options):
    (loss, last, coarse), (deep_loss, deep_last, deep_coarse) = (gradients(options, w) for w in (0, 0.4))
    torch.testing.assert_close((deep_loss, deep_last), (loss, last))
    assert not torch.allclose(deep_coarse, coarse, rtol=0.01)


def test_stages_that_lie_off_the_grid_are_refused():
    with pytest.raises(UserError, match=r"train\.deep_supervision.*model\.padding=same"):
        compose(["model.padding=valid", "train.deep_supervision=0.4"])
