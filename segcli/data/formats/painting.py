"""Rasterises the shapes of annotation files."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from segcli.data.classes.masks import UNCOVERED, RawMask
from segcli.data.classes.tables import is_background
from segcli.data.io.decoding import Decoding
from segcli.data.io.seals import Seal
from segcli.data.limits import MAX_OUTLINE
from segcli.errors import UserError

Size = tuple[int, int]
BOXES_REMARK = "Objects that have only a bounding box are filled as rectangles"
_THIN_REMARK = "Outlines too thin to enclose a pixel's centre are drawn as lines, one pixel wide"
_OUTSIDE_REMARK = "Outlines reach far outside their image (if it was resized since, use the original)"
_LINE_WIDTH = 3
_COMPRESSED_RUNS = re.compile(r"(?:[P-o]{0,6}+[0-O])*+")


@dataclass
class Patch:
    """The pixels that one object covers, within its bounding box."""

    name: str
    covered: np.ndarray
    top: int = 0
    left: int = 0
    layer: float = 0
    """Higher layers lie on top, where the file states an order."""
    remark: str = ""
    group: object = None
    """The same for patches that are parts of one object."""
    one_object: bool = True
    """False where it may hold many, as a brush's layer does."""
    stroke_of: str = ""
    """For a line or a point, its class, also where it is left out."""


@dataclass(frozen=True)
class Shapes:
    """One image's part of an annotation file, and the format's function that turns it into patches."""

    files: tuple[str, ...]
    draw: Callable[[Any, Size, Decoding], Iterable[Patch | Seal]]
    """It also gives the seal, if the labels began as a prediction."""
    record: Any
    image: str = ""
    """What the file calls the image, if it labels several."""
    settings: str = ""
    """Whatever else `record` depends on."""

    @property
    def signature(self) -> str:
        return f"{self.draw.__module__}:{self.image}:{self.settings}"

    def read(self, size: Size, how: Decoding) -> RawMask:
        with malformed(self.files[0] + f", image {self.image}" * bool(self.image)):
            drawn = list(self.draw(self.record, size, how))
            mask = paint([patch for patch in drawn if isinstance(patch, Patch)], size)
        mask.seal = next((seal for seal in drawn if isinstance(seal, Seal) and how.revision > 2), None)
        if mask.seal is not None and mask.names is not None:
            # A prediction leaves out its background alone, also where other labels are strokes.
            background = next(filter(is_background, mask.seal.classes), None)
            if background is None and mask.seal.classes:
                mask.keep(mask.drawn())
            elif background is not None and how.partial:
                mask.names[0] = background
        return mask


def paint(patches: Sequence[Patch], size: Size) -> RawMask:
    """Within a layer large objects go first, so that a small one inside a large one survives."""
    codes = {UNCOVERED: 0}
    numbers, classes = np.zeros(size, np.int32), [0]
    grouped: dict[object, int] = {}
    for patch in sorted(patches, key=lambda patch: (patch.layer, -np.count_nonzero(patch.covered))):
        covered = patch.covered[max(-patch.top, 0) :, max(-patch.left, 0) :]
        window = numbers[max(patch.top, 0) :, max(patch.left, 0) :][: covered.shape[0], : covered.shape[1]]
        covered, first = covered[: window.shape[0], : window.shape[1]], len(classes)
        if patch.one_object or not covered.any():
            count = 1
            window[covered] = (
                first if patch.group is None else grouped.setdefault(repr((patch.name, patch.group)), first)
            )
        else:
            from scipy.ndimage import label

            parts, count = label(covered, np.ones((3, 3)))
            window[covered] = parts[covered] + first - 1
        classes += [codes.setdefault(patch.name, len(codes))] * count
    canvas = np.array(classes, np.int32)[numbers]
    remarks = dict(Counter(patch.remark for patch in patches if patch.remark))
    strokes = Counter(patch.stroke_of for patch in patches if patch.stroke_of)
    return RawMask(
        canvas, names=list(codes), remarks=remarks, objects=len(patches), strokes=strokes, numbers=numbers
    )


class OtherSizeError(ValueError):
    """The labels were drawn on an image of another size."""


@contextmanager
def malformed(where: str) -> Iterator[None]:
    """Reports what a wrongly built annotation raises as a fault in the user's file."""
    try:
        yield
    except UserError:
        raise
    except OtherSizeError as error:
        raise UserError(f"{where}: {error}") from None
    except KeyError as error:
        raise UserError(f"{where}: {error} is missing. Mend the file or export it again.") from None
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as error:
        raise UserError(f"{where}: malformed ({error}). Mend the file or export it again.") from None


def check_stated_size(height: Any, width: Any, size: Size) -> None:
    stated = (round(float(height or 0)), round(float(width or 0)))
    if all(stated) and stated != size:
        cure = "Export images and labels at the same size."
        if stated == size[::-1]:
            cure = "If it was labelled without its EXIF rotation, set data.exif=false."
        raise OtherSizeError(
            f"drawn on a {stated[1]}×{stated[0]} image, but the image is {size[1]}×{size[0]}. {cure}"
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


def left_out(kind: str) -> Patch:
    return Patch(UNCOVERED, np.zeros((0, 0), bool), remark=f"Labels of the kind `{kind}` are left out")


def check_length(outlines: Sequence[np.ndarray]) -> None:
    length = sum(np.abs(points - np.roll(points, 1, 0)).max(1).sum() for points in outlines)
    if length > MAX_OUTLINE:
        raise ValueError(f"an outline is {length:,.0f} pixels long, past the limit of {MAX_OUTLINE:,}")


def outside_remark(points: np.ndarray, size: Size) -> str:
    slack = np.array(size[::-1]) / 10 + 2
    return _OUTSIDE_REMARK * bool(((points < -slack) | (points > size[::-1] + slack)).any())


def polygons(
    name: str, outlines: Sequence[Any], size: Size, how: Decoding, holes: Sequence[Any] = ()
) -> Patch:
    """The union of polygons, filled as COCO does: by pixel centres."""
    from pycocotools import mask as coco_mask

    parts = [points for outline in outlines if len(points := points_of(outline, size))]
    gaps = [points_of(hole, size) for hole in holes]
    if not parts:
        return Patch(name, np.zeros((0, 0), bool))
    check_length(parts + gaps)
    corners = np.concatenate([points for points in parts if len(points) >= 3] or parts)
    top, left, height, width = bounds(corners, size)

    def filled(rings: list[np.ndarray]) -> np.ndarray:
        shifted = [(points - (left, top)).ravel().tolist() for points in rings if len(points) >= 3]
        if not shifted:
            return np.zeros((height, width), bool)
        return _decode(coco_mask.merge(coco_mask.frPyObjects(shifted, height, width)))

    covered, remark = filled(parts), outside_remark(corners, size)
    if not covered.any() and how.revision > 1:
        return replace(_strokes(name, parts, size, 1), remark=remark or _THIN_REMARK)
    return Patch(name, covered & ~filled(gaps) if gaps else covered, top, left, remark=remark)


def _strokes(name: str, parts: Sequence[np.ndarray], size: Size, line_width: int) -> Patch:
    top, left, height, width = bounds(np.concatenate(parts), size, margin=line_width)
    canvas = Image.new("L", (width, height))
    pen = ImageDraw.Draw(canvas)
    for points in parts:
        pixels = [(x, y) for x, y in (np.floor(points) - (left, top)).tolist()]
        pen.line(pixels, fill=1, width=line_width, joint="curve")
        pen.point(pixels, fill=1)
    return Patch(name, np.asarray(canvas) > 0, top, left)


def line_remark(width: int, how: Decoding) -> str:
    return "" if how.partial else f"Lines are drawn {width} pixels wide (data.line_width)"


def line(name: str, coordinates: Any, size: Size, how: Decoding) -> Patch:
    points, width = points_of(coordinates, size), how.line_width or _LINE_WIDTH
    check_length([points])
    remark = outside_remark(points, size) or line_remark(width, how)
    return replace(_strokes(name, [points], size, width), remark=remark, stroke_of=name)


def dots(name: str, kind: str, coordinates: Any, size: Size, how: Decoding) -> Patch:
    """Points outline nothing, so only partial labels have a use for them."""
    if not how.partial:
        return replace(left_out(kind), stroke_of=name)
    points, radius = points_of(coordinates, size), (how.line_width or _LINE_WIDTH) / 2
    top, left, height, width = bounds(points, size, margin=radius)
    covered = np.zeros((height, width), bool)
    for x, y in (np.floor(points) - (left, top)).tolist():
        row, column, rows, columns = bounds(np.array([[x, y]]), (height, width), margin=radius)
        down, across = np.ogrid[row : min(row + rows, height), column : min(column + columns, width)]
        covered[down, across] |= np.hypot(across - x, down - y) <= radius
    return Patch(name, covered, top, left, remark=outside_remark(points, size), stroke_of=name)


def box(name: str, outline: Any, size: Size, how: Decoding) -> Patch:
    return replace(polygons(name, [outline], size, how), remark=BOXES_REMARK)


def ellipse(x: float, y: float, across: float, down: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], 1)


def turned(outline: Any, degrees: float, pivot: Sequence[float] | None = None) -> np.ndarray:
    """Turns points clockwise on the screen, about their centre unless a pivot is given."""
    points = np.array(outline, float).ravel().view(complex)
    centre = points.mean() if pivot is None else complex(*pivot)
    return ((points - centre) * np.exp(1j * np.radians(degrees)) + centre).view(float)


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
    return cropped(name, covered)


def cropped(name: str, covered: np.ndarray) -> Patch:
    """A patch from a mask of the whole image."""
    rows, columns = np.flatnonzero(covered.any(1)), np.flatnonzero(covered.any(0))
    if not len(rows):
        return Patch(name, np.zeros((0, 0), bool))
    within = covered[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return Patch(name, within.copy(), int(rows[0]), int(columns[0]), one_object=False)
