"""The built-in data set: textured shapes whose colours say nothing of their class."""

import colorsys
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from segcli.data.classes.masks import RawMask, to_classes
from segcli.data.io.decoding import Picture
from segcli.data.io.images import conform_bands
from segcli.data.samples import Sample
from segcli.data.scan import facts_of
from segcli.data.spec import IGNORE, DataSpec

CLASSES = ("background", "stripes", "dots", "checks")
SIZE = 96
COUNTS = {"train": 320, "val": 48}


def _color(hue: float, saturation: float, value: float) -> np.ndarray:
    return np.array(colorsys.hsv_to_rgb(hue % 1, saturation, value), np.float32) * 255


def _outline(kind: int, u: np.ndarray, v: np.ndarray, radius: float) -> np.ndarray:
    """The distance outside a rounded box, a disc or a triangle; negative within."""
    if kind == 1:
        return np.sqrt(np.hypot(u * u, v * v)) - 0.9 * radius
    if kind == 2:
        return np.hypot(u, v) - radius
    sides = np.maximum(0.866 * np.abs(u) + 0.5 * v, -v) - 0.72 * radius
    return np.maximum(sides, np.hypot(u, v) - 1.25 * radius)


def _texture(kind: int, u: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """From 0 to 1: how much of the lighter tone a pixel takes."""
    if kind == 1:
        return (0.5 + 1.2 * np.sin(u * (2 * np.pi / 6))).clip(0, 1)
    if kind == 2:
        return (2.2 - np.hypot(x % 6 - 3, y % 6 - 3)).clip(0, 1)
    return (x // 3 + y // 3) % 2


def draw(index: int, size: int = SIZE) -> tuple[np.ndarray, np.ndarray]:
    """Picture number `index`: the H×W×3 image and its mask, in which outlines are ignored."""
    random = np.random.RandomState(index)  # NumPy promises never to change this stream.
    y, x = np.mgrid[:size, :size].astype(np.float32)
    hue, slope = random.uniform(size=2).tolist()
    fade = ((x * slope + y * (1 - slope)) / size)[..., None]
    light = _color(hue, random.uniform(0.1, 0.3), 0.97)
    deep = _color(hue + 0.12, random.uniform(0.3, 0.6), random.uniform(0.7, 0.9))
    image = light + (deep - light) * fade
    mask = np.zeros((size, size), np.int16)
    corners = random.permutation(4)
    for corner, kind in zip(corners, random.permutation(3) + 1, strict=False):
        centre = (0.28 + 0.44 * np.array(divmod(corner, 2)) + random.uniform(-0.1, 0.1, 2)) * size
        dx, dy = x - float(centre[0]), y - float(centre[1])
        angle = random.uniform(0, 2 * np.pi)
        cos, sin = float(np.cos(angle)), float(np.sin(angle))
        u, v = dx * cos + dy * sin, dy * cos - dx * sin
        distance = _outline(kind, u, v, random.uniform(0.17, 0.26) * size)
        hue = random.uniform()
        dark = _color(hue, random.uniform(0.5, 0.75), random.uniform(0.55, 0.75))
        fill = dark + (_color(hue, 0.15, 1) - dark) * _texture(kind, u, x, y)[..., None]
        image += (fill - image) * (0.5 - distance).clip(0, 1)[..., None]
        mask[distance < 0] = kind
        mask[np.abs(distance) < 0.75] = IGNORE
    return image.round().astype(np.uint8), mask


@dataclass(frozen=True)
class _Drawn:
    image: np.ndarray
    mask: RawMask

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        return conform_bands(self.image, spec, "The built-in set"), to_classes(self.mask, spec.labels)


def samples() -> list[Sample]:
    made = []
    for index, split in enumerate(split for split, count in COUNTS.items() for _ in range(count)):
        image, classes = draw(index)
        mask = RawMask(classes.astype(np.uint8))
        sample = Sample(f"{index:04d}.png", split=split, source=_Drawn(image, mask))
        sample.image, sample.mask, sample.look = facts_of(Picture(image), mask)
        made.append(sample)
    return made


def write_folder(path: str | os.PathLike[str], count: int = 60, size: int = SIZE) -> Path:
    """Saves the first `count` pictures as images/, masks/ and classes.txt."""
    root = Path(path)
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, mask = draw(index, size)
        Image.fromarray(image).save(root / "images" / f"{index:04d}.png")
        Image.fromarray(mask.astype(np.uint8)).save(root / "masks" / f"{index:04d}.png")
    (root / "classes.txt").write_text("\n".join(CLASSES) + "\n", encoding="utf-8")
    return root
