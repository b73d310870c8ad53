"""The VGG Image Annotator's JSON: its export of annotations, or a saved project."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from segcli.data.formats import records
from segcli.data.formats.painting import Document, Drawn, Entry, Options, Shapes
from segcli.data.formats.records import MalformedError, Shape, Size, geometry, parse
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_json

SIGN = re.compile(r'"(_via_settings|_via_img_metadata|shape_attributes|file_attributes)"\s*:')


@dataclass
class _Region:
    shape_attributes: dict[str, Any]
    region_attributes: dict[str, Any] | None = None


@dataclass
class _Image:
    filename: str
    regions: list[_Region] | dict[str, _Region]
    """Version 1 keeps in a dictionary what version 2 keeps in a list."""


@dataclass
class _Path:
    all_points_x: list[float]
    all_points_y: list[float]


@dataclass
class _Rectangle:
    x: float
    y: float
    width: float
    height: float


@dataclass
class _Round:
    cx: float
    cy: float
    r: float = 0
    rx: float = 0
    ry: float = 0
    theta: float = 0


def draw(regions: list[_Region], size: Size, how: Decoding) -> Iterator[Drawn]:
    for region in regions:
        shape = _shape(region.shape_attributes)
        shape.attributes = region.region_attributes or {}
        yield shape


def _shape(fields: dict[str, Any]) -> Shape:
    kind = fields.get("name")
    if kind in ("polygon", "polyline"):
        path = geometry(_Path, fields)
        if len(path.all_points_x) != len(path.all_points_y):
            raise MalformedError("expected an x and a y for each point")
        points = np.stack([path.all_points_x, path.all_points_y], 1)
        return Shape("", "polygon" if kind == "polygon" else "line", [points])
    if kind == "rect":
        box = geometry(_Rectangle, fields)
        return Shape("", "box", [records.box_corners(box.x, box.y, box.x + box.width, box.y + box.height)])
    if kind not in ("point", "circle", "ellipse"):
        raise MalformedError(f"unknown shape {kind}")
    oval = geometry(_Round, fields)
    if kind == "point":
        return Shape("", "points", [[oval.cx, oval.cy]])
    outline = records.ellipse(oval.cx, oval.cy, oval.rx or oval.r, oval.ry or oval.r)
    return Shape("", "polygon", [records.turned(outline, np.degrees(oval.theta))])


def read(path: str, options: Options) -> Document:
    raw, document = parse(dict[str, Any], read_json(path)), Document()
    images = raw.get("_via_img_metadata", raw)
    for image in parse(list[_Image], list(images.values()) if isinstance(images, dict) else images):
        regions = list(image.regions.values()) if isinstance(image.regions, dict) else image.regions
        document.attributes += [region.region_attributes or {} for region in regions]
        document.entries.append(Entry(Shapes((path,), draw, regions, image.filename), [image.filename]))
    return document
