"""How a model's batch norms behave in training."""

from typing import Any

import torch
from torch import Tensor, nn

from segcli.config import TrainConfig

FREEZE_AFTER = 0.9  # of the run
MIN_STEPS = 100  # A shorter run has too few steps left to adapt to the change.


def synchronise(model: nn.Module, group: Any) -> None:
    """Share their statistics between the processes of `group`."""
    # torch's own conversion would drop the activation that timm's batch norms hold.
    from timm.layers import convert_sync_batchnorm

    convert_sync_batchnorm(model, group)


def prepare(model: nn.Module, device: torch.device) -> None:
    if device.type == "mps":  # There, some torch releases get channels-last gradients wrong.
        for norm in _norms(model):
            norm.register_forward_pre_hook(_channels_first)


def frozen_at(config: TrainConfig, step: int, fraction_done: float) -> bool:
    """Whether this step uses the running statistics, as prediction does, and not its batch's own.

    A few crops' statistics vary much from batch to batch, and a model learns to lean on them. With their
    mean in their place it can fail outright, so the last part of a run teaches it to do without.
    """
    late = step >= MIN_STEPS and fraction_done >= FREEZE_AFTER
    return config.freeze_batch_norm or (config.recalibrate and late)


def freeze(model: nn.Module, frozen: bool) -> None:
    for norm in _norms(model):
        norm.train(not frozen)


def _norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)]


def _channels_first(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].contiguous()
