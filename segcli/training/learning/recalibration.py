"""The final calibration, once the weights have settled: the classifier's biases are fitted on plain crops.

Training's own are recoloured, rescaled and biased towards rare classes. New images are none of these.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from segcli.config import Config, TrainConfig
from segcli.models.base import SegNet
from segcli.prediction import evaluating
from segcli.training.learning import biases
from segcli.training.sampling.batches import Batch

STEPS_PER_BATCH = 20  # keeps the cost near 2% of a run
FEWEST_BATCHES, MOST_BATCHES = 8, 48


def batch_count(config: TrainConfig, steps: int) -> int:
    count = min(steps // STEPS_PER_BATCH, MOST_BATCHES)
    return count if config.fit_biases and count >= FEWEST_BATCHES else 0


def undistorted(config: Config) -> Config:
    return replace(config, augment=replace(config.augment, rare_classes=0, scale=False, color=False))


@torch.no_grad()
def recalibrate(model: SegNet, batches: Iterable[Batch], count: int) -> Tensor:
    """The offsets for the biases, from `count` batches."""
    device, samples = next(model.parameters()).device, []
    with evaluating(model):
        for batch in batches:
            moved = batch.map(lambda tensor: tensor.to(device))
            outputs = model.outputs(moved.image, moved.features)
            if model.margins is not None:  # They are for new images, so the fit must not undo them.
                outputs = outputs.shifted(-model.margins)
            logits = outputs.parted(model.num_classes).logits
            samples.append(biases.sample(logits, batch.target.cpu(), model.geometry.stride, count))
    return biases.fit(samples)
