"""The host's part of a batch that a GPU makes: which stored pixels each row and column is blended from.

All chance is drawn by `Batches` and its `Augmenter`, so the samples are those of the ordinary loader.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from segcli.training.sampling.augment import ClassPixels, Size, Window
from segcli.training.sampling.batches import Batches


class Stored(NamedTuple):
    """An image among all others, which lie row after row in one long array."""

    start: int
    size: Size
    classes: dict[int, ClassPixels | None]


class Plan(NamedTuple):
    """The first four are taps × N × length. The last tap is the label's, of weight 0 outside the image."""

    rows: Tensor  # where each starts in the long array
    row_weights: Tensor
    columns: Tensor
    column_weights: Tensor
    rotations: Tensor  # N×2×3, for `affine_grid`
    colors: Tensor  # N×2×C×1×1 gains and offsets

    def map(self, change: Callable[[Tensor], Tensor]) -> "Plan":
        return Plan._make(map(change, self))


class Plans(Dataset[Plan]):
    """`plans[n]` is the plan of `batches[n]`. Loader processes can make them, since they need no pixels."""

    def __init__(self, batches: Batches, images: Sequence[Stored]) -> None:
        self.batches, self.images = batches, images
        config, size = batches.augmenter.config, np.array(batches.augmenter.size)
        # All samples share one canvas, in which the window can turn by any angle.
        spare = np.ceil((math.hypot(*size) - size) / 2).astype(int) + 1 if config.rotate else 0
        self.canvas = size + 2 * spare
        most_shrunk = 1 / config.scale_range[0] + 0.5 / size.min()  # A window's side is rounded.
        self.taps = math.ceil(2 * max(most_shrunk, 1)) if config.scale else 1

    def __getitem__(self, first: int) -> Plan:
        augmenter, images, windows, colors = self.batches.augmenter, [], [], []
        for number in range(first, first + self.batches.batch_size):
            index, label, random = self.batches.choose(number)
            image = self.images[index]
            pixels = None if label is None else image.classes[label]
            images.append(image)
            windows.append(
                augmenter.window(image.size, random, None if pixels is None else pixels.draw(random))
            )
            colors.append(torch.stack(augmenter.colors(random)))
        (rows, row_weights), (columns, column_weights) = (
            self._axis(axis, images, windows) for axis in (0, 1)
        )
        starts, widths = np.array([(image.start, image.size[1]) for image in images]).T[..., None]
        rotations = np.array([self._rotation(window) for window in windows], np.float32)
        arrays = starts + rows * widths, row_weights, columns, column_weights, rotations
        return Plan._make([*map(torch.from_numpy, arrays), torch.stack(colors)])

    def _axis(self, axis: int, images: list[Stored], windows: list[Window]) -> tuple[np.ndarray, np.ndarray]:
        """The positions in each image, and the weights, that cut, resize with antialiasing and flip it."""
        length, corner, source, canvas, flipped = np.array(
            [
                (image.size[axis], each.corner[axis], each.source[axis], each.canvas[axis], each.flips[axis])
                for image, each in zip(images, windows, strict=True)
            ]
        ).T[..., None]
        on_canvas = (np.arange(self.canvas[axis]) - (self.canvas[axis] - canvas) // 2).clip(0, canvas - 1)
        on_canvas = np.where(flipped, canvas - 1 - on_canvas, on_canvas)
        # In float32, so that a centre between two pixels takes the label that torch's resizing does.
        step = (source / canvas).astype(np.float32)
        centres, reach = (on_canvas + 0.5).astype(np.float32) * step, np.maximum(step, 1)
        taps = np.floor(centres - reach + 0.5) + np.arange(self.taps, dtype=np.float32)[:, None, None]
        weights = (1 - np.abs(taps + 0.5 - centres) / reach).clip(0) * ((taps >= 0) & (taps < source))

        positions = corner + np.concatenate([taps, centres[None]]).astype(np.int64)
        inside = (positions[-1:] >= 0) & (positions[-1:] < length)
        period = np.maximum(2 * length - 2, 1)
        positions %= period
        return np.minimum(positions, period - positions), np.concatenate([weights / weights.sum(0), inside])

    def _rotation(self, window: Window) -> list[list[float]]:
        """From the window to the canvas, which is flipped already. One flip reverses the turn."""
        angle = math.radians(window.degrees) * (-1) ** sum(window.flips)
        sin, cos = math.sin(angle), math.cos(angle)
        (height, width), (rows, columns) = self.batches.augmenter.size, self.canvas
        return [
            [cos * width / columns, -sin * height / columns, 0],
            [sin * width / rows, cos * height / rows, 0],
        ]
