"""Batch norm's statistics, measured afresh once the weights have settled.

The running statistics come from the last few batches, which are recoloured, rescaled and biased towards
rare classes. The images that the model will be used on are none of these.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor, nn

from segcli.config import Config, TrainConfig

STEPS_PER_BATCH = 20  # keeps the cost under 2% of a run
FEWEST_BATCHES, MOST_BATCHES = 8, 24


def batch_count(config: TrainConfig, steps: int) -> int:
    count = min(steps // STEPS_PER_BATCH, MOST_BATCHES)
    wanted = config.recalibrate and not config.freeze_batch_norm
    return count if wanted and count >= FEWEST_BATCHES else 0


def undistorted(config: Config) -> Config:
    return replace(config, augment=replace(config.augment, rare_classes=0, scale=False, color=False))


@torch.no_grad()
def recalibrate(model: nn.Module, images: Iterable[Tensor]) -> None:
    """If `images` fails halfway, the statistics stay as they were."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)]
    modes = {module: module.training for module in model.modules()}
    momenta = [norm.momentum for norm in norms]
    kept = [buffer.clone() for buffer in model.buffers()]
    model.eval()
    try:
        for norm in norms:
            norm.reset_running_stats()
            norm.train().momentum = None  # a plain mean over the batches
        for image in images:
            model(image)
    except BaseException:
        for buffer, old in zip(model.buffers(), kept, strict=True):
            buffer.copy_(old)
        raise
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
        for module, training in modes.items():
            module.training = training
