"""Run lengths in a CSV file, as Kaggle's competitions give them: a start and a length for each run."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from segcli.config.data import DataConfig
from segcli.data import painting
from segcli.data.decoding import Decoding
from segcli.data.labels.tables import clean_name, parse_integer
from segcli.data.pairing.finding import Finding, Pair
from segcli.data.pairing.tree import Tree, parts_of
from segcli.data.pairing.words import split_of
from segcli.data.textfiles import head, lines_of, read_lines
from segcli.errors import UserError

_RUNS = ("encodedpixels", "rle", "rlemask", "encoding", "segmentation", "annotation")
_IMAGES = ("imageid", "image", "img", "filename", "file", "imagename", "id", "imageidclassid", "imagelabel")
_CLASSES = ("classid", "class", "classname", "label", "category", "categoryid", "celltype", "organ")
_NAME_AND_CLASS = re.compile(r"(.+\.(?:jpe?g|png|tiff?|bmp))_(.+)", re.IGNORECASE)
_MOST_TITLES = 5


def draw(
    record: tuple[str, list[tuple[str, str]]], size: painting.Size, how: Decoding
) -> Iterator[painting.Patch]:
    order, objects = record
    other = "rows" if order == "columns" else "columns"
    for name, text in objects:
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


def _header(lines: list[str]) -> tuple[int, str, list[int | None]] | None:
    """The header's line, the delimiter, and the columns of the image, the runs and the class."""
    for number, line in enumerate(lines[: _MOST_TITLES + 1]):
        for delimiter in ",;\t|":
            words = [re.sub(r"[\W_]", "", cell).lower() for cell in line.split(delimiter)]
            columns = [
                next((words.index(h) for h in kind if h in words), None)
                for kind in (_IMAGES, _RUNS, _CLASSES)
            ]
            if None not in columns[:2]:
                return number, delimiter, columns
    return None


def is_table_of_runs(start: str) -> bool:
    return _header(lines_of(start)) is not None


def _objects(path: str) -> dict[str, list[tuple[str, str]]]:
    lines = read_lines(path)
    first, delimiter, columns = _header(lines) or (len(lines), ",", [])
    objects: dict[str, list[tuple[str, str]]] = defaultdict(list)
    csv.field_size_limit(2**31 - 1)
    reader = csv.reader(lines[first + 1 :], delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        if (
            not any(map(str.strip, cells))
            or cells[0].startswith("#")
            or _header([delimiter.join(cells)[:1000]])
        ):
            continue
        image, runs, name = ("" if n is None else "".join(cells[n : n + 1]).strip() for n in columns)
        if joined := _NAME_AND_CLASS.fullmatch(image):
            image, name = joined.groups()
        runs = "" if runs.lower() in ("-1", "nan", "na") else runs
        if (
            not image
            or not re.fullmatch(r"(?:\d++ ++\d++ *+)*+", runs)
            or (runs and columns[2] is not None and not name)
        ):
            raise UserError(
                f"{path}, line {first + 1 + reader.line_num}: expected an image, its class if there is such "
                "a "
                "column, and a start and a length for each run. Mend or remove that line."
            )
        name = name if (number := parse_integer(name)) is None else f"class {number}"
        objects[image] += [(clean_name(name or "object"), runs)] * bool(runs)
    return objects


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    for file in tree.annotation_files(".csv", ".tsv"):
        if "submission" in tree.files[file][1].lower() or not is_table_of_runs(head(tree.path(file))):
            continue
        for written, objects in _objects(tree.path(file)).items():
            if (image := tree.locate(written, file)) is None:
                finding.orphans.append(written)
                continue
            labels = painting.Shapes(
                (tree.path(file),), draw, (config.run_order, objects), written, config.run_order
            )
            finding.pairs.append(Pair(image, labels, split_of(file) or split_of(parts_of(image)[0])))
        finding.notes.guesses.append(
            f"The runs in {file} count from 1, and follow the {config.run_order} (data.run_order)."
        )
    return finding
