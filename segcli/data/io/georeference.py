"""Where an image lies on the map, from its GeoTIFF tags or its world file."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segcli.data.io.text import read_text
from segcli.errors import UserError

_USER_DEFINED = 32767


@dataclass(frozen=True)
class Georeference:
    to_map: np.ndarray
    """3×3, from a column and a row to the map. A pixel's corners have whole numbers."""
    epsg: int | None = None


def world_file(image: str) -> str | None:
    path = Path(image)
    if not path.suffix:
        return None
    suffixes = (path.suffix[:2] + path.suffix[-1:] + "w", path.suffix + "w", ".wld")
    candidates = (path.with_suffix(case(suffix)) for suffix in suffixes for case in (str.lower, str.upper))
    return next((str(candidate) for candidate in candidates if candidate.is_file()), None)


def _read_world_file(path: str) -> np.ndarray:
    try:
        return np.array(read_text(path).replace(",", ".").split(), float).reshape(3, 2).T
    except ValueError:
        raise UserError(f"{path}: not a world file of six numbers. Mend it or export it again.") from None


def georeference(image: str) -> Georeference | None:
    import tifffile

    tags = {}
    if image.lower().endswith((".tif", ".tiff")):
        with suppress(tifffile.TiffFileError), tifffile.TiffFile(image) as tiff:
            # The tags that place an image also come without the keys that name its system.
            tags = {
                tag.name.removesuffix("Tag"): tag.value
                for tag in tiff.pages.first.tags
                if tag.name[:5] == "Model"
            }
            tags |= tiff.geotiff_metadata or {}
    code = int(tags.get("ProjectedCSTypeGeoKey") or tags.get("GeographicTypeGeoKey") or 0)
    names_centres = tags.get("GTRasterTypeGeoKey") == 2
    if "ModelTransformation" in tags:
        rows = np.reshape(tags["ModelTransformation"], (4, 4))[:2, [0, 1, 3]]
    elif "ModelPixelScale" in tags and "ModelTiepoint" in tags:
        column, row, _, x, y = np.ravel(tags["ModelTiepoint"])[:5]
        across, down = tags["ModelPixelScale"][:2]
        rows = np.array([[across, 0, x - column * across], [0, -down, y + row * down]])
    elif world := world_file(image):
        rows, names_centres = _read_world_file(world), True
    else:
        return None
    to_map = np.vstack([rows, [0, 0, 1]])
    if names_centres:
        to_map[:, 2] = to_map @ [-0.5, -0.5, 1]
    return Georeference(to_map, code if 0 < code < _USER_DEFINED else None)
