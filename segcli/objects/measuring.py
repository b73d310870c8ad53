"""Measures all of an image's objects at once, since a loop over 100,000 of them would take minutes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from segcli.data import DataSpec, PixelSize
from segcli.objects.finding import Objects
from segcli.objects.runs import Runs

FIELDS = (
    *("class", "object", "area", "unit", "x", "y", "left", "top", "right", "bottom"),
    *("length", "width", "perimeter", "confidence", "touches_edge", "pixels"),
)


@dataclass(frozen=True)
class Measured:
    """An image's objects, in the order of their numbers."""

    classes: np.ndarray
    runs: Runs
    columns: dict[str, np.ndarray]
    """`FIELDS`, then the intensities."""

    def __len__(self) -> int:
        return len(self.classes)

    def records(self) -> Iterator[dict[str, Any]]:
        for row in zip(*(column.tolist() for column in self.columns.values()), strict=True):
            yield dict(zip(self.columns, row, strict=True))


def measure(
    objects: Objects,
    spec: DataSpec,
    pixel: PixelSize,
    confidence: np.ndarray | None = None,
    bands: np.ndarray | None = None,
) -> Measured:
    """`confidence` is H×W from 0 to 255, and `bands` the image's H×W×C values."""
    numbers, count, runs = objects.numbers, len(objects.classes), Runs.of(objects.numbers)
    columns, inside = _shapes(runs, pixel), numbers > 0
    # Pixels come run by run in the image's order, so each run is reduced first, and then each object.
    lengths, order = runs.right - runs.left, np.argsort(runs.row * numbers.shape[1] + runs.left)
    firsts = lengths[order].cumsum() - lengths[order]

    def reduce(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        by_run = np.empty(len(order), np.float64 if values.dtype.kind == "f" else np.int64)
        by_run[order] = combine.reduceat(values, firsts, dtype=by_run.dtype)
        return runs.per_object(combine, by_run)

    pixels = columns["pixels"]
    columns |= {
        "class": np.array(spec.classes, object)[objects.classes],
        "object": np.arange(1, count + 1),
        "unit": np.full(count, pixel.unit, object),
        "confidence": np.full(count, None),
        "touches_edge": np.isin(
            np.arange(1, count + 1), numbers[_at_edge(objects.mask >= len(spec.classes))]
        ),
        "perimeter": _perimeters(numbers, count, pixel),
    }
    if confidence is not None:
        columns["confidence"] = reduce(np.add, confidence[inside]) / pixels / 255
    columns = {field: columns[field] for field in FIELDS}
    for number, band in enumerate(() if bands is None else bands.transpose(2, 0, 1), 1):
        total, top = reduce(np.add, values := band[inside]), reduce(np.maximum, values)
        columns |= {f"mean_{number}": total / pixels, f"sum_{number}": total, f"max_{number}": top}
    return Measured(objects.classes, runs, columns)


def _at_edge(no_data: np.ndarray) -> np.ndarray:
    """The pixels at the image's edge, or beside no data."""
    padded = np.pad(no_data, 1, constant_values=True)
    rows = padded[:-2] | padded[1:-1] | padded[2:]
    return (rows[:, :-2] | rows[:, 1:-1] | rows[:, 2:]) & ~no_data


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
