"""The VGG Image Annotator's JSON: its export of annotations, or a saved project."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from segcli.data.formats import records
from segcli.data.formats.painting import Document, Drawn, Options, Shapes
from segcli.data.formats.records import MalformedError, Shape, Size, geometry, record, typed
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_json

SIGN = re.compile(r'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes)"\s*:')


def draw(regions: list[Any], size: Size, how: Decoding) -> Iterator[Drawn]:
    return (replace(_shape(r.shape_attributes), attributes=r.region_attributes) for r in regions)


def _shape(fields: dict[str, Any]) -> Shape:
    kind = fields.get("name")
    if kind in ("polygon", "polyline"):
        path = geometry(fields, all_points_x=list, all_points_y=list)
        points = list(zip_longest(path.all_points_x, path.all_points_y))
        return Shape("", "polygon" if kind == "polygon" else "line", [points])
    if kind == "rect":
        box = geometry(fields, x=float, y=float, width=float, height=float)
        return Shape("", "box", [records.box_corners(box.x, box.y, box.x + box.width, box.y + box.height)])
    if kind not in ("point", "circle", "ellipse"):
        raise MalformedError(f"unknown shape {kind}")
    oval = geometry(fields, cx=float, cy=float, r=0.0, rx=0.0, ry=0.0, theta=0.0)
    if kind == "point":
        return Shape("", "points", [[oval.cx, oval.cy]])
    outline = records.ellipse(oval.cx, oval.cy, oval.rx or oval.r, oval.ry or oval.r)
    return Shape("", "polygon", [records.turned(outline, math.degrees(oval.theta))])


def _items(holder: list[Any] | dict[str, Any]) -> Iterable[Any]:
    """Version 1 keeps in a dictionary what version 2 keeps in a list."""
    return holder.values() if isinstance(holder, dict) else holder


def read(path: str, options: Options) -> Document:
    raw, document = typed(dict, read_json(path), "the file"), Document()
    for item in _items(typed(list | dict, raw.get("_via_img_metadata", raw), "_via_img_metadata")):
        image = record(item, filename=str, regions=list | dict)
        regions = [record(r, shape_attributes=dict, region_attributes={}) for r in _items(image.regions)]
        document.attributes += [region.region_attributes for region in regions]
        document.entries.append(Shapes((path,), draw, regions, [image.filename]))
    return document
