"""Images and masks as pictures for people."""

from typing import Any

import numpy as np
from PIL import Image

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
