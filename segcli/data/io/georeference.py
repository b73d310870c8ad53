"""Where an image lies on the map, from its own tags or the files beside it."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segcli.data.io.text import read_text
from segcli.errors import UserError

# Pixel scale, tie points, transformation and rational polynomial coefficients each place a TIFF.
PLACING_TAGS = (33550, 33922, 34264, 50844)
# Named outright, since other drivers follow the addresses in a file.
_DRIVERS = ["GTiff", "PNG", "JPEG", "JP2OpenJPEG", "BMP", "GIF", "WEBP", "PNM"]


@dataclass(frozen=True)
class Georeference:
    to_map: np.ndarray
    """3×3, from a column and a row to the map. A pixel's corners have whole numbers."""
    crs: str | None = None
    """The coordinate system: a code such as EPSG:32633 or ESRI:54009, or else WKT."""
    centre: tuple[float, float] = (0, 0)
    """The image's middle, as a column and a row."""

    @property
    def epsg(self) -> int | None:
        return int(self.crs[5:]) if self.crs and self.crs.startswith("EPSG:") else None


def world_file(image: str) -> str | None:
    path = Path(image)
    if not path.suffix:
        return None
    suffixes = (path.suffix[:2] + path.suffix[-1:] + "w", path.suffix + "w", ".wld")
    candidates = (path.with_suffix(case(suffix)) for suffix in suffixes for case in (str.lower, str.upper))
    return next((str(candidate) for candidate in candidates if candidate.is_file()), None)


def _read_world_file(path: str) -> np.ndarray:
    try:
        rows = np.array(read_text(path).replace(",", ".").split(), float).reshape(3, 2).T
    except ValueError:
        raise UserError(f"{path}: not a world file of six numbers. Mend it or export it again.") from None
    # It names the first pixel's centre.
    return np.vstack([rows, [0, 0, 1]]) @ [[1, 0, -0.5], [0, 1, -0.5], [0, 0, 1]]


def _may_be_placed(image: str) -> bool:
    import tifffile

    if image.lower().endswith((".tif", ".tiff")):
        with suppress(tifffile.TiffFileError), tifffile.TiffFile(image) as tiff:
            if any(code in tiff.pages.first.tags for code in (*PLACING_TAGS, 34735)):
                return True
    return image.lower().endswith(".jp2") or Path(f"{image}.aux.xml").is_file()


def georeference(image: str) -> Georeference | None:
    world = world_file(image)
    if not _may_be_placed(image):
        return Georeference(_read_world_file(world)) if world else None
    import rasterio

    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with (
            rasterio.Env(GDAL_GEOREF_SOURCES="PAM,INTERNAL"),
            rasterio.io.DatasetReader(Path(image).absolute(), driver=_DRIVERS) as file,
        ):
            to_map, crs = np.reshape(file.transform, (3, 3)), file.crs
            if file.transform.is_identity and world:
                to_map = _read_world_file(world)
            elif file.transform.is_identity and (file.gcps[0] or file.rpcs):
                to_map, crs = _fitted(file.gcps[0], image), file.gcps[1]
            elif file.transform.is_identity:
                return None
            return Georeference(to_map, crs.to_string() if crs else None, (file.width // 2, file.height // 2))
    except (rasterio.errors.RasterioError, rasterio.errors.CRSError) as error:
        raise UserError(f"{image}: its geo-reference cannot be read ({error}). Export it again.") from None


def _fitted(points: list[Any], image: str) -> np.ndarray:
    """The transform that puts every control point within a pixel of its place."""
    pixels = np.array([(point.col, point.row, 1) for point in points]).reshape(-1, 3)
    places = np.array([(point.x, point.y) for point in points]).reshape(-1, 2)
    rows, _, rank, _ = np.linalg.lstsq(pixels, places, rcond=None)
    if rank < 3 or np.abs(pixels @ rows - places).max() > np.hypot(*rows[:2].T).min():
        raise UserError(
            f"{image} is placed by control points or a camera model that no even grid fits. "
            "Warp it onto the map first, for example with gdalwarp."
        )
    return np.vstack([rows.T, [0, 0, 1]])
