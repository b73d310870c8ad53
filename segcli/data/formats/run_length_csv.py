"""Run lengths in a CSV file, as Kaggle's competitions give them: a start and a length for each run."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.tables import clean_name, parse_integer
from segcli.data.formats import painting
from segcli.data.formats.attributes import class_attribute, squeezed
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import head, lines_of, read_lines
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import split_of
from segcli.data.notes import Notes
from segcli.errors import UserError

_RUNS = ("encodedpixels", "rle", "rlemask", "encoding", "segmentation", "annotation")
_IMAGES = ("imageid", "image", "img", "filename", "file", "imagename", "id", "imageidclassid", "imagelabel")
_CLASSES = ("classid", "categoryid", "celltype", "organ")
_NAME_AND_CLASS = re.compile(r"(.+\.(?:jpe?g|png|tiff?|bmp))_(.+)", re.IGNORECASE)
_PAIRS_OF_NUMBERS = re.compile(r"(?:\d++ ++\d++ *+)*+")
_MOST_TITLES = 5
Runs = tuple[str, str, str, str]
"""An object's class and runs, and its image's height and width if they are stated."""


def draw(record: tuple[str, list[Runs]], size: painting.Size, how: Decoding) -> Iterator[painting.Patch]:
    order, objects = record
    other = "rows" if order == "columns" else "columns"
    for name, text, height, width in objects:
        painting.check_stated_size(height, width, size)
        starts, lengths = np.array(text.split(), np.int64).reshape(-1, 2).T
        area = size[0] * size[1]
        if ((starts < 1) | (lengths < 0) | (lengths > area) | (starts - 1 > area - lengths)).any():
            raise ValueError("a run lies outside the image, whose pixels count from 1")
        steps = np.zeros(area + 1, np.int32)
        np.add.at(steps, starts - 1, 1)
        np.add.at(steps, starts - 1 + lengths, -1)
        flat = steps.cumsum(dtype=np.int32)[:-1] > 0
        lines = {"columns": flat.reshape(size[::-1]), "rows": flat.reshape(size)}
        patch = painting.cropped(name, lines[order].T if order == "columns" else lines[order])
        # In the right order, each run lies beside the one before it.
        touching = {key: np.count_nonzero(grid[1:] & grid[:-1]) for key, grid in lines.items()}
        if touching[other] > 2 * touching[order] + 8:
            patch.remark = (
                f"Runs form whole objects only if they follow the {other}, which data.run_order={other} sets"
            )
        yield patch


def _header(lines: list[str]) -> tuple[int, str, int, int] | None:
    """The header's line, the delimiter, and the columns of the image and of the runs."""
    for number, line in enumerate(lines[: _MOST_TITLES + 1]):
        for delimiter in ",;\t|":
            words = [squeezed(cell) for cell in line.split(delimiter)]
            images, runs = ([words.index(h) for h in kind if h in words] for kind in (_IMAGES, _RUNS))
            if images and runs:
                return number, delimiter, images[0], runs[0]
    return None


def is_table_of_runs(start: str) -> bool:
    return _header(lines_of(start)) is not None


def _objects(path: str, class_from: str, notes: Notes) -> dict[str, list[Runs]]:
    lines = read_lines(path)
    if (header := _header(lines)) is None:
        return {}
    first, delimiter, *columns = header
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    others = {title.strip(): n for n, title in enumerate(next(reader)) if n not in columns and title.strip()}
    titles = {re.sub("^(img|image)", "", squeezed(title)): title for title in others}
    # Beside an x, they are the sides of the object's box.
    sides = [others.pop(titles[s]) if s in titles and "x" not in titles else -1 for s in ("height", "width")]
    attribute = class_attribute([others], class_from, path, notes, _CLASSES)
    objects: dict[str, list[Runs]] = defaultdict(list)
    for cells in reader:
        line = delimiter.join(cells)
        if not any(map(str.strip, cells)) or line.startswith("#") or _header([line[:1000]]):
            continue
        cell = defaultdict(str, enumerate(map(str.strip, cells)))
        image, runs, name = cell[columns[0]], cell[columns[1]], cell[others[attribute]] if attribute else ""
        if joined := _NAME_AND_CLASS.fullmatch(image):
            image, name = joined.groups()
        runs = "" if runs.lower() in ("-1", "nan", "na") else runs
        if not image or not _PAIRS_OF_NUMBERS.fullmatch(runs) or (runs and attribute and not name):
            raise UserError(
                f"{path}, line {first + reader.line_num}: expected an image, its class if there is such a "
                "column, and a start and a length for each run. Mend or remove that line."
            )
        name = name if (number := parse_integer(name)) is None else f"class {number}"
        objects[image] += (
            [(clean_name(name or "object"), runs, cell[sides[0]], cell[sides[1]])] if runs else []
        )
    return objects


def find(tree: Tree, config: DataConfig) -> Finding:
    finding, settings = Finding(), f"{config.run_order}:{config.class_from}"
    for file in tree.annotation_files(".csv", ".tsv"):
        path = tree.path(file)
        if "submission" in tree.files[file][1].lower() or not is_table_of_runs(head(path)):
            continue
        for written, objects in _objects(path, config.class_from, finding.notes).items():
            labels = painting.Shapes((path,), draw, (config.run_order, objects), written, settings)
            finding.add(tree.locate(written, file), written, labels, split_of(file))
        finding.notes.guesses.append(
            f"The runs in {file} count from 1, and follow the {config.run_order} (data.run_order)."
        )
    return finding
