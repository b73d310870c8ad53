"""Images and masks as pictures for people."""

from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from segcli.data import IGNORE, DataSpec, background_of


def _array(values: Any) -> np.ndarray:
    return values.detach().cpu().numpy() if hasattr(values, "detach") else np.asarray(values)


def to_display(image: Any, spec: DataSpec) -> Image.Image:
    """A C×H×W image as 8-bit RGB. Other depths are stretched by the set's statistics."""
    bands = [0, 1, 2] if spec.channels >= 3 else [0, 0, 0]
    pixels = _array(image)[bands].transpose(1, 2, 0)
    if pixels.dtype != np.uint8:
        if not spec.eight_bit:
            mean, std = (np.array(values, np.float32)[bands] for values in (spec.mean, spec.std))
            pixels = (pixels - mean) / std * 48 + 112
        pixels = pixels.clip(0, 255).astype(np.uint8)
    return Image.fromarray(np.ascontiguousarray(pixels))


def overlay(
    image: Any, mask: Any, spec: DataSpec, opacity: float = 0.5, outline: int = 0, numbers: Any = None
) -> Image.Image:
    """The image tinted with its classes' colours. Ignored pixels keep their own.

    Outlines are so many pixels wide. They lie around objects and not on them, so that tiny ones stay visible.
    With the objects' `numbers`, those of one class that touch get a line between them too.
    """
    shown, classes = to_display(image, spec), _array(mask).astype(np.int32)
    weight = (classes >= 0) * np.uint8(round(opacity * 255))
    if outline:
        from scipy.ndimage import maximum_filter

        objects = np.where(classes == background_of(spec), IGNORE, classes)
        nearest = maximum_filter(objects, 2 * outline + 1)
        # Between two objects there is no room for a line, so the edge of one becomes opaque.
        weight[(nearest != objects) & (classes >= 0)] = 255
        if numbers is not None:
            weight[(maximum_filter(numbers, 2 * outline + 1) != numbers) & (numbers > 0)] = 255
        classes = np.where((objects == IGNORE) & (weight == 255), nearest, classes)
    tint = Image.fromarray(np.array(spec.colors, np.uint8)[classes.clip(0)])
    return Image.composite(tint, shown, Image.fromarray(weight))


def write_number(picture: Image.Image, number: int, x: float, y: float, size: int) -> None:
    """Centred there, or as near as fits. Digits are stamped, since drawing 100,000 texts takes minutes."""
    digits, advance = str(number), round(size * 0.6)
    left = int(min(max(x - advance * len(digits) / 2, 0), picture.width - advance * len(digits)))
    top = int(min(max(y - size / 2, 0), picture.height - size))
    for color, rim in ("black", 1), ("white", 0):
        for place, digit in enumerate(digits):
            picture.paste(color, (left + place * advance - 1, top - 1), _stamp(digit, size, rim))


@cache
def _stamp(digit: str, size: int, rim: int) -> Image.Image:
    stamp = Image.new("L", (size + 2, size + 2))
    font = ImageFont.load_default(size)
    ImageDraw.Draw(stamp).text((1, 1 + size // 2), digit, 255, font, anchor="lm", stroke_width=rim)
    return stamp
