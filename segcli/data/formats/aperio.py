"""The XML of Aperio ImageScope: layers of regions, for one image."""

import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np

from segcli.data.formats import records
from segcli.data.formats.painting import Document, Options, one_image
from segcli.data.formats.records import MalformedError, Shape, geometry

SIGN = re.compile(r"<Annotations\b[^>]*(MicronsPerPixel|>\s*<Annotation\s[^>]*\bId=)")
_POLYGON, _RECTANGLE, _ELLIPSE, _ARROW, _RULER = range(5)


def _class_name(layer: Element) -> str | None:
    """Its own name, or that of its attribute, as in MoNuSAC. ImageScope's own is a description."""
    titles = (attribute.get("Name") for attribute in layer.iterfind("Attributes/Attribute"))
    return layer.get("Name") or next((title for title in titles if title != "Description"), None)


def draw(path: str, *_: object) -> Iterator[Shape]:
    for layer in records.read_xml(path).iterfind("Annotation"):
        shapes, holes = [], []
        for element in layer.iterfind("Regions/Region"):
            region = geometry(element.attrib, Type=_POLYGON, NegativeROA=0, Text="")
            points = records.points_of([(v.get("X"), v.get("Y")) for v in element.iterfind("Vertices/*")])
            if region.Type > _RULER:
                raise MalformedError(f"unknown region Type {region.Type}")
            if region.Type in (_ARROW, _RULER) or not len(points):
                continue
            low, high = points.min(0), points.max(0)
            if region.Type == _ELLIPSE:  # It is given by the corners of its box.
                points = records.ellipse(*(low + high) / 2, *(high - low) / 2)
            elif region.Type == _RECTANGLE and len(points) == 2:
                points = records.box_corners(*low, *high)
            named = {"class": _class_name(layer), "layer": f"layer {layer.get('Id')}", "text": region.Text}
            if region.NegativeROA:
                holes.append(points)
            else:
                attributes = {key: value for key, value in named.items() if value}
                shapes.append(Shape("", "polygon", [points], attributes=attributes))
        boxes = np.reshape([(hole.min(0), hole.max(0)) for hole in holes], (-1, 2, 2))
        for shape in shapes:
            # A region that is drawn inside a hole is an island.
            low, high = shape.outlines[0].min(0), shape.outlines[0].max(0)
            touches = ((boxes[:, 0] < high) & (boxes[:, 1] > low)).all(1)
            surrounds = ((boxes[:, 0] < low) & (boxes[:, 1] > high)).all(1)
            shape.holes = [holes[index] for index in np.flatnonzero(touches & ~surrounds)]
            yield shape


def read(path: str, options: Options) -> Document:
    return one_image(draw, path, options, attributes=[shape.attributes for shape in draw(path)])
