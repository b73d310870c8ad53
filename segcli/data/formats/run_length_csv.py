"""Run lengths in a CSV file, as Kaggle's competitions give them: a start and a length for each run."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from segcli.data.classes.tables import parse_integer
from segcli.data.formats import attributes, records
from segcli.data.formats.csv_table import find_header, read_table, squeezed
from segcli.data.formats.painting import Document, Drawn, Options, Shapes
from segcli.data.formats.records import MalformedError, Size
from segcli.data.io.decoding import Decoding
from segcli.errors import UserError

_RUNS = ("encodedpixels", "rle", "rlemask", "encoding", "segmentation", "annotation")
_IMAGES = ("imageid", "image", "img", "filename", "file", "imagename", "id", "imageidclassid", "imagelabel")
CLASS_TITLES = ("classid", "categoryid", "celltype", "organ")
_NAME_AND_CLASS = re.compile(r"(.+\.(?:jpe?g|png|tiff?|bmp))_(.+)", re.IGNORECASE)
_PAIRS_OF_NUMBERS = re.compile(r"(?:[0-9]{1,18}+ ++[0-9]{1,18}+(?: ++|$))*+")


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
            patch.remark = records.RUN_ORDER[other]
        yield patch


def _is_header(titles: set[str]) -> bool:
    return not titles.isdisjoint(_IMAGES) and not titles.isdisjoint(_RUNS)


def is_table_of_runs(start: str) -> bool:
    return find_header(start, _is_header) is not None


def read(path: str, options: Options) -> Document:
    titles, rows = read_table(path, _is_header)
    by_word = {squeezed(title): title for title in reversed(titles)}
    image_title, runs_title = (
        next((by_word[w] for w in words if w in by_word), "") for words in (_IMAGES, _RUNS)
    )
    # Beside an x, a height and a width are those of the object's box.
    sides = {re.sub("^(img|image)", "", word): title for word, title in by_word.items() if "x" not in by_word}
    required = [title for word, title in by_word.items() if word in (*attributes.CLASS_TITLES, *CLASS_TITLES)]
    document, objects, faulty = Document(is_complete=True), dict[str, list[_Object]](), []
    for where, cells in rows.items():
        named = {title: cell for title, cell in zip(titles, cells, strict=False) if title}
        image, runs = named.pop(image_title, ""), " ".join(named.pop(runs_title, "").split())
        height, width = (named.pop(sides.get(side, ""), "") for side in ("height", "width"))
        if joined := _NAME_AND_CLASS.fullmatch(image):
            image, named["class"] = joined.groups()
        runs = "" if runs.lower() in ("-1", "nan", "na") else runs
        listed = objects.setdefault(image, [])
        lacks_class = runs and required and not any(map(named.get, required))
        if not image or not _PAIRS_OF_NUMBERS.fullmatch(runs) or lacks_class:
            faulty.append((where, runs))
        elif runs:
            document.attributes.append(named)
            names = {k: v if (n := parse_integer(v)) is None else f"class {n}" for k, v in named.items()}
            listed.append(_Object(runs, names, height, width))
    # Under such a title, other tables hold remarks or paths.
    if faulty and not document.attributes and not any(re.match(r"\W*\d+\W+\d", runs) for _, runs in faulty):
        return Document()
    if faulty:
        raise UserError(
            f"{faulty[0][0]}: expected an image, its class if there is such a column, and a start and a "
            "length for each run. Mend or remove that line."
        )
    for image, listed in objects.items():
        document.entries.append(
            Shapes((path,), draw, (options.run_order, listed), [image], settings=options.run_order)
        )
    document.guesses.append(f"Runs count from 1, and follow the {options.run_order} (data.run_order).")
    return document
