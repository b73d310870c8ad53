"""A checked data set, and its splits as the trainer and the evaluation read them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from segcli.data.io.images import rescale, rescale_mask
from segcli.data.samples import Sample
from segcli.data.spec import IGNORE, DataSpec
from segcli.data.tiles import TiledImage, TiledMask, as_tensor

if TYPE_CHECKING:
    from torch import Tensor

Opened: TypeAlias = "tuple[Tensor, Tensor] | tuple[TiledImage, TiledMask]"


class MemoryBudget:
    """The bytes that a data set's splits may still spend on decoded images, in each process."""

    def __init__(self, size: int, ceiling: int | None = None) -> None:
        """`ceiling` is the most that all processes may spend together."""
        self.size = self.left = size
        self.ceiling = ceiling
        self.share_between(1)

    def share_between(self, processes: int) -> None:
        if self.ceiling is not None:
            size = min(self.size, self.ceiling // processes)
            self.size, self.left = size, self.left - (self.size - size)

    def take(self, size: int) -> bool:
        if size > self.left:
            return False
        self.left -= size
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryBudget, (self.size,)


@dataclass(eq=False, repr=False)
class Split:
    spec: DataSpec
    samples: Sequence[Sample]
    budget: MemoryBudget
    _cache: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.samples)

    @cached_property
    def names(self) -> list[str]:
        return [sample.name for sample in self.samples]

    @cached_property
    def sizes(self) -> list[tuple[int, int]]:
        """Height and width, before scaling."""
        return [sample.size for sample in self.samples]

    @cached_property
    def _counts(self) -> np.ndarray:
        return np.array([s.counts for s in self.samples], np.int64).reshape(-1, len(self.spec.classes) + 1)

    @property
    def class_pixels(self) -> np.ndarray:
        """Images × classes."""
        return self._counts[:, :IGNORE]

    @property
    def ignored(self) -> np.ndarray:
        return self._counts[:, IGNORE]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}}

    def load(self, index: int) -> tuple[Tensor, Tensor]:
        """The C×H×W image and the H×W mask at their own size. Do not write to them."""
        return self.load_scaled(index) if self.spec.scale == 1 else _whole(self._open(index, 1))

    def load_scaled(self, index: int) -> tuple[Tensor, Tensor]:
        """As `load`, at the model's scale."""
        return _whole(self.open_scaled(index))

    def open_scaled(self, index: int) -> Opened:
        """As `load_scaled`, but of a large image only what is then sliced out is read."""
        if index in self._cache:
            return self._cache[index]
        pair = self._open(index, self.spec.scale)
        # Nothing is evicted: an epoch reads every image, so no choice would get more hits.
        if not isinstance(pair[0], TiledImage) and self.budget.take(pair[0].nbytes + pair[1].nbytes):
            self._cache[index] = pair
        return pair

    def _open(self, index: int, scale: float) -> Opened:
        return self._decode(index, scale)

    def _decode(self, index: int, scale: float) -> tuple[Tensor, Tensor]:
        pixels, mask = self.samples[index].arrays(self.spec)
        image = pixels.transpose(2, 0, 1)
        image = image if scale == 1 else rescale(image, self.spec)
        return as_tensor(image.copy()), as_tensor(rescale_mask(mask, scale))

    def subset(self, indices: Sequence[int]) -> Self:
        return replace(self, samples=[self.samples[index] for index in indices])


def _whole(pair: Opened) -> tuple[Tensor, Tensor]:
    return (pair[0][:, :, :], pair[1][:, :]) if isinstance(pair[0], TiledImage) else pair
