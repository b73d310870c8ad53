"""TIFF results, which carry the image's place on the map and its calibration."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from segcli.data import NODATA_TAG, PIXELS, SOFTWARE, PixelSize, georeference, seals
from segcli.data.io.georeference import PLACING_TAGS
from segcli.errors import UserError

TRANSFORMATION_TAG = 34264
# The key directory, and its numeric and text parameters, name the coordinate system.
COORDINATE_SYSTEM_TAGS = (34735, 34736, 34737)

Tag = tuple[int, int, int, Any, bool]


def read_georeference(path: Path, turned: bool) -> list[Tag]:
    """The file's GeoTIFF tags, or those that say what its world file says, or none."""
    found = []
    with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as tiff:
        tags = tiff.pages.first.tags
        if any(code in tags for code in PLACING_TAGS):
            own = [tags[code] for code in PLACING_TAGS + COORDINATE_SYSTEM_TAGS if code in tags]
            found = [(tag.code, int(tag.dtype), tag.count, _value(tag), True) for tag in own]
    if not found and (place := georeference(str(path))):
        matrix = np.eye(4)
        matrix[:2, [0, 1, 3]] = place.to_map[:2]
        found = [(TRANSFORMATION_TAG, tifffile.DATATYPE.DOUBLE, 16, matrix.ravel().tolist(), True)]
        if place.epsg:  # from a file beside the image
            import pyproj

            kind, key = (2, 2048) if pyproj.CRS(place.epsg).is_geographic else (1, 3072)
            keys = (1, 1, 0, 2, 1024, 0, 1, kind, key, 0, 1, place.epsg)
            found.append((COORDINATE_SYSTEM_TAGS[0], tifffile.DATATYPE.SHORT, len(keys), keys, True))
    if found and turned:
        raise turned_error(path)
    return found


def turned_error(path: Path) -> UserError:
    return UserError(
        f"{path} is stored turned, so its geo-reference would not fit its upright mask. "
        "Save it without the Orientation tag."
    )


def write_geotiff(
    path: Path,
    mask: NDArray[Any],
    colors: Sequence[Sequence[int]],
    tags: list[Tag],
    no_data: int | None,
    seal: str,
) -> None:
    colormap = np.zeros((3, np.iinfo(mask.dtype).max + 1), dtype=np.uint16)
    colormap[:, : len(colors)] = np.array(colors).T * 257
    if no_data is not None:
        tags = [*tags, (NODATA_TAG, tifffile.DATATYPE.ASCII, 0, str(no_data), True)]
    tifffile.imwrite(
        path,
        mask,
        photometric="palette",
        colormap=colormap,
        compression="zlib",
        metadata=None,
        software=SOFTWARE,
        description=seal,
        extratags=tags,
    )


def write_numbers(
    path: Path, numbers: NDArray[Any], mask: NDArray[Any], pixel: PixelSize, tags: list[Tag]
) -> None:
    """Object numbers, calibrated as ImageJ does it. tifffile's own ImageJ mode takes no 32-bit integers."""
    count, unit = int(numbers.max()), "pixel" if pixel.unit == PIXELS else pixel.unit
    tifffile.imwrite(
        path,
        numbers.astype(np.uint16 if count < 2**16 else np.uint32),
        compression="zlib",
        compressionargs={"level": 1},
        metadata=None,
        software=SOFTWARE,
        description=f"ImageJ=1.11a\nunit={unit}\nmin=0\nmax={max(count, 1)}\n{_naming(mask)}\n",
        resolution=(1 / pixel.width, 1 / pixel.height),
        resolutionunit="NONE",
        extratags=tags,
    )


def numbers_belong_to(path: Path, mask: NDArray[Any]) -> bool:
    with suppress(tifffile.TiffFileError), tifffile.TiffFile(path) as tiff:
        return _naming(mask) in tiff.pages.first.description
    return False


def _naming(mask: NDArray[Any]) -> str:
    return f"mask={seals.pixels_digest(mask)}"


def _value(tag: tifffile.TiffTag) -> Any:
    # Keys point into the text by offset, so it is copied as bytes; numbers are decoded, for byte order.
    return tag.astuple()[3] if tag.dtype == tifffile.DATATYPE.ASCII else tag.value
