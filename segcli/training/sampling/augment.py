"""Random changes to a training image and its mask. All chance comes from the generator passed in."""

import math

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from segcli.config import AugmentConfig
from segcli.data import IGNORE, DataSpec
from segcli.data.tiles import SEARCH_STEP, TiledImage, TiledMask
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


def pixel_of_class(mask: Tensor | TiledMask, label: int, random: np.random.Generator) -> Size | None:
    if isinstance(mask, TiledMask):
        return mask.pixel_of_class(label, random)
    for step in (SEARCH_STEP, 1):
        coarse = mask.numpy()[::step, ::step]
        if len(found := np.flatnonzero(coarse == label)):
            row, column = divmod(int(random.choice(found)), coarse.shape[1])
            return row * step, column * step
    return None


class Augmenter:
    """Makes windows of `crop` pixels, plus the `border` on each side that unpadded convolutions use up."""

    def __init__(self, config: AugmentConfig, spec: DataSpec, crop: Size, border: int) -> None:
        self.config, self.crop = config, crop
        self.size = (crop[0] + 2 * border, crop[1] + 2 * border)
        self.mean = torch.tensor(spec.mean, dtype=torch.float32).view(-1, 1, 1)

    def geometry(
        self,
        image: Tensor | TiledImage,
        mask: Tensor | TiledMask,
        random: np.random.Generator,
        focus: Size | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Crop around `focus` if given, then scale, rotate and flip."""
        config = self.config
        zoom = math.exp(random.uniform(*np.log(config.scale_range))) if config.scale else 1.0
        degrees = random.uniform(-1, 1) * config.rotate_degrees if config.rotate else 0.0
        spare = self._rotation_spare(degrees)
        canvas = [side + 2 * extra for side, extra in zip(self.size, spare, strict=True)]

        # Only the part that will be seen is scaled, which is far cheaper than scaling the image.
        source = [max(round(side / zoom), 1) for side in canvas]
        corner = []
        for axis in (0, 1):
            scored = max(round(self.crop[axis] / zoom), 1)
            start = self.start(mask.shape[axis], scored, None if focus is None else focus[axis], random)
            corner.append(start - (source[axis] - scored) // 2)
        image, mask = cut(image, mask, (corner[0], corner[1]), (source[0], source[1]))

        if source != canvas:
            image = T.resize(image, canvas, InterpolationMode.BILINEAR, antialias=True)
            mask = T.resize(mask[None], canvas, InterpolationMode.NEAREST_EXACT)[0]
        if degrees:
            image = T.rotate(image.float(), degrees, InterpolationMode.BILINEAR)
            mask = T.rotate(mask[None], degrees, InterpolationMode.NEAREST, fill=[IGNORE])[0]
            image, mask = cut(image, mask, spare, self.size)
        if config.hflip and random.random() < 0.5:
            image, mask = T.horizontal_flip(image), T.horizontal_flip(mask)
        if config.vflip and random.random() < 0.5:
            image, mask = T.vertical_flip(image), T.vertical_flip(mask)
        return image, mask

    def recolor_(self, image: Tensor, random: np.random.Generator) -> None:
        """Change brightness, contrast and colour balance of a float image, of any depth and band count."""
        if not self.config.color:
            return
        strength = self.config.color_strength
        brightness, contrast = np.exp(random.uniform(-strength, strength, 2))
        balance = np.exp(random.uniform(-strength, strength, len(image)) / 5)
        gain = torch.tensor(brightness * balance, dtype=torch.float32).view(-1, 1, 1)
        image.mul_(gain * float(contrast)).add_(gain * self.mean * float(1 - contrast))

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
