"""Images and masks as pictures for people."""

import colorsys
from typing import Any

import numpy as np
from PIL import Image

from segcli.data.background import background_of
from segcli.data.spec import IGNORE, Color, DataSpec

_FIRST_COLORS: tuple[Color, ...] = (
    (40, 44, 52),
    (240, 90, 70),
    (50, 150, 240),
    (250, 200, 50),
    (60, 190, 120),
    (170, 100, 230),
    (70, 215, 220),
    (245, 130, 190),
    (160, 110, 60),
    (180, 220, 80),
    (30, 50, 170),
    (150, 20, 40),
    (235, 235, 225),
    (15, 105, 60),
    (225, 20, 200),
    (255, 140, 0),
    (95, 30, 120),
    (175, 190, 255),
    (120, 130, 135),
    (255, 205, 170),
    (110, 115, 10),
)


def default_color(index: int) -> Color:
    """Dark for class 0, which is usually the background, and well apart for the others."""
    if index < len(_FIRST_COLORS):
        return _FIRST_COLORS[index]
    shade = colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.9 - index % 2 * 0.4, 1 - index % 3 * 0.22)
    red, green, blue = (round(part * 255) for part in shade)
    return red, green, blue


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


def overlay(image: Any, mask: Any, spec: DataSpec, opacity: float = 0.5, outline: int = 0) -> Image.Image:
    """The image tinted with its classes' colours. Ignored pixels keep their own.

    Outlines are so many pixels wide. They lie around objects and not on them, so that tiny ones stay visible.
    """
    shown, classes = to_display(image, spec), _array(mask).astype(np.int32)
    weight = (classes >= 0) * np.uint8(round(opacity * 255))
    if outline:
        from scipy.ndimage import maximum_filter

        objects = np.where(classes == background_of(spec), IGNORE, classes)
        nearest = maximum_filter(objects, 2 * outline + 1)
        # Between two objects there is no room for a line, so the edge of one becomes opaque.
        weight[(nearest != objects) & (classes >= 0)] = 255
        classes = np.where((objects == IGNORE) & (weight == 255), nearest, classes)
    tint = Image.fromarray(np.array(spec.colors, np.uint8)[classes.clip(0)])
    return Image.composite(tint, shown, Image.fromarray(weight))
