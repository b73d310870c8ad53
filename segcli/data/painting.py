"""Rasterises the shapes of annotation files."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from segcli.data.masks import UNCOVERED, RawMask
from segcli.errors import UserError

Size = tuple[int, int]
BOXES_REMARK = "Objects that have only a bounding box are filled as rectangles"
_COMPRESSED_RUNS = re.compile(r"(?:[P-o]{0,6}+[0-O])*+")


@dataclass
class Patch:
    """The pixels that one object covers, within its bounding box."""

    name: str
    covered: np.ndarray
    top: int = 0
    left: int = 0


def paint(patches: Sequence[Patch], size: Size, remarks: Sequence[str] = ()) -> RawMask:
    """Large objects go first, so that a small one inside a large one survives. Ties keep their order."""
    codes = {UNCOVERED: 0}
    canvas = np.zeros(size, np.int32)
    for patch in sorted(patches, key=lambda patch: -np.count_nonzero(patch.covered)):
        code = codes.setdefault(patch.name, len(codes))
        covered = patch.covered[max(-patch.top, 0) :, max(-patch.left, 0) :]
        window = canvas[max(patch.top, 0) :, max(patch.left, 0) :][: covered.shape[0], : covered.shape[1]]
        window[covered[: window.shape[0], : window.shape[1]]] = code
    return RawMask(canvas, names=list(codes), remarks=list(dict.fromkeys(remarks)))


@contextmanager
def malformed(where: str) -> Iterator[None]:
    """Reports what a wrongly built annotation raises as a fault in the user's file."""
    try:
        yield
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{where}: {error} is missing. Mend the file or export it again.") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UserError(f"{where}: malformed ({error}). Mend the file or export it again.") from None


def check_stated_size(where: str, height: Any, width: Any, size: Size) -> None:
    stated = (round(float(height or 0)), round(float(width or 0)))
    if all(stated) and stated != size:
        cure = "Export images and labels at the same size."
        if stated == size[::-1]:
            cure = "If it was labelled without its EXIF rotation, set data.exif=false."
        raise UserError(
            f"{where}: drawn on a {stated[1]}×{stated[0]} image, but the image is {size[1]}×{size[0]}. {cure}"
        )


def points_of(coordinates: Any, size: Size) -> np.ndarray:
    """N×2 x and y. The bound matters because rasterising takes memory in step with the outline."""
    points = np.asarray(coordinates, np.float64).reshape(-1, 2)
    if not (np.abs(points) <= 10 * max(size) + 1000).all():
        raise ValueError("a point is not a number, or lies far outside the image")
    return points


def box_corners(left: float, top: float, right: float, bottom: float) -> list[float]:
    return [left, top, right, top, right, bottom, left, bottom]


def bounds(points: np.ndarray, size: Size, margin: float = 1) -> tuple[int, int, int, int]:
    """Top, left, height and width of the part of the image around the points."""
    left, top = np.floor(points.min(0) - margin).clip(0, size[::-1]).astype(int).tolist()
    right, bottom = np.ceil(points.max(0) + margin + 1).clip(0, size[::-1]).astype(int).tolist()
    return top, left, max(bottom - top, 1), max(right - left, 1)


def _decode(encoded: dict[str, Any]) -> np.ndarray:
    from pycocotools import mask as coco_mask

    warnings.filterwarnings("ignore", category=DeprecationWarning, module="pycocotools")
    covered = coco_mask.decode(encoded)
    if covered.max() > 1 or np.count_nonzero(covered) != coco_mask.area(encoded):
        raise ValueError("the run lengths do not add up to the image's size")
    return covered.view(bool)


def polygons(name: str, outlines: Sequence[Any], size: Size) -> Patch:
    """The union of polygons, filled as COCO does: by pixel centres."""
    from pycocotools import mask as coco_mask

    parts = [points for outline in outlines if len(points := points_of(outline, size)) >= 3]
    if not parts:
        return Patch(name, np.zeros((0, 0), bool))
    top, left, height, width = bounds(np.concatenate(parts), size)
    shifted = [(points - (left, top)).ravel().tolist() for points in parts]
    return Patch(name, _decode(coco_mask.merge(coco_mask.frPyObjects(shifted, height, width))), top, left)


def from_runs(lengths: Any, area: int) -> np.ndarray:
    """Alternating runs of uncovered and covered pixels, as a flat array."""
    counts = np.asarray(lengths, np.int64)
    if counts.ndim != 1 or ((counts < 0) | (counts > area)).any() or counts.sum() > area:
        raise ValueError("the run lengths do not add up to the image's size")
    flat = np.repeat(np.arange(len(counts)) % 2 == 1, counts)
    return np.pad(flat, (0, area - len(flat)))


def run_lengths(name: str, counts: Any, size: Size) -> Patch:
    """COCO's run-length encoding, as a list or compressed."""
    if not isinstance(counts, str):
        covered = from_runs(counts, size[0] * size[1]).reshape(size[::-1]).T
    elif _COMPRESSED_RUNS.fullmatch(counts):
        covered = _decode({"size": list(size), "counts": counts.encode()})
    else:
        raise ValueError("the compressed run lengths are damaged")
    rows, columns = np.flatnonzero(covered.any(1)), np.flatnonzero(covered.any(0))
    if not len(rows):
        return Patch(name, np.zeros((0, 0), bool))
    cropped = covered[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return Patch(name, cropped.copy(), int(rows[0]), int(columns[0]))
