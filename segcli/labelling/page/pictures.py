"""Draws the part of an image that is in view, so that the cost follows the screen and not the image."""

import io
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from PIL import Image
from pydantic import Field

from segcli.data import Picture, bands_of, default_color, valid_pixels
from segcli.labelling.page.edits import resized

Side = Annotated[int, Field(ge=1, le=8192)]
OPACITY = 64  # of 255
PERCENTILES = (0.1, 99.9)  # black and white, in an image that is not 8-bit


class Display(NamedTuple):
    bands: tuple[int, int, int] = (0, 1, 2)
    black: float = 0.0
    white: float = 1.0


class View(NamedTuple):
    box: tuple[int, int, int, int]  # left, top, right and bottom, in the image
    size: tuple[Side, Side]  # height and width, on the screen

    @property
    def region(self) -> tuple[slice, slice]:
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    def of(self, values: np.ndarray, image_size: tuple[int, ...]) -> np.ndarray:
        """The part in view of a map of the whole image, at any resolution."""
        return resized(values, self.size, np.divide(self.box, image_size[::-1] * 2).tolist())


@dataclass(frozen=True)
class Photo:
    pixels: np.ndarray  # H×W×C, as stored
    levels: np.ndarray  # 2×C: each band's black and white

    @classmethod
    def of(cls, picture: Picture) -> "Photo":
        pixels = bands_of(picture)
        if pixels.dtype == np.uint8:
            return cls(pixels, np.array([[0], [255]]).repeat(pixels.shape[2], 1))
        step, valid = 1 + max(pixels.shape) // 500, valid_pixels(picture)
        sample = pixels[::step, ::step] if valid is None else pixels[::step, ::step][valid[::step, ::step]]
        sample = np.nan_to_num(sample.reshape(-1, pixels.shape[2]), posinf=0, neginf=0)
        return cls(
            pixels, np.percentile(sample if len(sample) else np.zeros(pixels.shape[1:]), PERCENTILES, 0)
        )

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def fitted(self, max_pixels: int) -> View:
        """All of the image, shrunk if it has more pixels."""
        height, width = self.size
        scale = min(1, (max_pixels / (height * width)) ** 0.5)
        return View((0, 0, width, height), (max(1, round(height * scale)), max(1, round(width * scale))))

    def draw(self, view: View, display: Display) -> np.ndarray:
        """8-bit RGB. An image that lacks one of the bands shows its first."""
        bands, drawn = [band if band < self.pixels.shape[2] else 0 for band in display.bands], {}
        for band in set(bands):
            values = self.pixels[*view.region, band]
            picture = Image.fromarray(values if values.dtype == np.uint8 else values.astype(np.float32))
            shrunk = np.asarray(picture.resize(view.size[::-1], Image.Resampling.BILINEAR, reducing_gap=2))
            black, white = self.levels[:, band].tolist()
            fraction = (shrunk - np.float32(black)) / (white - black or 1)
            level = (fraction - display.black) * (255 / max(display.white - display.black, 1e-3))
            drawn[band] = np.nan_to_num(level).clip(0, 255).round().astype(np.uint8)
        return np.dstack([drawn[band] for band in bands])


def encoded(pixels: np.ndarray) -> bytes:
    """BMP takes no time to write, and the browser is on this machine."""
    Image.fromarray(pixels).save(content := io.BytesIO(), "bmp")
    return content.getvalue()


def overlay(classes: np.ndarray, objects: np.ndarray, view: View, size: tuple[int, ...], halo: bool) -> bytes:
    """A PNG of tinted regions with solid edges. A halo, white within black, shows on any background."""
    classes, objects = view.of(classes, size), view.of(objects, size)
    edge = _beside_another(classes) | _beside_another(objects)
    count = int(classes.max())
    white, black = 2 * count + 1, 2 * count + 2
    indices = np.where(edge & (classes > 0), classes + count, classes)
    if halo:
        rim = edge & (classes == 0)
        indices[_beside_another(rim) & (classes == 0)] = black
        indices[rim | (_beside_another(objects) & (objects > 0))] = white
    colors = [default_color(index) for index in range(count)]
    palette = [(0, 0, 0, 0), *((*color, alpha) for alpha in (OPACITY, 255) for color in colors)]
    picture = Image.fromarray(indices)
    picture.putpalette(np.array([*palette, (255, 255, 255, 255), (0, 0, 0, 200)], np.uint8).tobytes(), "RGBA")
    picture.save(content := io.BytesIO(), "png", compress_level=1)
    return content.getvalue()


def _beside_another(values: np.ndarray) -> np.ndarray:
    around = np.pad(values, 1, "edge")
    above, below, left, right = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    return (above != values) | (below != values) | (left != values) | (right != values)
