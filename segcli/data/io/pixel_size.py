"""The size of a pixel in the world, as the user gives it or as the file states it."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segcli.data.io.georeference import Georeference, georeference
from segcli.errors import UserError

PIXELS = "px"
METRES = {
    **{"angstrom": 1e-10, "nm": 1e-9, "um": 1e-6, "mm": 1e-3, "cm": 1e-2, "m": 1.0, "km": 1e3},
    **{"in": 0.0254, "ft": 0.3048},
}
_SPELLINGS = {
    **dict.fromkeys(("μm", "micron", "microns", "micrometer", "micrometre"), "um"),
    **{"å": "angstrom", "meter": "m", "metre": "m", "inch": "in", "foot": "ft"},
    **{"pixel": PIXELS, "pixels": PIXELS},
}
NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
# By the value of a TIFF's ResolutionUnit.
_MICROMETRES = {2: 25_400.0, 3: 10_000.0, 4: 1_000.0, 5: 1.0}
# Cameras and editors write these for printing, whatever the picture shows.
_PRINT_DPI = (72, 96, 100, 120, 144, 150, 180, 200, 220, 240, 300, 350, 400, 600)
_MAX_DISTORTION = 0.004
"""Grids such as UTM are true to within this, and keep the pixel size that they state."""


@dataclass(frozen=True)
class PixelSize:
    width: float = 1.0
    height: float = 1.0
    unit: str = PIXELS
    source: str = "no calibration"

    @property
    def area(self) -> float:
        return self.width * self.height

    def __str__(self) -> str:
        sides = "×".join(dict.fromkeys(f"{side:.4g}" for side in (self.width, self.height)))
        size = "pixels" if self.unit == PIXELS else f"{sides} {self.unit} a pixel"
        return f"{size} ({self.source})"


def known_unit(text: str, context: str, cure: str = "") -> str:
    unit = _SPELLINGS.get(text.strip().casefold(), text.strip().casefold())
    if unit != PIXELS and unit not in METRES:
        raise UserError(
            f"{context} has the unit '{text}'. The known units are {', '.join(METRES)} and px.{cure}"
        )
    return unit


def parse_pixel_size(text: str) -> PixelSize:
    """`0.5um`, or `0.5x0.7um` for a pixel's width and height."""
    match = re.fullmatch(rf"({NUMBER})(?: *[x×] *({NUMBER}))? *([^\d\s.,]+)", text.strip())
    width, height = (float(match[1]), float(match[2] or match[1])) if match else (0, 0)
    if not match or not 0 < width * height < math.inf:
        raise UserError(f"--pixel-size is '{text}'. Give a length above 0 with its unit, such as 0.5um.")
    unit = known_unit(match[3], f"--pixel-size {text}")
    if unit == PIXELS and (width, height) != (1, 1):
        raise UserError(
            f"--pixel-size is '{text}'. Give 1px to measure in pixels, or a length such as 0.5um."
        )
    return PixelSize(width, height, unit, "--pixel-size")


def pixel_size_of(path: Path) -> PixelSize:
    place = georeference(str(path))
    return stated_in_tiff(path) if place is None else _on_the_ground(place, path)


def stated_in_tiff(path: Path) -> PixelSize:
    import tifffile

    try:
        with tifffile.TiffFile(path) as tiff:
            size = _from_ome(tiff.ome_metadata, path) if tiff.is_ome else None
            return size or _from_resolution(tiff.pages.first, tiff.imagej_metadata or {}, path)
    except tifffile.TiffFileError:
        return PixelSize()


def _in_units(width: float, height: float, units: list[str], path: Path, source: str) -> PixelSize:
    """Each side has its own unit. ImageJ writes µ as an escape."""
    texts = (re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), unit) for unit in units)
    across, down = (known_unit(text, f"The calibration of {path}", " Give --pixel-size.") for text in texts)
    if PIXELS in (across, down):
        return PixelSize()
    return PixelSize(width, height * (METRES[down] / METRES[across]), across, source)


def _from_ome(description: Any, path: Path) -> PixelSize | None:
    from xml.etree import ElementTree

    try:
        stated = next(ElementTree.fromstring(description).iterfind(".//{*}Pixels[@PhysicalSizeX]"), None)
        if stated is None:
            return None
        width, height = (float(stated.get(f"PhysicalSize{axis}", "nan")) for axis in "XY")
    except (ElementTree.ParseError, ValueError):
        width = height = math.nan
    if not 0 < width * height < math.inf:
        raise UserError(f"The OME calibration of {path} is damaged. Give --pixel-size.")
    assert stated is not None
    units = [stated.get(f"PhysicalSize{axis}Unit", "um") for axis in "XY"]
    return _in_units(width, height, units, path, "OME metadata")


def _from_resolution(page: Any, imagej: dict[str, Any], path: Path) -> PixelSize:
    """A TIFF states pixels per unit. ImageJ names that unit in its own description."""
    fractions = [page.tags.valueof(name, (0, 0)) for name in ("XResolution", "YResolution")]
    if np.shape(fractions) != (2, 2) or not np.all(fractions):
        return PixelSize()
    width, height = (units / pixels for pixels, units in fractions)
    if "unit" in imagej:
        units = [str(imagej["unit"]), str(imagej.get("yunit", imagej["unit"]))]
        return _in_units(width, height, units, path, "ImageJ metadata")
    micrometres = _MICROMETRES.get(page.tags.valueof("ResolutionUnit", 2))
    if micrometres is None or width == 1:
        return PixelSize()
    width, height = width * micrometres, height * micrometres
    if (dpi := round(_MICROMETRES[2] / width)) in _PRINT_DPI:
        return PixelSize(
            source=f"{dpi} dpi is a size for printing; for a scan, give --pixel-size {width:.4g}um"
        )
    return PixelSize(width, height, "um", "TIFF resolution")


def _on_the_ground(place: Georeference, path: Path) -> PixelSize:
    """Projections stretch the ground, so the middle pixel is measured on the globe."""
    import pyproj

    stated = np.hypot(*place.to_map[:2, :2])
    if place.crs is None:
        return PixelSize(stated[0].item(), stated[1].item(), "map units", "no coordinate system")
    system = pyproj.CRS(place.crs)
    name = system.name if "[" in place.crs else place.crs
    sides = stated * system.axis_info[0].unit_conversion_factor
    if (globe := system.geodetic_crs) is not None and (geod := system.get_geod()) is not None:
        x, y = place.centre
        corners = place.to_map[:2] @ [[x, x + 1, x], [y, y, y + 1], [1, 1, 1]]
        angles = pyproj.Transformer.from_crs(system, globe, always_xy=True).transform(*corners)
        east, north = np.degrees(np.array(angles) * globe.axis_info[0].unit_conversion_factor)
        bearings, _, lengths = geod.inv(east[[0, 0]], north[[0, 0]], east[1:], north[1:])
        # Where the projection shears the pixel, its sides are shortened to keep its area.
        lengths *= abs(np.sin(np.radians(bearings[0] - bearings[1]))) ** 0.5
        if not (lengths > 0).all():
            raise UserError(f"{path} lies outside its system, {name}. Correct that, or give --pixel-size.")
        if not np.allclose(lengths, sides, rtol=_MAX_DISTORTION, atol=0):
            sides, name = lengths, f"{name}, on the ground"
    return PixelSize(sides[0].item(), sides[1].item(), "m", name)
