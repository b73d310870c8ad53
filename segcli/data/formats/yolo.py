"""YOLO polygons: a text file for each image, with a class number and an outline on each line."""

import re
import zlib
from collections.abc import Iterator

import numpy as np

from segcli.data.formats import records
from segcli.data.formats.painting import Document, Drawn, Options, Shapes
from segcli.data.formats.records import MalformedError, Shape, Size
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_lines

SIGN = re.compile(r"(?:^|[\r\ufeff])[ \t]*\d+(\.0*)?([ \t,]+[-+.\deE]+){4,}[ \t]*(?=\r|$)", re.MULTILINE)
_ROUNDING = 2e-6  # Fractions are written with six decimals, so a pixel's own may fall just short of it.


def fields_of(line: str) -> list[str]:
    return [] if line.lstrip().startswith("#") else line.replace(",", " ").split()


def draw(record: tuple[str, dict[int, str]], size: Size, how: Decoding) -> Iterator[Drawn]:
    path, names = record
    for number, line in enumerate(read_lines(path), 1):
        if fields := fields_of(line):
            with records.reading(f"{path}, line {number}"):
                yield _object(fields, names, size)


def _object(fields: list[str], names: dict[int, str], size: Size) -> Shape:
    if len(fields) < 5 or len(fields) % 2 == 0:
        raise MalformedError("expected a class, then x and y for each point")
    category, points = float(records.points_of([fields[0], 0])[0, 0]), records.points_of(fields[1:])
    if not category.is_integer() or category < 0 or (names and category not in names):
        raise MalformedError(f"class {category:g} is not in the class table")
    if np.abs(points).max() > 2:
        raise MalformedError("coordinates must be fractions of the image's size, not pixels")
    name = names.get(int(category), f"class {category:g}")
    if len(points) == 2:
        corners = records.box_corners(*points[0] - points[1] / 2, *points[0] + points[1] / 2)
        return Shape(name, "box", [corners * size[::-1]])
    # Ultralytics cuts coordinates down to whole pixels, and fills them with their outline.
    return Shape(name, "polygon", [np.floor((points + _ROUNDING) * size[::-1])], traced=True)


def read(path: str, options: Options) -> Document:
    settings = str(zlib.crc32(ascii(options.names).encode()))
    return Document([Shapes((path,), draw, (path, options.names), settings=settings)], is_complete=True)
