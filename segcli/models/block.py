"""The convolution blocks that every model is made of.

Each has a plain torch form, which defines it, and a fused form for float32 on a CPU.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from segcli.models import fused
from segcli.models.fused.modules import Conv2d, accelerate
from segcli.models.pooling import Pooling, Switches

__all__ = ["Classifier", "ConvBlock", "DecoderBlock", "EncoderBlock", "accelerate"]

# In use, values this close to a window's maximum count as tied. Otherwise rounding would decide the argmax
# in flat regions, and each runtime would give other masks there. Batch norm keeps the maps near unit size.
TIE_TOLERANCE = 1e-3
_COMPUTED = fused.Wanted(compute=True)


class ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU, once for each step along `channels`."""

    def __init__(
        self, channels: Sequence[int], kernel: int, *, padded: bool = True, relu: bool = True
    ) -> None:
        super().__init__()
        self.relu = relu
        self.convs = nn.ModuleList(
            nn.Conv2d(before, after, kernel, padding=kernel // 2 if padded else 0, bias=False)
            for before, after in pairwise(channels)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in channels[1:])
        for weight in self.convs.parameters():
            nn.init.kaiming_normal_(weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        if fused.handles(x, *self.convs, *self.norms):
            return fused.computed(self.run_fused(fused.Source.of(x), _COMPUTED).map())
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x))
            if self.relu:
                x = F.relu(x, inplace=True)
        return x

    def fuses_with(self, x: Tensor, pooling: Pooling, *, unpooled: bool = False) -> bool:
        handled = fused.handles(x, *self.convs, *self.norms, unpooled=unpooled)
        return handled and pooling.fusable and not fused.observed(self)

    def run_fused(self, source: fused.Source, wanted: fused.Wanted) -> fused.Result:
        layers: list[tuple[Any, Any]] = list(zip(self.convs, self.norms, strict=True))
        # The maps next to the image are the largest and the cheapest, so the backward pass makes them again.
        # That gains nothing for a map that the decoder takes, since its turn comes first.
        repeat = source.shape[1] <= fused.FEW_CHANNELS
        for layer in layers[:-1]:
            source = fused.Source.of(
                fused.run_layer(source, *layer, self.relu, fused.Wanted(), repeat=repeat).map()
            )
        return fused.run_layer(source, *layers[-1], self.relu, wanted, repeat=repeat and not wanted.full)


class EncoderBlock(nn.Module):
    """A run of convolutions, then pooling."""

    def __init__(self, block: ConvBlock, pooling: Pooling, *, keep_features: bool) -> None:
        super().__init__()
        self.block, self.pooling, self.keep_features = block, pooling, keep_features

    def forward(self, x: Tensor) -> tuple[Tensor, Switches]:
        tolerance = 0.0 if self.training else TIE_TOLERANCE
        if not self.block.fuses_with(x, self.pooling):
            return self.pooling.down(self.block(x), self.keep_features, tolerance)
        wanted = fused.Wanted(self.keep_features, tolerance=tolerance)
        result = self.block.run_fused(fused.Source.of(x), wanted)
        assert result.pooled is not None
        return result.pooled, Switches(
            result.argmax, result.size, result.full if self.keep_features else None
        )


class DecoderBlock(nn.Module):
    """Unpooling, plus the encoder's map where it was kept, then a run of convolutions."""

    def __init__(self, block: ConvBlock, pooling: Pooling) -> None:
        super().__init__()
        self.block, self.pooling = block, pooling

    def forward(self, y: Tensor, switches: Switches, head: "Classifier | None" = None) -> Tensor:
        """Applying the classifier here, as `head`, saves storing the block's own output."""
        if self.block.fuses_with(y, self.pooling, unpooled=True) and switches.argmax is not None:
            source = fused.Source.unpooling(y, switches.argmax, switches.size, switches.features)
            if head is not None and fused.handles(y, head, unpooled=True):
                return fused.convolve(
                    fused.Source.of(self.block.run_fused(source, fused.Wanted()).map()), head
                )
            x = fused.computed(self.block.run_fused(source, _COMPUTED).map())
        else:
            x = self.block(self.pooling.up(y, switches))
        return x if head is None else head(x)


class Classifier(Conv2d):
    """The last convolution, which gives a logit per class."""

    def __init__(self, channels: int, num_classes: int, kernel: int = 1) -> None:
        super().__init__(channels, num_classes, kernel, padding=kernel // 2)
