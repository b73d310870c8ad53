"""The final calibration, once the weights have settled: batch norm's statistics and the classifier's biases.

The running statistics come from the last few batches, which are recoloured, rescaled and biased towards
rare classes. The images that the model will be used on are none of these.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from segcli.config import Config, TrainConfig
from segcli.models.base import SegNet
from segcli.prediction import evaluating
from segcli.training.learning import biases
from segcli.training.sampling.batches import Batch

STEPS_PER_BATCH = 20  # keeps the cost near 2% of a run
FEWEST_BATCHES, MOST_BATCHES = 8, 48


def batch_count(config: TrainConfig, steps: int) -> int:
    count = min(steps // STEPS_PER_BATCH, MOST_BATCHES)
    wanted = _wants_statistics(config) or config.fit_biases
    return count if wanted and count >= FEWEST_BATCHES else 0


def undistorted(config: Config) -> Config:
    return replace(config, augment=replace(config.augment, rare_classes=0, scale=False, color=False))


@torch.no_grad()
def recalibrate(model: SegNet, batches: Iterable[Batch], count: int, config: TrainConfig) -> Tensor:
    """Measures the statistics afresh on `count` batches, and returns the offsets for the biases."""
    device, samples = next(model.parameters()).device, []
    with fresh_statistics(model) if _wants_statistics(config) else evaluating(model):
        for batch in batches:
            image, _, features = batch.map(lambda tensor: tensor.to(device))
            logits = model.outputs(image, features).logits
            if config.fit_biases:
                if model.margins is not None:  # They are for new images, so the fit must not undo them.
                    logits = logits - model.margins[:, None, None]
                samples.append(biases.sample(logits, batch.target.cpu(), model.geometry.stride, count))
    return biases.fit(samples) if samples else torch.zeros(model.num_classes)


def _wants_statistics(config: TrainConfig) -> bool:
    return config.recalibrate and not config.freeze_batch_norm


@contextmanager
def fresh_statistics(model: nn.Module) -> Iterator[None]:
    """Makes them the mean over the block's batches. If it fails halfway, they stay as they were."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)]
    momenta = [norm.momentum for norm in norms]
    kept = [buffer.clone() for buffer in model.buffers()]
    with evaluating(model):
        try:
            for norm in norms:
                norm.reset_running_stats()
                norm.train().momentum = None
            yield
        except BaseException:
            for buffer, old in zip(model.buffers(), kept, strict=True):
                buffer.copy_(old)
            raise
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
