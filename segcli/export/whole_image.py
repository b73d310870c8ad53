"""What an exported file computes: everything that `predict` does between an image and its logits."""

import math
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.data import DataSpec
from segcli.models.base import SegNet
from segcli.models.dense import Enlarge, FullSize, enlarge

# 8-bit images are resized in fixed point. Sums of such weights are also exact in float32, in any order.
WEIGHT_STEPS = 2**16


class WholeImage(nn.Module):
    """Logits at the image's own size, also from a model that was trained on shrunken images."""

    def __init__(self, model: SegNet, spec: DataSpec, enlarge: Enlarge = enlarge) -> None:
        super().__init__()
        self.network = FullSize(model, enlarge)
        self.eight_bit = spec.eight_bit
        self.scale = Fraction(spec.scale).limit_denominator(10_000)
        self.train(model.training)

    def forward(self, image: Tensor) -> Tensor:
        if self.scale == 1:
            return self.network(image)
        return F.interpolate(self.network(self.shrink(image)), size=image.shape[2:], mode="bilinear")

    def shrink(self, image: Tensor) -> Tensor:
        """`data.rescale` from gathers and sums, since few runtimes have an antialiased resize."""
        columns, weights = self._taps(image, 3)
        image = self._rounded((image[:, :, :, columns] * weights).sum(3))
        rows, weights = self._taps(image, 2)
        return self._rounded((image[:, :, rows] * weights[..., None]).sum(2))

    def _taps(self, image: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The old pixels under each new pixel's triangular filter, and their weights: taps × new length."""
        old = image.shape[dim]
        new = self._scaled(old)
        # Counted in 1 / (2 * new) of an old pixel, so that all positions are whole numbers.
        centres = (2 * torch.arange(new, device=image.device) + 1) * old
        first = (centres - 2 * old + new).clamp(min=0) // (2 * new)
        # Rounding the new length can widen the filter by a quarter.
        taps = first + torch.arange(math.ceil(2.5 / self.scale) + 1, device=image.device)[:, None]
        inside = taps < old
        weights = (2 * old - ((2 * taps + 1) * new - centres).abs()).clamp(min=0).float() * inside
        weights = weights / weights.sum(0)
        if self.eight_bit:
            weights = (weights * WEIGHT_STEPS + 0.5).floor() / WEIGHT_STEPS
        return taps * inside, weights

    def _scaled(self, length: int) -> Any:
        """`max(1, round(length * scale))` without a branch: the even steps taken, plus the odd ones."""
        twice, unit = 2 * length * self.scale.numerator, self.scale.denominator
        return torch.sym_max((twice + unit) // (4 * unit) + (twice + 3 * unit - 1) // (4 * unit), 1)

    def _rounded(self, image: Tensor) -> Tensor:
        return (image + 0.5).floor() if self.eight_bit else image
