"""The VGG Image Annotator's JSON: its export of annotations, or a saved project."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.formats import painting
from segcli.data.formats.attributes import class_attribute, class_of
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_json
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import split_of

SIGN = re.compile(r'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes)"\s*:')


def draw(
    regions: list[tuple[str, dict[str, Any]]], size: painting.Size, how: Decoding
) -> Iterator[painting.Patch]:
    for name, shape in regions:
        kind = shape["name"]
        if kind in ("polygon", "polyline"):
            points = np.stack([shape["all_points_x"], shape["all_points_y"]], 1)
            if kind == "polygon":
                yield painting.polygons(name, [points], size, how)
            else:
                yield painting.line(name, points, size, how)
        elif kind == "point":
            yield painting.dots(name, kind, [shape["cx"], shape["cy"]], size, how)
        elif kind == "rect":
            x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
            yield painting.box(name, painting.box_corners(x, y, x + width, y + height), size, how)
        elif kind in ("circle", "ellipse"):
            keys = ("cx", "cy", "r", "r") if kind == "circle" else ("cx", "cy", "rx", "ry")
            outline = painting.ellipse(*(float(shape[key]) for key in keys))
            degrees = math.degrees(float(shape.get("theta", 0)))
            yield painting.polygons(name, [painting.turned(outline, degrees)], size, how)
        else:
            yield painting.left_out(kind)


def _values(items: Any) -> list[Any]:
    """Version 1 keeps in a dictionary what version 2 keeps in a list."""
    return list(items.values() if isinstance(items, dict) else items)


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    for file in tree.files_like(SIGN, ".json"):
        document = read_json(tree.path(file))
        with painting.malformed(tree.path(file)):
            images = _values(document.get("_via_img_metadata", document))
            attributes = [
                r.get("region_attributes") or {} for image in images for r in _values(image["regions"])
            ]
            keys = {key.lower() for record in attributes for key in record}
            also = [*keys] if len(keys) == 1 else ["name", "type"]
            attribute = class_attribute(attributes, config.class_from, file, finding.notes, also)
            for entry in images:
                written = entry["filename"]
                regions = [
                    (class_of(r.get("region_attributes") or {}, attribute), r["shape_attributes"])
                    for r in _values(entry["regions"])
                ]
                labels = painting.Shapes((tree.path(file),), draw, regions, written, str(attribute))
                finding.add(tree.locate(written, file), written, labels, split_of(file))
    return finding
