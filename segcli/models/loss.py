"""The configured loss, as a sum and a divisor, so that batches and processes can be joined exactly."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli import ops
from segcli.config import LossConfig
from segcli.data import IGNORE
from segcli.models.geometry import Geometry


def align_target(target: Tensor, geometry: Geometry) -> Tensor:
    """Pad `target` with ignored pixels until the losses' own cropping meets the model's outputs."""
    height, width = target.shape[-2:]
    padding = (0, geometry.target_length(width) - width, 0, geometry.target_length(height) - height)
    return F.pad(target, padding, value=IGNORE) if any(padding) else target


def _nll(
    config: LossConfig, generator: torch.Generator | None, logits: Tensor, target: Tensor, **shared: Any
) -> Tensor:
    if generator is not None:
        shared |= {"num_gradients": config.num_gradients, "generator": generator}
    return ops.cross_entropy(logits, target, size_average=False, **shared)


def _focal(
    config: LossConfig, generator: torch.Generator | None, logits: Tensor, target: Tensor, **shared: Any
) -> Tensor:
    return ops.focal_loss(
        logits, target, alpha=config.alpha, gamma=config.gamma, normalization="none", **shared
    )


_PIXEL_SUMS: dict[str, Callable[..., Tensor]] = {"nll": _nll, "focal": _focal}


class Criterion(nn.Module):
    weight: Tensor | None

    def __init__(
        self, config: LossConfig, class_weights: Sequence[float] | None = None, temperature: float = 1.0
    ) -> None:
        """The `temperature` of a calibrated model is undone, so that its loss compares with training's."""
        super().__init__()
        self.config, self.temperature = config, temperature
        weight = None if class_weights is None else torch.tensor(class_weights, dtype=torch.float32)
        self.register_buffer("weight", weight)

    def pixel_sum(
        self, logits: Tensor, target: Tensor, stride: int = 1, generator: torch.Generator | None = None
    ) -> Tensor:
        """The loss summed over pixels. `generator` draws the pixels for `loss.num_gradients`."""
        shared = {"weight": self.weight, "ignore_index": IGNORE, "resample_target": Fraction(1, stride)}
        logits = logits if self.temperature == 1 else logits * self.temperature
        return _PIXEL_SUMS[self.config.name](self.config, generator, logits, target, **shared)

    def divisor(self, target: Tensor, geometry: Geometry) -> Tensor | int:
        """This batch's part of what the sum is divided by; 0 where the sum stands as it is."""
        size = (geometry.outputs(target.shape[1]), geometry.outputs(target.shape[2]))
        if not self.config.size_average or self.config.normalization == "none":
            return 0
        if self.config.normalization == "batch_size":
            return len(target)
        if self.config.normalization == "full":
            return len(target) * size[0] * size[1]
        return torch.count_nonzero(ops.adjust_target(target, size, Fraction(1, geometry.stride)) != IGNORE)
