"""What prediction needs to know of a model, whichever runtime runs it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from segcli.models.base import SegNet
from segcli.models.dense import FullSize

NARROWEST = 16


@dataclass(frozen=True)
class Network:
    """A function from N×C×H×W pixel values to N×K×H×W logits, and its geometry."""

    run: Callable[[Tensor], Tensor]
    total_stride: int
    reach: int
    device: torch.device
    width: int = 64
    """Values per input pixel in the largest feature map, which decides how large a tile fits."""

    @classmethod
    def from_model(cls, model: SegNet, device: torch.device) -> "Network":
        """Wrap a model that is on `device` already."""
        # Later stages double their channels but quarter their pixels, so the first is the largest.
        first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
        width = max(NARROWEST, first.out_channels // math.prod(first.stride))
        return cls(FullSize(model), model.geometry.total_stride, model.geometry.reach, device, width)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each layer its own mode back (batch norm may be frozen)."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training
