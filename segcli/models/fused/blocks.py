"""The fused forms of `models.block`. Each falls back on the plain form where the kernels do not apply."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from segcli.backends.conv.launch import Method
from segcli.models import block as plain
from segcli.models.fused import functions
from segcli.models.fused.functions import computed
from segcli.models.fused.layers import Result, Wanted, convolve, run_layer
from segcli.models.fused.maps import FEW_CHANNELS, Deferred, Source
from segcli.models.fused.modules import Conv2d
from segcli.models.fused.rules import handles, observed
from segcli.models.pooling import Switches

_COMPUTED = Wanted(compute=True)


@dataclass(frozen=True)
class _DeferredSwitches(Switches):
    """Holds the encoder's map before its batch norm, which the decoder's kernel applies as it loads it."""

    deferred: Deferred

    def features(self) -> Tensor:
        return computed(self.deferred)


def _fuses(stage: plain.EncoderBlock | plain.DecoderBlock, x: Tensor, *, unpooled: bool = False) -> bool:
    handled = handles(x, *stage.block.convs, *stage.block.norms, unpooled=unpooled)
    return handled and stage.pooling.fusable and not observed(stage.block)


def _run(block: plain.ConvBlock, source: Source, wanted: Wanted) -> Result:
    layers: list[tuple[Any, Any]] = list(zip(block.convs, block.norms, strict=True))
    # The maps next to the image are the largest and the cheapest, so the backward pass makes them again.
    # That gains nothing for a map that the decoder takes, since its turn comes first.
    repeat = source.shape[1] <= FEW_CHANNELS
    for layer in layers[:-1]:
        source = Source.of(run_layer(source, *layer, block.relu, Wanted(), repeat=repeat).map())
    return run_layer(source, *layers[-1], block.relu, wanted, repeat=repeat and not wanted.full)


class ConvBlock(plain.ConvBlock):
    def forward(self, x: Tensor) -> Tensor:
        if not handles(x, *self.convs, *self.norms):
            return super().forward(x)
        return computed(_run(self, Source.of(x), _COMPUTED).map())


class EncoderBlock(plain.EncoderBlock):
    def forward(self, x: Tensor) -> tuple[Tensor, Switches]:
        if not _fuses(self, x):
            return super().forward(x)
        result = _run(self.block, Source.of(x), Wanted(self.keep_features, tolerance=self.tolerance))
        assert result.pooled is not None
        if self.keep_features:
            return result.pooled, _DeferredSwitches(result.argmax, result.size, None, result.map())
        return result.pooled, Switches(result.argmax, result.size, None)


class DecoderBlock(plain.DecoderBlock):
    def forward(self, y: Tensor, switches: Switches, head: plain.Classifier | None = None) -> Tensor:
        first: Any = self.block.convs[0]
        if switches.argmax is None or not (
            _fuses(self, y, unpooled=True) and Method.of(first.weight, y.shape[1], 1).tiled
        ):
            return super().forward(y, switches, head)
        added = switches.deferred if isinstance(switches, _DeferredSwitches) else switches.kept
        source = Source.unpooling(y, switches.argmax, switches.size, added)
        if head is not None and handles(y, head, unpooled=True):
            # This saves storing the block's own output.
            return convolve(Source.of(_run(self.block, source, Wanted()).map()), head)
        x = computed(_run(self.block, source, _COMPUTED).map())
        return x if head is None else head(x)


class AddEnlarged(plain.AddEnlarged):
    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        fused = handles(fine) and handles(coarse)
        return functions.AddEnlarged.apply(fine, coarse) if fused else super().forward(fine, coarse)


class Classifier(plain.Classifier, Conv2d):
    pass
