"""The one rasteriser: paints each object's number, and looks the classes up."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from segcli.data.classes.masks import UNCOVERED, RawMask
from segcli.data.classes.tables import Row, is_background
from segcli.data.formats import records
from segcli.data.formats.attributes import class_of
from segcli.data.formats.records import MalformedError, Patch, Shape, Size, left_out, points_of, reading
from segcli.data.io.decoding import Decoding
from segcli.data.io.seals import Seal
from segcli.data.limits import MAX_OUTLINE

Drawn = Shape | Patch | Seal | RawMask
"""A seal comes with labels that began as a prediction, and a whole mask from a file of class values."""
Draw = Callable[[Any, Size, Decoding], Iterable[Drawn]]
_LINE_WIDTH = 3
# As LabelMe's own converters draw them.
_TRACED_LINE_WIDTH = 10
_TRACED_POINT_RADIUS = 5


@dataclass(frozen=True)
class Shapes:
    """One image's part of an annotation file, and the format's function that gives its shapes."""

    files: tuple[str, ...]
    draw: Draw
    record: Any
    references: Sequence[str] = ()
    """What a file of several images calls this one, the likeliest name first."""
    subset: str = ""
    settings: str = ""
    """Whatever else `record` depends on."""
    attribute: str | None = None
    """The one that names a shape's class, in formats that leave that to the user."""
    file_classes: tuple[str, ...] = ()
    """The class of each file, where each holds one."""

    @property
    def image(self) -> str:
        return self.references[0] if self.references else ""

    @property
    def signature(self) -> str:
        return f"{self.draw.__module__}:{self.image}:{self.settings}:{self.attribute}:{self.file_classes}"

    def drawn(self, size: Size, how: Decoding) -> Iterator[Patch | Seal | RawMask]:
        with reading(self.files[0] + f", image {self.image}" * bool(self.image)):
            for part in self.draw(self.record, size, how):
                if isinstance(part, Shape | Patch) and part.attributes is not None:
                    part.name = class_of(part.attributes, self.attribute)
                yield rasterise(part, size, how) if isinstance(part, Shape) else part

    def read(self, size: Size, how: Decoding) -> RawMask:
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="pycocotools")
        drawn = list(self.drawn(size, how))
        if drawn and isinstance(drawn[0], RawMask):
            return drawn[0]
        mask = paint([patch for patch in drawn if isinstance(patch, Patch)], size)
        mask.seal = next((seal for seal in drawn if isinstance(seal, Seal)), None)
        if mask.seal is not None and mask.names is not None:
            # A prediction leaves out its background alone, also where other labels are strokes.
            background = next(filter(is_background, mask.seal.classes), None)
            if background is None and mask.seal.classes:
                mask.keep(mask.codes > 0)
            elif background is not None and how.partial:
                mask.names[0] = background
        return mask


@dataclass
class Document:
    """What a reader makes of one file, before any image is looked at."""

    entries: list[Shapes] = field(default_factory=list)
    classes: list[Row] = field(default_factory=list)
    """Those that it lists, with the values that order them."""
    attributes: list[dict[str, Any]] = field(default_factory=list)
    """Those of each shape, if one of them may name its class."""
    guesses: list[str] = field(default_factory=list)
    is_complete: bool = False
    """Whether an image without shapes shows background by the format's convention, not unfinished work."""
    untouched: bool = False
    """Whether it holds only predictions that nobody has corrected."""


@dataclass(frozen=True)
class Options:
    """What a file needs that it does not state itself."""

    run_order: str = "columns"
    names: dict[int, str] = field(default_factory=dict)
    """Those of YOLO's class numbers."""
    max_frames: int = 0
    """Bounds the unlabelled frames that a video's file may claim."""


def one_image(draw: Draw, path: str, options: Options, **stated: Any) -> Document:
    """The reader of a file that is only drawn when its image is."""
    return Document([Shapes((path,), draw, path)], **stated)


def joined(parts: Sequence[Shapes], classes: Sequence[str] = ()) -> Shapes:
    """The labels of an image that has several files, which may each hold one class."""
    if len(parts) == 1 and not any(classes):
        return parts[0]
    files = tuple(dict.fromkeys(file for part in parts for file in part.files))
    record = list(zip(parts, classes or [""] * len(parts), strict=True))
    settings = ascii([part.signature for part in parts])
    return Shapes(files, _draw_joined, record, settings=settings, file_classes=tuple(classes))


def _draw_joined(record: list[tuple[Shapes, str]], size: Size, how: Decoding) -> Iterator[Drawn]:
    for number, (part, name) in enumerate(record):
        for patch in part.drawn(size, how):
            if isinstance(patch, RawMask):
                raise MalformedError("a map of classes cannot be joined to other files")
            if isinstance(patch, Patch):
                group = None if patch.group is None else (number, patch.group)
                yield replace(patch, name=patch.name and (name or patch.name), group=group, attributes=None)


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
            key = first if patch.group is None else repr((patch.name, patch.group))
            window[covered] = grouped.setdefault(key, first)
        else:
            from scipy.ndimage import label

            parts, count = label(covered, np.ones((3, 3)))
            window[covered] = parts[covered] + first - 1
        classes += [codes.setdefault(patch.name, len(codes))] * count
    return RawMask(
        np.array(classes, np.int32)[numbers],
        names=list(codes),
        remarks=dict(Counter(patch.remark for patch in patches if patch.remark)),
        objects=len(patches),
        strokes=dict(Counter(patch.stroke_of for patch in patches if patch.stroke_of)),
        numbers=numbers,
    )


def rasterise(shape: Shape, size: Size, how: Decoding) -> Patch:
    parts = [points for outline in shape.outlines if len(points := points_of(outline))]
    holes = [points for hole in shape.holes if len(points := points_of(hole))]
    if not parts:
        return Patch(shape.name, np.zeros((0, 0), bool))
    corners = np.concatenate(parts + holes)
    (left, top), (right, bottom) = corners.min(0).tolist(), corners.max(0).tolist()
    # Rasterising takes memory in step with the outline.
    if max(-left, -top, right, bottom) > 10 * max(size) + 1000:
        raise MalformedError("a point lies far outside the image")
    if len(corners) * max(right - left, bottom - top) > MAX_OUTLINE:
        length = sum(np.abs(points - np.roll(points, 1, 0)).max(1).sum() for points in parts + holes)
        if length > MAX_OUTLINE:
            raise MalformedError(
                f"an outline is {length:,.0f} pixels long, past the limit of {MAX_OUTLINE:,}"
            )
    width = how.line_width or (_TRACED_LINE_WIDTH if shape.traced else _LINE_WIDTH)
    if shape.traced:
        patch = _traced(shape, parts[0], size, width)
    elif shape.kind == "line":
        patch = _lines(shape.name, parts, size, width)
    elif shape.kind == "points":
        # Points outline nothing, so only partial labels have a use for them.
        patch = _dots(shape.name, parts[0], size, width / 2) if how.partial else left_out("points")
    else:
        patch = _polygons(shape.name, parts, holes, size)
        patch.remark = records.BOXES if shape.kind == "box" else patch.remark
    if shape.kind == "line" and not how.partial:
        patch.remark = f"Lines are drawn {width} pixels wide (data.line_width)"
    across, down = max(-left, right - size[1]), max(-top, bottom - size[0])
    is_outside = across > size[1] / 10 + 2 or down > size[0] / 10 + 2
    if is_outside and shape.kind != "box" and not shape.may_overhang:
        patch.remark = records.OUTSIDE
    patch.layer, patch.group, patch.remark = shape.layer, shape.group, patch.remark or shape.remark
    patch.stroke_of = shape.name if shape.kind in ("line", "points") else ""
    return patch


def _bounds(points: np.ndarray, size: Size, margin: float = 1) -> tuple[int, int, int, int]:
    """Top, left, height and width of the part of the image around the points."""
    (left, top), (right, bottom) = points.min(0).tolist(), points.max(0).tolist()
    left = min(max(math.floor(left - margin), 0), size[1])
    top = min(max(math.floor(top - margin), 0), size[0])
    right, bottom = min(math.ceil(right + margin + 1), size[1]), min(math.ceil(bottom + margin + 1), size[0])
    return top, left, max(bottom - top, 1), max(right - left, 1)


def _polygons(name: str, parts: list[np.ndarray], holes: list[np.ndarray], size: Size) -> Patch:
    """Their union, filled as COCO does: by pixel centres."""
    from pycocotools import mask as coco_mask

    top, left, height, width = _bounds(np.concatenate([p for p in parts if len(p) >= 3] or parts), size)

    def filled(rings: list[np.ndarray]) -> np.ndarray:
        shifted = [(points - (left, top)).ravel().tolist() for points in rings if len(points) >= 3]
        if not shifted:
            return np.zeros((height, width), bool)
        return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(shifted, height, width))).view(bool)

    covered = filled(parts)
    if not covered.any():
        return replace(_lines(name, parts, size, 1), remark=records.THIN)
    return Patch(name, covered & ~filled(holes) if holes else covered, top, left)


def _lines(name: str, parts: list[np.ndarray], size: Size, line_width: int) -> Patch:
    top, left, height, width = _bounds(np.concatenate(parts), size, margin=line_width)
    canvas = Image.new("L", (width, height))
    pen = ImageDraw.Draw(canvas)
    for points in parts:
        pixels = [(x, y) for x, y in (np.floor(points) - (left, top)).tolist()]
        pen.line(pixels, fill=1, width=line_width, joint="curve")
        pen.point(pixels, fill=1)
    return Patch(name, np.asarray(canvas) > 0, top, left)


def _dots(name: str, points: np.ndarray, size: Size, radius: float) -> Patch:
    top, left, height, width = _bounds(points, size, margin=radius)
    covered = np.zeros((height, width), bool)
    for x, y in (np.floor(points) - (left, top)).tolist():
        row, column, rows, columns = _bounds(np.array([[x, y]]), (height, width), margin=radius)
        down, across = np.ogrid[row : min(row + rows, height), column : min(column + columns, width)]
        covered[down, across] |= np.hypot(across - x, down - y) <= radius
    return Patch(name, covered, top, left)


def _traced(shape: Shape, points: np.ndarray, size: Size, line_width: int) -> Patch:
    radius = float(np.hypot(*(points[1] - points[0]))) if shape.kind == "circle" else _TRACED_POINT_RADIUS
    top, left, height, width = _bounds(points, size, margin=radius + line_width)
    points = points - (left, top)
    canvas = Image.new("L", (width, height))
    pen, remark = ImageDraw.Draw(canvas), ""
    if shape.kind == "box":
        pen.rectangle([*points.min(0), *points.max(0)], fill=1, outline=1)
        remark = "Rectangles are filled"
    elif shape.kind in ("circle", "points"):
        for centre in points[:1] if shape.kind == "circle" else points:
            pen.ellipse([*(centre - radius), *(centre + radius)], fill=1, outline=1)
    elif shape.kind == "line":
        pen.line(points.ravel().tolist(), fill=1, width=line_width)
    elif len(points) >= 3:
        pen.polygon(points.ravel().tolist(), fill=1, outline=1)
    else:
        remark = "Polygons of fewer than three points cover no pixel"
    return Patch(shape.name, np.asarray(canvas) > 0, top, left, remark=remark)
