"""Measures all of a class's objects at once, since a loop over 100,000 of them would take minutes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

from segcli.data import DataSpec, PixelSize, background_of
from segcli.objects.rules import Finder

FIELDS = (
    *("class", "object", "area", "unit", "x", "y", "left", "top", "right", "bottom"),
    *("length", "width", "perimeter", "confidence", "touches_edge", "pixels"),
)


@dataclass(frozen=True)
class Runs:
    """The stretches of each object within a row, object after object."""

    row: np.ndarray
    left: np.ndarray
    right: np.ndarray
    starts: np.ndarray
    """Where each object's runs start, and then their number."""

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Runs":
        begins = np.ones(numbers.shape, bool)
        np.not_equal(numbers[:, 1:], numbers[:, :-1], out=begins[:, 1:])
        first = np.flatnonzero(begins)
        owners, lengths = numbers.ravel()[first], np.diff(first, append=numbers.size)
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners == 0) :]
        row, left = np.divmod(first[order], numbers.shape[1])
        starts = np.searchsorted(owners[order], np.arange(1, owners.max() + 2))
        return cls(row, left, left + lengths[order], starts)

    def per_object(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        return combine.reduceat(values, self.starts[:-1])

    def one(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        own = slice(self.starts[index], self.starts[index + 1])
        return self.row[own], self.left[own], self.right[own]


@dataclass(frozen=True)
class ClassObjects:
    index: int
    runs: Runs
    columns: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.runs.starts) - 1

    def records(self) -> Iterator[dict[str, Any]]:
        for row in zip(*(self.columns[field].tolist() for field in FIELDS), strict=True):
            yield dict(zip(FIELDS, row, strict=True))


def survey(
    mask: np.ndarray, confidence: np.ndarray | None, spec: DataSpec, finder: Finder
) -> list[ClassObjects]:
    """Those of each class that has any. Values past the classes are no data; `confidence` is 0 to 255."""
    found, first, background = [], 1, background_of(spec)
    at_edge = _beside_the_unknown(mask >= len(spec.classes))
    for index in np.unique(mask).tolist():
        if index == background or index >= len(spec.classes):
            continue
        numbers = finder.numbers(mask == index)
        runs = Runs.of(numbers)
        if count := len(runs.starts) - 1:
            columns = _shapes(runs, finder.pixel)
            inside = numbers > 0
            columns |= {
                "class": np.full(count, spec.classes[index], object),
                "object": np.arange(first, first + count),
                "unit": np.full(count, finder.pixel.unit, object),
                "confidence": np.full(count, None)
                if confidence is None
                else np.bincount(numbers[inside], confidence[inside])[1:] / columns["pixels"] / 255,
                "touches_edge": np.isin(np.arange(1, count + 1), numbers[at_edge]),
                "perimeter": _perimeters(numbers, count, finder.pixel),
            }
            found.append(ClassObjects(index, runs, columns))
            first += count
    return found


def _beside_the_unknown(no_data: np.ndarray) -> np.ndarray:
    beside = ndimage.maximum_filter(no_data, 3) if no_data.any() else np.zeros_like(no_data)
    beside[[0, -1]] = beside[:, [0, -1]] = True
    return beside & ~no_data


def _shapes(runs: Runs, pixel: PixelSize) -> dict[str, np.ndarray]:
    lengths = runs.right - runs.left
    pixels = runs.per_object(np.add, lengths)
    x = runs.per_object(np.add, lengths * (runs.left + runs.right) / 2) / pixels
    y = runs.per_object(np.add, lengths * (runs.row + 0.5)) / pixels
    sides = _extents(runs, x, y, pixel)
    return {
        "pixels": pixels,
        "area": pixels * pixel.area,
        "x": x,
        "y": y,
        "left": runs.per_object(np.minimum, runs.left),
        "top": runs.per_object(np.minimum, runs.row),
        "right": runs.per_object(np.maximum, runs.right),
        "bottom": runs.per_object(np.maximum, runs.row) + 1,
        "length": sides.max(0),
        "width": sides.min(0),
    }


def _extents(runs: Runs, x: np.ndarray, y: np.ndarray, pixel: PixelSize) -> np.ndarray:
    """2 × objects: how far each reaches along its two principal axes. Points are complex numbers here."""
    each, lengths = np.diff(runs.starts), runs.right - runs.left
    centres = ((runs.left + runs.right) / 2 - x.repeat(each)) * pixel.width
    centres = centres + 1j * (runs.row + 0.5 - y.repeat(each)) * pixel.height
    halves = (lengths * pixel.width + 1j * pixel.height) / 2
    moments = runs.per_object(np.add, lengths * (centres**2 + (halves**2).real / 3))
    # Rounded, so that a square, which has no such axes, is measured upright.
    turns = np.exp(-0.5j * np.angle(np.round(moments / pixel.area, 6))).repeat(each)
    corners = (
        np.stack([centres + halves, centres - halves, centres + halves.conj(), centres - halves.conj()])
        * turns
    )
    return np.stack(
        [
            runs.per_object(np.maximum, along.max(0)) - runs.per_object(np.minimum, along.min(0))
            for along in (corners.real, corners.imag)
        ]
    )


def _perimeters(numbers: np.ndarray, count: int, pixel: PixelSize) -> np.ndarray:
    """Crofton's formula in four directions. scikit-image has it for one object and square pixels only."""
    (height, width), padded = numbers.shape, np.pad(numbers, 1)
    slope = math.atan2(pixel.height, pixel.width)
    angles = {(0, 1): slope, (1, 0): math.pi / 2 - slope, (1, 1): math.pi / 4, (1, -1): math.pi / 4}
    total = np.zeros(count + 1)
    for (down, across), angle in angles.items():
        leaving = numbers != padded[1 + down :, 1 + across :][:height, :width]
        between_lines = pixel.area / math.hypot(down * pixel.height, across * pixel.width)
        total += angle * between_lines * np.bincount(numbers[leaving], minlength=count + 1)
    return total[1:]
