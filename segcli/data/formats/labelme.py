"""LabelMe JSON: a file of shapes for each image."""

import base64
import re
from collections.abc import Iterator
from typing import Any

from segcli.data.classes.tables import is_background
from segcli.data.formats import records
from segcli.data.formats.painting import Drawn
from segcli.data.formats.records import Kind, MalformedError, Patch, Shape, Size, geometry, record
from segcli.data.io import seals
from segcli.data.io.bands import bands_of
from segcli.data.io.decoding import Decoding, decode
from segcli.data.io.text import read_json

SIGN = re.compile(r'"(shapes|imageData|imagePath)"\s*:')
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("polygon", "rotation", "oriented_rectangle"), "polygon"),
    **dict.fromkeys(("point", "points"), "points"),
    **dict.fromkeys(("line", "linestrip"), "line"),
    "rectangle": "box",
    "circle": "circle",
}


def load(path: str) -> Any:
    optional = dict.fromkeys(("imageData", "imageHeight", "imageWidth", "segcli"))
    return record(read_json(path), shapes=list, imagePath="", flags={}, **optional)


def draw(path: str, size: Size, how: Decoding) -> Iterator[Drawn]:
    file = load(path)
    records.check_stated_size(file.imageHeight, file.imageWidth, size)
    shapes = [
        geometry(s, label=object, points=list, shape_type="", group_id=None, mask="") for s in file.shapes
    ]
    layer = 0
    if file.segcli is not None:
        yield records.seal_of(file.segcli, digest(file.shapes), file.flags.get(seals.CHECKED) is True)
    for shape in shapes:
        if file.segcli is not None and shape.shape_type == "polygon" and len(shape.points) < 3:
            shape.points *= 3  # LabelMe drops the repeated corners of a predicted pixel or line.
        part = _part(shape, path, how)
        # A background shape is LabelMe's eraser: it covers all that was drawn before it.
        erases = is_background(part.name)
        part.layer, part.group, layer = layer + erases, shape.group_id, layer + 2 * erases
        yield part


def _part(shape: Any, path: str, how: Decoding) -> Shape | Patch:
    name, kind = records.class_name(shape.label), shape.shape_type or "polygon"
    points = records.points_of(shape.points)
    if len(points) < {"mask": 1, "circle": 2}.get(kind, 0):
        raise MalformedError(f"a {kind} lacks its points")
    if kind == "mask":
        try:
            content = base64.b64decode(shape.mask)
        except ValueError:
            raise MalformedError("a mask is damaged") from None
        covered = bands_of(decode(path, how, content))[..., 0] > 0
        return Patch(name, covered, int(points[0, 1]), int(points[0, 0]))
    if kind not in _KINDS:
        raise MalformedError(f"unknown shape_type {kind}")
    return Shape(name, _KINDS[kind], [points], traced=True)


def digest(shapes: list[dict[str, Any]]) -> str:
    return seals.shapes_digest((shape["label"], records.points_of(shape["points"])) for shape in shapes)
