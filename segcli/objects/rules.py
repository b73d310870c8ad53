"""What counts as one object, and the unit that it is measured in."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segcli.data import METRES, NUMBER, PIXELS, PixelSize, known_unit, parse_pixel_size, pixel_size_of
from segcli.errors import UserError
from segcli.objects.runs import connected_parts


@dataclass(frozen=True)
class Finder:
    """The rules for one image."""

    pixel: PixelSize
    fewest_pixels: float = 0
    split_touching: bool = False
    drop_specks: bool = False
    """Whether objects go that are far smaller than is typical of their class."""

    def parts(self, covered: np.ndarray) -> np.ndarray:
        """H×W: a number for each part of any size, from 1 without gaps, and 0 elsewhere."""
        numbers, _ = connected_parts(covered)
        if self.split_touching:
            from segcli.objects.splitting import split_touching

            split_touching(numbers, self.pixel)
        return numbers


def pixels_of(numbers: np.ndarray) -> np.ndarray:
    """The pixels of objects 1, 2 and so on."""
    return np.bincount(numbers[numbers > 0])[1:]


@dataclass(frozen=True)
class ObjectRules:
    pixel_size: PixelSize | None = None
    """None takes each file's own."""
    min_area: float = 0
    min_area_unit: str | None = None
    """None is the unit of each image."""
    split_touching: bool = False

    @property
    def change_the_mask(self) -> bool:
        return bool(self.min_area or self.split_touching)

    @classmethod
    def parse(
        cls, pixel_size: str | None, min_area: str | float | None, split_touching: bool
    ) -> "ObjectRules":
        area = re.fullmatch(rf"({NUMBER}) *(?:([^\d\s.,²^]+)(?:\^?2|²)?)?", str(min_area or 0).strip())
        if area is None:
            raise UserError(f"--min-area is '{min_area}'. Give an area such as 20, 20px or 5um2.")
        unit = known_unit(area[2], f"--min-area {min_area}") if area[2] else None
        size = None if pixel_size is None else parse_pixel_size(str(pixel_size))
        return cls(size, float(area[1]), unit, split_touching)

    def finder(self, image: Path | None, measuring: bool = True) -> Finder:
        """Unless it is `measuring`, the file's calibration is read only if the rules need it."""
        needed = measuring or self.split_touching or (self.min_area and self.min_area_unit != PIXELS)
        pixel = self.pixel_size or (pixel_size_of(image) if image and needed else PixelSize())
        unit, pixel_area = self.min_area_unit or pixel.unit, pixel.area
        if unit == PIXELS:
            pixel_area = 1
        elif unit != pixel.unit:
            if pixel.unit not in METRES:
                raise UserError(
                    f"--min-area is in {unit}, but {image or 'the image'} is measured in {pixel}. "
                    "Give --pixel-size, or --min-area in px."
                )
            pixel_area *= (METRES[pixel.unit] / METRES[unit]) ** 2
        # Rounded, so that an object of exactly that area is kept.
        return Finder(pixel, round(self.min_area / pixel_area, 6), self.split_touching)
