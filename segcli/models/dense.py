"""Logits for every pixel, from a model whose own output is cropped or strided."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.models.base import SegNet


def reflect(x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """Pad one axis by reflection. Unlike `F.pad`, the padding may be longer than the axis."""
    length = x.shape[dim]
    period: Any = torch.sym_max(2 * length - 2, 1)
    position = torch.arange(-before, length + after, device=x.device).abs()
    position = position - torch.div(position, period, rounding_mode="trunc") * period
    return x.index_select(dim, torch.minimum(position, period - position))


def enlarge(logits: Tensor, stride: int) -> Tensor:
    """Puts the outputs `stride` pixels apart from the corner on. The result may reach past the image."""
    # One repeated output past the end serves the pixels after the last labelled one.
    logits = F.pad(logits.contiguous(), (0, 1, 0, 1), mode="replicate")
    # `interpolate` takes several times as long.
    shares = torch.arange(stride, dtype=logits.dtype, device=logits.device) / stride
    logits = logits[..., :-1, None].lerp(logits[..., 1:, None], shares).flatten(3)
    return logits[:, :, :-1, None].lerp(logits[:, :, 1:, None], shares[:, None]).flatten(2, 3)


Enlarge = Callable[[Tensor, int], Tensor]


class FullSize(nn.Module):
    """Gives N×K×H×W logits: each output at the pixel that it was trained on, and linear in between."""

    def __init__(self, model: SegNet, enlarge: Enlarge = enlarge) -> None:
        super().__init__()
        self.model, self.enlarge = model, enlarge
        self.train(model.training)

    def forward(self, image: Tensor) -> Tensor:
        geometry = self.model.geometry
        height, width = image.shape[2:]
        if geometry.border:
            for dim in (2, 3):
                image = reflect(image, dim, geometry.margin, geometry.border + geometry.stride - 1)
        logits = self.model(image)
        if geometry.stride == 1:
            return logits
        return self.enlarge(logits, geometry.stride)[..., :height, :width]
