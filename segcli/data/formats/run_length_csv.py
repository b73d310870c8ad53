"""Run lengths in a CSV file, as Kaggle's competitions give them: a start and a length for each run."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from segcli.data.classes.tables import parse_integer
from segcli.data.formats import attributes, records, remarks
from segcli.data.formats.attributes import squeezed
from segcli.data.formats.painting import Document, Drawn, Entry, Options, Shapes
from segcli.data.formats.records import MalformedError, Size
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import lines_of, read_lines
from segcli.errors import UserError

_RUNS = ("encodedpixels", "rle", "rlemask", "encoding", "segmentation", "annotation")
_IMAGES = ("imageid", "image", "img", "filename", "file", "imagename", "id", "imageidclassid", "imagelabel")
CLASS_TITLES = ("classid", "categoryid", "celltype", "organ")
_NAME_AND_CLASS = re.compile(r"(.+\.(?:jpe?g|png|tiff?|bmp))_(.+)", re.IGNORECASE)
_PAIRS_OF_NUMBERS = re.compile(r"(?:[0-9]{1,18}+ ++[0-9]{1,18}+(?: ++|$))*+")
_MAX_TITLE_LINES = 5


class _Object(NamedTuple):
    runs: str
    cells: dict[str, str]
    """The other columns, of which one may name its class."""
    height: str
    width: str


def draw(record: tuple[str, list[_Object]], size: Size, how: Decoding) -> Iterator[Drawn]:
    order, objects = record
    other, area = "rows" if order == "columns" else "columns", size[0] * size[1]
    for item in objects:
        records.check_stated_size(item.height, item.width, size)
        starts, lengths = np.array(item.runs.split(), np.int64).reshape(-1, 2).T
        if ((starts < 1) | (lengths > area) | (starts - 1 > area - lengths)).any():
            raise MalformedError("a run lies outside the image, whose pixels count from 1")
        steps = np.zeros(area + 1, np.int32)
        np.add.at(steps, starts - 1, 1)
        np.add.at(steps, starts - 1 + lengths, -1)
        flat = steps.cumsum(dtype=np.int32)[:-1] > 0
        lines = {"columns": flat.reshape(size[::-1]), "rows": flat.reshape(size)}
        patch = records.cropped("", lines[order].T if order == "columns" else lines[order])
        patch.attributes = item.cells
        # In the right order, each run lies beside the one before it.
        touching = {key: np.count_nonzero(grid[1:] & grid[:-1]) for key, grid in lines.items()}
        if touching[other] > 2 * touching[order] + 8:
            patch.remark = remarks.RUN_ORDER[other]
        yield patch


def _header(lines: list[str]) -> tuple[int, str, int, int] | None:
    """The header's line, the delimiter, and the columns of the image and of the runs."""
    for number, line in enumerate(lines[: _MAX_TITLE_LINES + 1]):
        for delimiter in ",;\t|":
            words = [squeezed(cell) for cell in line.split(delimiter)]
            images, runs = ([words.index(h) for h in kind if h in words] for kind in (_IMAGES, _RUNS))
            if images and runs:
                return number, delimiter, images[0], runs[0]
    return None


def is_table_of_runs(start: str) -> bool:
    return _header(lines_of(start)) is not None


def read(path: str, options: Options) -> Document:
    lines, document = read_lines(path), Document(is_complete=True)
    if (header := _header(lines)) is None:
        return document
    first, delimiter, *columns = header
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    others = {title.strip(): n for n, title in enumerate(next(reader)) if n not in columns and title.strip()}
    titles = {re.sub("^(img|image)", "", squeezed(title)): title for title in others}
    # Beside an x, they are the sides of the object's box.
    sides = [others.pop(titles[s]) if s in titles and "x" not in titles else -1 for s in ("height", "width")]
    required = [
        n for title, n in others.items() if squeezed(title) in (*attributes.CLASS_TITLES, *CLASS_TITLES)
    ]
    objects: dict[str, list[_Object]] = {}
    for cells in reader:
        line = delimiter.join(cells)
        if not any(map(str.strip, cells)) or line.startswith("#") or _header([line[:1000]]):
            continue
        cell = defaultdict(str, enumerate(map(str.strip, cells)))
        image, runs = cell[columns[0]], cell[columns[1]]
        named = {title: cell[column] for title, column in others.items()}
        if joined := _NAME_AND_CLASS.fullmatch(image):
            image, named["class"] = joined.groups()
        runs = "" if runs.lower() in ("-1", "nan", "na") else runs
        lacks_class = runs and required and not any(cell[column] for column in required)
        if not image or not _PAIRS_OF_NUMBERS.fullmatch(runs) or lacks_class:
            raise UserError(
                f"{path}, line {first + reader.line_num}: expected an image, its class if there is such a "
                "column, and a start and a length for each run. Mend or remove that line."
            )
        listed = objects.setdefault(image, [])
        if runs:
            document.attributes.append(named)
            names = {k: v if (n := parse_integer(v)) is None else f"class {n}" for k, v in named.items()}
            listed.append(_Object(runs, names, cell[sides[0]], cell[sides[1]]))
    for image, listed in objects.items():
        labels = Shapes((path,), draw, (options.run_order, listed), image, options.run_order)
        document.entries.append(Entry(labels, [image]))
    document.guesses.append(f"Runs count from 1, and follow the {options.run_order} (data.run_order).")
    return document
