"""Label Studio's JSON export: polygons, brush strokes, ellipses, rectangles and points."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from segcli.data.formats import records
from segcli.data.formats.painting import Document, Drawn, Options, Shapes
from segcli.data.formats.records import MalformedError, Patch, Shape, Size, geometry, record, typed
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_json
from segcli.wording import counted

SIGN = re.compile(r'^\W*\[.*"(annotations|completions)"\s*:\s*\[', re.DOTALL)
_SHAPES = ("polygon", "brush", "magicwand", "rectangle", "ellipse", "keypoint")


def draw(results: list[Any], size: Size, how: Decoding) -> Iterator[Drawn]:
    # `image_rotation` only turns the annotator's view.
    optional = dict.fromkeys(("original_height", "original_width", "image_rotation"))
    results = [geometry(result, type=str, value={}, id=None, **optional) for result in results]
    # A region is several results with one id: its shape, and any labels or choices that have own controls.
    labels = {str(result.id): result.value.get("labels") for result in results if result.type == "labels"}
    drawn = {str(result.id) for result in results if result.type.removesuffix("labels") in _SHAPES}
    for result in results:
        if (kind := result.type.removesuffix("labels")) in _SHAPES:
            records.check_stated_size(result.original_height, result.original_width, size)
            names = typed(
                list, result.value.get(f"{kind}labels") or labels.get(str(result.id)) or [], "labels"
            )
            shape = _shape(records.class_name(names[0] if names else "object"), kind, result.value, size)
            if len(names) > 1:
                shape.remark = "Of a region's several labels, the first is its class"
            elif not names:
                shape.remark = "Regions without a label are read as the class `object`"
            yield shape
        elif result.original_width and not (result.id and str(result.id) in drawn):
            yield records.left_out(result.type)


def _shape(name: str, kind: str, value: dict[str, Any], size: Size) -> Shape | Patch:
    across, down = size[1] / 100, size[0] / 100  # Coordinates are percentages.
    if kind == "polygon":
        return Shape(
            name, "polygon", [records.points_of(geometry(value, points=list).points) * (across, down)]
        )
    if kind in ("brush", "magicwand"):
        packed = bytes(typed(int, byte, "rle") & 255 for byte in geometry(value, rle=list).rle)
        alpha = _unpack(packed, 4 * size[0] * size[1])[3::4].reshape(size)
        return records.cropped(name, alpha > alpha.max() // 2)
    # `x` and `y` are a rectangle's top left corner and an ellipse's centre, and each turns about it.
    placed = geometry(value, x=float, y=float, width=0.0, height=0.0, radiusX=0.0, radiusY=0.0, rotation=0.0)
    x, y, degrees = placed.x * across, placed.y * down, placed.rotation
    if kind == "keypoint":
        return Shape(name, "points", [[x, y]])
    if kind == "ellipse":
        outline = records.ellipse(x, y, placed.radiusX * across, placed.radiusY * down)
        return Shape(name, "polygon", [records.turned(outline, degrees)])
    corners = records.box_corners(x, y, x + placed.width * across, y + placed.height * down)
    return Shape(name, "box", [records.turned(corners, degrees, (x, y))])


def _unpack(packed: bytes, length: int) -> np.ndarray:
    """The RGBA bytes of a brush layer.

    The bits give their number, the size of a value and four sizes for a run's length. Each run then says
    whether one value repeats, which size its length has, that length, and its value or values.
    """
    bits, position = (np.unpackbits(np.frombuffer(packed, np.uint8)) + ord("0")).tobytes(), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise MalformedError("a brush stroke is cut short")
        return int(bits[position - count : position], 2)

    if take(32) != length:
        raise MalformedError("a brush stroke was drawn on an image of another size")
    value_bits, length_bits = take(5) + 1, [take(4) + 1 for _ in range(4)]
    if value_bits > 8:
        raise MalformedError("a brush stroke is damaged")
    values = bytearray()
    while len(values) < length:
        repeats, count = take(1), take(length_bits[take(2)]) + 1
        values += (
            bytes([take(value_bits)]) * count if repeats else bytes(take(value_bits) for _ in range(count))
        )
    return np.frombuffer(values, np.uint8)[:length]


def read(path: str, options: Options) -> Document:
    document, disputed = Document(), 0
    for item in typed(list, read_json(path), "the file"):
        task = record(item, data=dict, annotations=[], completions=[])
        versions = [
            record(version, result=[], was_cancelled=None, ground_truth=None, updated_at="")
            for version in task.annotations or task.completions
        ]
        if done := [version for version in versions if not version.was_cancelled]:
            disputed += len(done) > 1
            best = max(reversed(done), key=lambda version: (bool(version.ground_truth), version.updated_at))
            # The project chooses the name of the image's field.
            texts = [task.data[key] for key in sorted(task.data, key=lambda key: key != "image")]
            names = [t.partition("?d=")[2] or t.partition("?")[0] for t in texts if isinstance(t, str)]
            document.entries.append(Shapes((path,), draw, best.result, names or [""]))
    if disputed:
        document.guesses.append(
            f"Of several annotations, the ground truth or else the latest is used: "
            f"{counted(disputed, 'image')}."
        )
    return document
