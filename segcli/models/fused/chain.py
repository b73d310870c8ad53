"""Runs layers in turn, and fuses each convolution, batch norm and ReLU among them."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from segcli.models.fused.functions import computed
from segcli.models.fused.layers import Wanted, normalize, run_layer
from segcli.models.fused.maps import Deferred, Source
from segcli.models.fused.rules import handles, observed


def run_chain(layers: Iterable[Any], image: Tensor) -> Tensor:
    x: Any = image
    waiting: deque[Any] = deque(_flattened(layers))

    def next_is(kind: type) -> bool:
        return bool(waiting) and isinstance(waiting[0], kind)

    while waiting:
        layer, raw = waiting.popleft(), x.raw if isinstance(x, Deferred) else x
        if isinstance(layer, nn.Conv2d) and next_is(nn.BatchNorm2d) and handles(raw, layer, waiting[0]):
            finish = partial(run_layer, Source.of(x), layer, waiting.popleft())
        elif isinstance(layer, nn.BatchNorm2d) and handles(raw, layer):
            finish = partial(normalize, computed(x), layer)
        else:
            x = layer(computed(x))
            continue
        if relu := bool(waiting) and type(waiting[0]) is nn.ReLU and not observed(waiting[0]):
            waiting.popleft()
        x = finish(relu, Wanted(compute=not next_is(nn.Conv2d))).map()
    return computed(x)


def _flattened(layers: Iterable[Any]) -> Iterator[nn.Module]:
    """A fused form that only runs its children in turn lists them as its `fused_steps`."""
    for layer in layers:
        if observed(layer):
            yield layer
        elif hasattr(type(layer), "fused_steps") and (steps := layer.fused_steps()) is not None:
            yield from _flattened(steps)
        elif type(layer) is not nn.Identity:
            yield layer
