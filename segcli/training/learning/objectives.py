"""The terms that training adds up and minimises.

Each is a sum over pixels, which keeps accumulated and distributed gradients exact.
"""

from dataclasses import dataclass
from fractions import Fraction
from typing import Protocol

import torch.nn.functional as F
from torch import Generator, Tensor

from segcli import ops
from segcli.config import TrainConfig
from segcli.data import IGNORE
from segcli.models.base import Outputs, SegNet
from segcli.models.loss import Criterion
from segcli.objects import flows
from segcli.training.sampling.batches import Batch

FLOW_WEIGHT, CONTACT_WEIGHT, CENTRE_WEIGHT, CLASS_WEIGHT = 4.0, 6.0, 3.0, 3.0


class Objective(Protocol):
    def __call__(self, outputs: Outputs, batch: Batch, generator: Generator | None) -> Tensor:
        """`generator` draws the pixels for `loss.num_gradients`."""


@dataclass(frozen=True)
class LabelLoss:
    criterion: Criterion
    stride: int

    def __call__(self, outputs: Outputs, batch: Batch, generator: Generator | None) -> Tensor:
        return self.criterion.pixel_sum(outputs.logits, batch.target, self.stride, generator)


@dataclass(frozen=True)
class CoarseLoss:
    """The same loss on one coarse stage, each of whose cells has the label of the pixel at `offset`."""

    criterion: Criterion
    stage: int
    stride: int
    offset: int
    weight: float

    def __call__(self, outputs: Outputs, batch: Batch, generator: Generator | None) -> Tensor:
        top, left = (min(self.offset, side - 1) for side in batch.target.shape[1:])
        labels = batch.target[:, top :: self.stride, left :: self.stride]
        # An encoder that pads its input gives cells beyond the image.
        logits = outputs.coarse[self.stage][..., : labels.shape[1], : labels.shape[2]]
        return self.weight * self.criterion.pixel_sum(logits, labels, 1, generator)


@dataclass(frozen=True)
class ObjectLoss:
    """On the object maps, and on the classes once more, with the weights that favour small objects."""

    stride: int

    def __call__(self, outputs: Outputs, batch: Batch, generator: Generator | None) -> Tensor:
        assert outputs.object_maps is not None and batch.numbers is not None
        maps = outputs.object_maps.float().contiguous()
        numbers, labels = (
            ops.adjust_target(each, maps.shape[2:], Fraction(1, self.stride))
            for each in (batch.numbers, batch.target)
        )
        targets, weights = flows.encode(numbers, self.stride)
        flow = (maps[:, : flows.CONTACT] - targets[:, : flows.CONTACT]).square().sum(1)
        contact, centre = F.binary_cross_entropy_with_logits(
            maps[:, flows.CONTACT :], targets[:, flows.CONTACT :], reduction="none"
        ).unbind(1)
        wrong = F.cross_entropy(
            outputs.logits.float().contiguous(), labels, ignore_index=IGNORE, reduction="none"
        )
        total = FLOW_WEIGHT * flow + CONTACT_WEIGHT * contact + CENTRE_WEIGHT * centre + CLASS_WEIGHT * wrong
        return (weights * total).sum()


def objectives_for(model: SegNet, criterion: Criterion, config: TrainConfig) -> list[Objective]:
    """The first is the loss that a run reports."""
    stride = model.geometry.stride
    objectives: list[Objective] = [LabelLoss(criterion, stride)]
    if model.object_thresholds is not None:
        objectives.append(ObjectLoss(stride))
    if weight := config.deep_supervision:
        for stage, output in enumerate(model.coarse_outputs):
            cell = stride * output.stride
            offset = cell // 2 if output.channels is None else 0
            # All terms share one divisor, so a cell counts for the outputs that it covers.
            objectives.append(CoarseLoss(criterion, stage, cell, offset, weight * output.stride**2))
    return objectives
