"""Recomputing in place of saving.

A map that is cheap to make again gets a function that does so. Inside `instead_of_saving`, autograd keeps
that maker and lets the map go, so the maps themselves stay ordinary tensors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

Maker = Callable[[], Tensor]

SMALLEST_BYTES = 1 << 22  # Smaller maps are simply saved, as the bookkeeping would cost more than they do.
# Each map's maker, and the map's version at the time.
_makers = WeakTensorKeyDictionary()


def remember(x: Tensor, make: Callable[..., Any], *ingredients: Tensor) -> None:
    """Note that `x` is `make(*ingredients)`. It is made again at most once, however many need it."""
    if not (torch.is_grad_enabled() and x.requires_grad and _worth_it(x)):
        return
    sources = [_maker_of(ingredient) for ingredient in ingredients]
    made: list[Tensor] = []

    def maker() -> Tensor:
        if not made:
            made.append(make(*(source() for source in sources)))
            sources.clear()
        return made[0]

    _makers[x] = maker, x._version


def alias(x: Tensor, original: Tensor) -> None:
    """Note that `x` shares `original`'s memory, and with it any maker."""
    if _worth_it(x) and original in _makers:
        _makers[x] = _makers[original]


def _maker_of(x: Tensor) -> Maker:
    """The maker of `x` if it still holds, or else one that simply keeps `x`."""
    maker, version = _makers.get(x, (None, None))
    if version == x._version:
        return maker
    kept, version = x.detach(), x._version

    def keep() -> Tensor:
        # Autograd leaves this check to whoever takes over the saving.
        if kept._version != version:
            raise RuntimeError(
                f"A tensor of shape {tuple(kept.shape)} that is needed for gradient computation "
                "has been modified by an inplace operation."
            )
        return kept

    return keep


def instead_of_saving(*maps: Tensor | None) -> AbstractContextManager[Any]:
    if not any(x is not None and _worth_it(x) for x in maps):
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_maker_of, lambda maker: maker())


def _worth_it(x: Tensor) -> bool:
    # Only the innermost saving hooks apply, so ours would defeat those of `torch.utils.checkpoint`.
    return x.nbytes >= SMALLEST_BYTES and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
