"""Carries an image's place on the map over to its mask."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from segcli.errors import UserError

# Pixel scale, tie points, transformation and rational polynomial coefficients each place an image.
PLACING_TAGS = (33550, 33922, 34264, 50844)
# The key directory, and its numeric and text parameters, name the coordinate system.
COORDINATE_SYSTEM_TAGS = (34735, 34736, 34737)

Tag = tuple[int, int, int, Any, bool]


def read_georeference(path: Path, upright: bool) -> list[Tag]:
    """The file's GeoTIFF tags, or none if it is not a placed TIFF. `upright` is `data.exif`."""
    try:
        tiff = tifffile.TiffFile(path)
    except tifffile.TiffFileError:
        return []
    with tiff:
        tags = tiff.pages.first.tags
        if not any(code in tags for code in PLACING_TAGS):
            return []
        if upright and tags.valueof("Orientation", 1) != 1:
            raise UserError(
                f"{path} is stored turned, so its geo-reference would not fit its upright mask. "
                "Save it without the Orientation tag."
            )
        found = [tags[code] for code in PLACING_TAGS + COORDINATE_SYSTEM_TAGS if code in tags]
        return [(tag.code, tag.dtype, tag.count, _value(tag), True) for tag in found]


def write_geotiff(path: Path, mask: NDArray[Any], colors: Sequence[Sequence[int]], tags: list[Tag]) -> None:
    colormap = np.zeros((3, np.iinfo(mask.dtype).max + 1), dtype=np.uint16)
    colormap[:, : len(colors)] = np.array(colors).T * 257
    tifffile.imwrite(
        path,
        mask,
        photometric="palette",
        colormap=colormap,
        compression="zlib",
        metadata=None,
        extratags=tags,
    )


def _value(tag: tifffile.TiffTag) -> Any:
    # Keys point into the text by offset, so it is copied as bytes; numbers are decoded, for byte order.
    return tag.astuple()[3] if tag.dtype == tifffile.DATATYPE.ASCII else tag.value
