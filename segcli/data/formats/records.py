"""The records that readers give, and the validation of what they read."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace, UnionType
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np

from segcli.data.classes.tables import clean_name
from segcli.data.io.seals import Seal
from segcli.data.io.text import read_text
from segcli.errors import UserError

Size = tuple[int, int]
Kind = Literal["polygon", "box", "circle", "line", "points"]
_GEOMETRY_WORD = re.compile(
    r"(^|_)(rotat\w*|angle|theta|scale|offset|origin|transform|matrix|flip\w*|mirror\w*|shear|skew|step"
    r"|radius|holes?|interiors?|negative\w*|plane|arc|spline)($|_)",
    re.IGNORECASE,
)
# What readers remark on shapes.
BOXES = "Objects that have only a bounding box are filled as rectangles"
THIN = "Outlines too thin to enclose a pixel's centre are drawn as lines, one pixel wide"
OUTSIDE = "Outlines that reach far outside their image are cut at its edge"
RUN_ORDER = {
    order: f"Runs form whole objects only if they follow the {order}" for order in ("rows", "columns")
}


class MalformedError(Exception):
    """A fault in the user's file. Any other exception is a fault of ours, and is left to surface."""


class UnusableError(MalformedError):
    """The file is sound, but cannot be used. The message holds the cure."""


class NoOutlinesError(UserError):
    """The file holds only boxes or key points, so other labels may well lie beside it."""


@dataclass(kw_only=True)
class Part:
    layer: float = 0
    """Higher layers lie on top, where the file states an order."""
    remark: str = ""
    group: object = None
    """The same for the parts of one object."""
    attributes: dict[str, Any] | None = None
    """In formats that leave it to the user which of these names the class."""


@dataclass
class Shape(Part):
    name: str
    kind: Kind
    outlines: Sequence[Any]
    """Each is x and y in turn, in pixels. A circle has its centre and a point on it."""
    holes: Sequence[Any] = ()
    traced: bool = False
    """Whether coordinates name pixels, so that the outline's own pixels belong to the shape."""
    may_overhang: bool = False
    """Whether it was drawn on more than this image, as on a map of many tiles."""


@dataclass
class Patch(Part):
    """The pixels that one object covers, within its bounding box."""

    name: str
    covered: np.ndarray
    top: int = 0
    left: int = 0
    one_object: bool = True
    """False where it may hold many, as a brush's layer does."""
    stroke_of: str = ""
    """For a line or a point, its class, also where it is left out."""


@contextmanager
def reading(where: str) -> Iterator[None]:
    try:
        yield
    except UnusableError as error:
        raise UserError(f"{where}: {error}") from None
    except MalformedError as error:
        raise UserError(f"{where}: malformed ({error}). Mend the file or export it again.") from None


def typed(kind: type | UnionType, value: Any, name: str) -> Any:
    """Numbers may be written as text."""
    if kind is int or kind is float:
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(number := float(value)) and kind(number) == number:
                return kind(number)
    elif value is not None and isinstance(value, kind):
        return value
    raise MalformedError(f"'{name}' is missing" if value is None else f"'{name}' cannot be {value!r:.40}")


def record(data: Any, /, **fields: Any) -> Any:
    """The named fields of an object. Each is given by its type, or by its default if it may be missing."""
    typed(dict, data, "an entry")
    found = {}
    for name, kind in fields.items():
        if isinstance(kind, type | UnionType):
            found[name] = typed(kind, data.get(name), name)
        elif (value := data.get(name)) is None:
            found[name] = kind
        else:
            found[name] = value if kind is None else typed(type(kind), value, name)
    return SimpleNamespace(**found)


@lru_cache(maxsize=1024)
def _is_about_geometry(key: str) -> bool:
    return _GEOMETRY_WORD.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", key)) is not None


def geometry(data: Any, /, **fields: Any) -> Any:
    """A shape's record. Whatever else it states about its geometry is refused, so that none is dropped."""
    shape = record(data, **fields)
    for key in filter(_is_about_geometry, data.keys() - fields):
        neutral = ("1", "1.0") if "scale" in key.lower() or "step" in key.lower() else ("0", "0.0", "false")
        if data[key] and str(data[key]).lower() not in neutral:
            raise UnusableError(
                f"states {key}={str(data[key])[:40]}, which segcli cannot apply. Export the labels as plain "
                "polygons or masks, or remove that field if it does not change the shapes."
            )
    return shape


def class_name(name: object) -> str:
    try:
        return clean_name(name)
    except ValueError as error:
        raise MalformedError(error) from None


def points_of(coordinates: Any) -> np.ndarray:
    """N×2 x and y."""
    try:
        points = np.asarray(coordinates, np.float64).reshape(-1, 2)
    except (ValueError, TypeError, OverflowError):
        raise MalformedError("expected an x and a y for each point") from None
    if not np.isfinite(points).all():
        raise MalformedError("a point is not a number")
    return points


def seal_of(stored: Any, digest: str, approved: bool = False) -> Seal:
    stamp = record(stored, classes=list, digest=str)
    stamp.classes = [typed(str, name, "classes") for name in stamp.classes]
    return Seal.read(vars(stamp), digest, approved)


def check_stated_size(height: Any, width: Any, size: Size) -> None:
    stated = tuple(points_of([height or 0, width or 0])[0].round().tolist())
    if all(stated) and stated != size:
        cure = "Export images and labels at the same size."
        if stated == size[::-1]:
            cure = "If it was labelled without its EXIF rotation, set data.exif=false."
        raise UnusableError(
            f"drawn on a {stated[1]:.0f}×{stated[0]:.0f} image, but the image is {size[1]}×{size[0]}. {cure}"
        )


def read_xml(path: str) -> ElementTree.Element:
    text = read_text(path).lstrip()
    if "<!ENTITY" in text:
        raise UserError(f"{path}: defines XML entities, which no labelling tool writes. Export it again.")
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise UserError(f"{path}: not valid XML ({error}). Export it again.") from None


def box_corners(left: float, top: float, right: float, bottom: float) -> np.ndarray:
    return points_of([left, top, right, top, right, bottom, left, bottom])


def ellipse(x: float, y: float, across: float, down: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return np.stack([x + across * np.cos(angles), y + down * np.sin(angles)], 1)


def turned(outline: np.ndarray, degrees: float, pivot: Sequence[float] | None = None) -> np.ndarray:
    """Turns points clockwise on the screen, about their centre unless a pivot is given."""
    points = outline.ravel().view(complex)
    centre = points.mean() if pivot is None else complex(*pivot)
    return ((points - centre) * np.exp(1j * np.radians(degrees)) + centre).view(float)


def shapes_of(figure: Any) -> Iterator[Shape]:
    """Those of a shapely geometry."""
    from shapely import get_coordinates

    if hasattr(figure, "geoms"):
        for part in figure.geoms:
            yield from shapes_of(part)
    elif figure.geom_type == "Polygon" and not figure.is_empty:
        holes = [get_coordinates(ring) for ring in figure.interiors]
        yield Shape("", "polygon", [get_coordinates(figure.exterior)], holes)
    elif not figure.is_empty:
        yield Shape("", "points" if figure.geom_type == "Point" else "line", [get_coordinates(figure)])


def from_runs(lengths: list[Any], area: int) -> np.ndarray:
    """Alternating runs of uncovered and covered pixels, as a flat array."""
    counts = [typed(int, length, "a run length") for length in lengths]
    if min(counts, default=0) < 0 or sum(counts) > area:
        raise MalformedError("the run lengths do not add up to the image's size")
    flat = np.repeat(np.arange(len(counts)) % 2 == 1, counts)
    return np.pad(flat, (0, area - len(flat)))


def cropped(name: str, covered: np.ndarray) -> Patch:
    """A patch from a mask of the whole image."""
    rows, columns = np.flatnonzero(covered.any(1)), np.flatnonzero(covered.any(0))
    if not len(rows):
        return Patch(name, np.zeros((0, 0), bool))
    within = covered[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return Patch(name, within.copy(), int(rows[0]), int(columns[0]), one_object=False)


def left_out(kind: str) -> Patch:
    return Patch("", np.zeros((0, 0), bool), remark=f"Labels of the kind `{kind}` are left out")


def label_map(array: Any, size: Size) -> np.ndarray:
    """Checks that an array holds a whole number for each pixel."""
    if not isinstance(array, np.ndarray) or array.ndim != 2 or array.dtype.kind not in "buif":
        raise UnusableError("its labels are not one plane of numbers. Save each plane's labels as a mask.")
    check_stated_size(array.shape[0], array.shape[1], size)
    if not array.size or not ((array >= 0) & (array < 2**31) & (array == array.round())).all():
        raise MalformedError("its labels are not whole numbers from 0")
    return array.astype(np.int32)
