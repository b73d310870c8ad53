from unittest import mock

import pytest
import torch
from torch import nn

from segcli.config import compose
from segcli.models import build
from segcli.models.loss import Criterion
from segcli.training.learning import batch_norms, learner


def model_on_timms_norms():
    torch.manual_seed(0)
    return build("resnet18", 3, encoder="test_efficientnet", pretrained=False)


def test_shared_statistics_leave_the_model_the_same_function(monkeypatch):
    """Frozen, since only then does SyncBatchNorm run on a CPU."""
    model, image = model_on_timms_norms(), torch.rand(2, 3, 64, 64) * 255
    with torch.no_grad():
        for _ in range(30):  # With its initial statistics, the encoder's maps would fade to nothing.
            model(image)
        expected, keys = model.eval().encoder(image / 255), list(model.state_dict())
    monkeypatch.setattr(learner, "_distribute", mock.Mock())
    config = compose(["train.sync_batch_norm=true", "train.freeze_batch_norm=true"])
    cluster = mock.Mock(size=2, gradient_group=lambda _: "the group")
    learner.Learner(model, Criterion(config.loss), config, torch.device("cpu"), cluster)

    norms = [layer for layer in model.modules() if hasattr(layer, "running_mean")]
    assert {layer.process_group for layer in norms} == {"the group"}
    assert list(model.state_dict()) == keys
    torch.testing.assert_close(model.encoder(image / 255), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("device", "channels_first"), [("mps", True), ("cuda", False)])
def test_on_mps_no_batch_norm_gets_a_channels_last_map(monkeypatch, device, channels_first):
    model, seen = model_on_timms_norms().double(), []  # In float64, every layer is torch's own.
    batch_norms.prepare(model, torch.device(device))
    batch_norm = nn.functional.batch_norm

    def watching(x, *others):
        seen.append(x.is_contiguous())
        return batch_norm(x, *others)

    monkeypatch.setattr(nn.functional, "batch_norm", watching)
    model(torch.rand(2, 3, 64, 64).contiguous(memory_format=torch.channels_last))
    assert seen == [channels_first] * sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
