"""Random changes to a training image and its mask. All chance comes from the generator passed in."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from segcli.config import AugmentConfig
from segcli.data import IGNORE, SEARCH_STEP, DataSpec, TiledImage, TiledMask
from segcli.models.dense import reflect

Size = tuple[int, int]


def cut(
    image: Tensor | TiledImage, mask: Tensor | TiledMask, corner: Size, size: Size
) -> tuple[Tensor, Tensor]:
    """A window that may reach past the image: there the image is reflected and the mask ignored."""
    # Only what the window and its reflection show is read.
    rows, columns = (
        slice(max(min(start, 2 * length - 1 - start - side), 0), max(start + side, 1 - start))
        for start, side, length in zip(corner, size, mask.shape, strict=True)
    )
    image, mask = image[:, rows, columns], mask[rows, columns]
    corner = corner[0] - rows.start, corner[1] - columns.start
    before = [max(-start, 0) for start in corner]
    after = [
        max(start + side - length, 0) for start, side, length in zip(corner, size, mask.shape, strict=True)
    ]
    rows, columns = (
        slice(start + pad, start + pad + side) for start, pad, side in zip(corner, before, size, strict=True)
    )
    if any(before + after):
        mask = T.pad(mask[None], [before[1], before[0], after[1], after[0]], fill=IGNORE)[0]
        for axis in (0, 1):
            image = reflect(image, axis + 1, before[axis], after[axis])
    return image[:, rows, columns], mask[rows, columns]


class ClassPixels(NamedTuple):
    """The pixels of one class, on a grid of every `step`th one that is `width` wide."""

    found: np.ndarray
    width: int
    step: int

    @classmethod
    def find(cls, mask: Tensor, label: int) -> "ClassPixels | None":
        for step in (SEARCH_STEP, 1):
            coarse = mask[::step, ::step].short().numpy()
            if len(found := np.flatnonzero(coarse == label)):
                return cls(found.astype(np.min_scalar_type(coarse.size)), coarse.shape[1], step)
        return None

    def draw(self, random: np.random.Generator) -> Size:
        row, column = divmod(int(random.choice(self.found)), self.width)
        return row * self.step, column * self.step


def pixel_of_class(mask: Tensor | TiledMask, label: int, random: np.random.Generator) -> Size | None:
    if isinstance(mask, TiledMask):
        return mask.pixel_of_class(label, random)
    pixels = ClassPixels.find(mask, label)
    return None if pixels is None else pixels.draw(random)


class Window(NamedTuple):
    """The part of `source` size at `corner` is resized to `canvas`, rotated, trimmed evenly and flipped."""

    corner: Size
    source: Size
    canvas: Size
    degrees: float
    flips: tuple[bool, bool]  # of the rows' order, and of the columns'


class Augmenter:
    """Makes windows of `crop` pixels, plus the `border` on each side that unpadded convolutions use up."""

    def __init__(self, config: AugmentConfig, spec: DataSpec, crop: Size, border: int) -> None:
        self.config, self.crop = config, crop
        self.size = (crop[0] + 2 * border, crop[1] + 2 * border)
        self.mean = torch.tensor(spec.mean, dtype=torch.float32).view(-1, 1, 1)

    def window(self, shape: Size, random: np.random.Generator, focus: Size | None = None) -> Window:
        """A crop of an image of that shape, around `focus` if given."""
        config = self.config
        zoom = math.exp(random.uniform(*np.log(config.scale_range))) if config.scale else 1.0
        degrees = random.uniform(-1, 1) * config.rotate_degrees if config.rotate else 0.0
        spare = self._rotation_spare(degrees)
        canvas = self.size[0] + 2 * spare[0], self.size[1] + 2 * spare[1]

        # Only the part that will be seen is scaled, which is far cheaper than scaling the image.
        source = max(round(canvas[0] / zoom), 1), max(round(canvas[1] / zoom), 1)
        corner = []
        for axis in (0, 1):
            scored = max(round(self.crop[axis] / zoom), 1)
            start = self.start(shape[axis], scored, None if focus is None else focus[axis], random)
            corner.append(start - (source[axis] - scored) // 2)
        hflip, vflip = (wanted and random.random() < 0.5 for wanted in (config.hflip, config.vflip))
        return Window((corner[0], corner[1]), source, canvas, degrees, (vflip, hflip))

    def geometry(
        self,
        whole_image: Tensor | TiledImage,
        whole_mask: Tensor | TiledMask,
        random: np.random.Generator,
        focus: Size | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Crop around `focus` if given, then scale, rotate and flip."""
        height, width = whole_mask.shape
        corner, source, canvas, degrees, (vflip, hflip) = self.window((height, width), random, focus)
        image, mask = cut(whole_image, whole_mask, corner, source)
        # Resampling would pass through float32, which cannot hold the object numbers.
        dtype, mask = mask.dtype, mask.double() if mask.dtype == torch.int32 else mask
        if source != canvas:
            image = T.resize(image, list(canvas), InterpolationMode.BILINEAR, antialias=True)
            mask = T.resize(mask[None], list(canvas), InterpolationMode.NEAREST_EXACT)[0]
        if degrees:
            image = T.rotate(image.float(), degrees, InterpolationMode.BILINEAR)
            mask = T.rotate(mask[None], degrees, InterpolationMode.NEAREST, fill=[IGNORE])[0]
            image, mask = cut(image, mask, self._rotation_spare(degrees), self.size)
        if hflip:
            image, mask = T.horizontal_flip(image), T.horizontal_flip(mask)
        if vflip:
            image, mask = T.vertical_flip(image), T.vertical_flip(mask)
        return image, mask.to(dtype)

    def colors(self, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Each band's gain and offset, for a change of brightness, contrast and colour balance."""
        strength = self.config.color_strength if self.config.color else 0.0
        brightness, contrast = np.exp(random.uniform(-strength, strength, 2))
        balance = np.exp(random.uniform(-strength, strength, len(self.mean)) / 5)
        gain = torch.tensor(brightness * balance, dtype=torch.float32).view(-1, 1, 1)
        return gain * float(contrast), gain * self.mean * float(1 - contrast)

    def recolor_(self, image: Tensor, random: np.random.Generator) -> None:
        """For a float image of any depth and band count."""
        if self.config.color:
            gain, offset = self.colors(random)
            image.mul_(gain).add_(offset)

    def start(self, length: int, window: int, focus: int | None, random: np.random.Generator) -> int:
        """Where a window begins on one axis. It is negative where the window is the longer."""
        room = length - window
        if not self.config.crop:
            return room // 2
        if focus is None:
            return int(random.integers(min(room, 0), max(room, 0) + 1))
        return int(np.clip(focus - random.integers(window), min(room, 0), max(room, 0)))

    def _rotation_spare(self, degrees: float) -> Size:
        """Extra pixels on each side, so that no empty corner turns into the window."""
        if not degrees:
            return 0, 0
        sin, cos = abs(math.sin(math.radians(degrees))), abs(math.cos(math.radians(degrees)))
        height, width = self.size
        rows, columns = height * cos + width * sin - height, width * cos + height * sin - width
        return max(math.ceil(rows / 2), 0) + 1, max(math.ceil(columns / 2), 0) + 1
