"""Rectangles of an image, and bilinear resizing of one rectangle at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

Size = tuple[int, int]
Region = tuple[slice, slice]


def split_evenly(span: slice, longest: int, multiple: int = 1) -> Iterator[slice]:
    """The fewest near-equal parts of `span`, cut at multiples of `multiple` from its start."""
    units = -(-(span.stop - span.start) // multiple)
    parts = -(-units // max(1, longest // multiple))
    cuts = [min(span.stop, span.start + units * i // parts * multiple) for i in range(parts + 1)]
    return (slice(start, stop) for start, stop in pairwise(cuts))


def relative(span: slice, outer: slice) -> slice:
    """`span`, counted from the start of `outer`."""
    return slice(span.start - outer.start, span.stop - outer.start)


def mirrored(span: slice, length: int) -> slice:
    return slice(length - span.stop, length - span.start)


def with_context(span: slice, length: int, context: int, multiple: int) -> slice:
    """`span` and its surroundings, cut only where the network's pooling grid has a line."""
    start = max(0, span.start - context) // multiple * multiple
    stop = -(-(span.stop + context) // multiple) * multiple
    return slice(start, min(length, stop))


@dataclass(frozen=True)
class Resize:
    """Gives any region of a centre-aligned bilinear resize without making the whole of it."""

    source: Size
    target: Size

    def needs(self, region: Region) -> Region:
        """The part of the source that `region` of the target is blended from."""
        if self.source == self.target:
            return region
        rows, columns = (self._neighbours(axis, span) for axis, span in enumerate(region))
        return (
            slice(int(rows[0][0]), int(rows[1][-1]) + 1),
            slice(int(columns[0][0]), int(columns[1][-1]) + 1),
        )

    def apply(self, values: Tensor, held: Region, region: Region) -> Tensor:
        """`region` of the target, from …×h×w `values` that cover `held` of the source."""
        if self.source == self.target:
            return values[..., relative(region[0], held[0]), relative(region[1], held[1])]
        for axis, shape in enumerate([(-1, 1), (1, -1)]):
            before, after, weight = self._neighbours(axis, region[axis])
            first, second = (
                values.index_select(axis - 2, (index - held[axis].start).to(values.device))
                for index in (before, after)
            )
            values = first.lerp_(second, weight.to(values).view(shape))
        return values

    def _neighbours(self, axis: int, span: slice) -> tuple[Tensor, Tensor, Tensor]:
        centres = torch.arange(span.start, span.stop, dtype=torch.float64) + 0.5
        last = self.source[axis] - 1
        position = (centres * self.source[axis] / self.target[axis] - 0.5).clamp(0, last)
        before = position.long()
        return before, (before + 1).clamp(max=last), position - before
