"""How a model's batch norms behave in training."""

from typing import Any

import torch
from torch import Tensor, nn


def synchronise(model: nn.Module, group: Any) -> None:
    """Share their statistics between the processes of `group`."""
    # torch's own conversion would drop the activation that timm's batch norms hold.
    from timm.layers import convert_sync_batchnorm

    convert_sync_batchnorm(model, group)


def prepare(model: nn.Module, device: torch.device, frozen: bool) -> None:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
            if frozen:
                module.eval()
            if device.type == "mps":  # There, some torch releases get channels-last gradients wrong.
                module.register_forward_pre_hook(_channels_first)


def _channels_first(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()
