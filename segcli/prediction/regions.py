"""Rectangles of an image, and bilinear resizing of one rectangle at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from segcli.prediction.arrays import Array, constant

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

    def apply(self, values: Array, held: Region, region: Region) -> Array:
        """`region` of the target, from …×h×w `values` that cover `held` of the source."""
        if self.source == self.target:
            return values[..., relative(region[0], held[0]), relative(region[1], held[1])]
        for axis, later_axes in enumerate([(slice(None),), ()]):
            before, after, weight = self._neighbours(axis, region[axis])
            values, step = (values[..., index - held[axis].start, *later_axes] for index in (before, after))
            step -= values
            step *= constant(weight[:, None] if later_axes else weight, values)
            values += step
        return values

    def _neighbours(self, axis: int, span: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        centres, last = np.arange(span.start, span.stop) + 0.5, self.source[axis] - 1
        position = (centres * self.source[axis] / self.target[axis] - 0.5).clip(0, last)
        before = position.astype(np.int64)
        return before, np.minimum(before + 1, last), position - before
