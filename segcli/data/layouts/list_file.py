"""The rows of a CSV file that is given as --data, as editors and spreadsheets save it."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from segcli.data.classes.tables import clean_name, parse_integer
from segcli.data.formats.csv_table import read_table, squeezed
from segcli.data.layouts.words import SPLIT_WORDS
from segcli.errors import UserError

COLUMNS = ("image", "labels", "split", "group", "class", "entry", "page", "block", "folder")
SEPARATOR = "|"
BACKGROUND = "background"
"""In place of a file, for an image that shows no object."""
MARK = "segcli list "
_SYNONYMS = {"images": "image", "label": "labels", "mask": "labels", "masks": "labels"}
_FORMULA = "[=+\\-@\t\r']"


@dataclass
class ListRow:
    where: str
    images: tuple[str, ...]
    labels: tuple[str, ...]
    is_background: bool
    split: str | None
    group: str
    classes: tuple[str, ...]
    entry: str
    page: int | None
    block: str
    folder: str
    """The data's own, which holds its class table."""


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula."""
    return "'" + cell if re.match(_FORMULA, cell) else cell


def _columns(titles: Iterable[str]) -> list[str]:
    words = (re.sub("(path|file)$", "", squeezed(title)) for title in titles)
    return [_SYNONYMS.get(word, word) for word in words]


def read_rows(path: Path) -> list[ListRow]:
    titles, table = read_table(str(path), lambda titles: {"image", "labels"} <= set(_columns(titles)))
    if not (titles := _columns(titles)):
        raise UserError(f"{path}: not a list of images. Its first line must be image,labels,split,group.")
    for place, title in enumerate(titles):
        # Under another title, such as `set`, the test images must not train either.
        words = {cells[place].lower() for cells in table.values()} - {""}
        if "split" not in titles and title not in COLUMNS and not words.isdisjoint(SPLIT_WORDS):
            titles[place] = "split"
    if twice := [title for title in COLUMNS if titles.count(title) > 1]:
        raise UserError(f"{path}: two columns are called {twice[0]}. Rename one.")
    base, rows = path.parent.resolve(), []
    for where, cells in table.items():
        if any(cells[len(titles) :]):
            raise UserError(f"{where}: has more cells than the header. Quote a cell that holds a delimiter.")
        values = (re.sub(f"^'(?={_FORMULA})", "", cell) for cell in cells)
        rows.append(_row(dict.fromkeys(COLUMNS, "") | dict(zip(titles, values, strict=False)), base, where))
    if not rows:
        raise UserError(f"{path}: lists no image. Add a row for each.")
    # Rows that were added by hand lack it.
    rows[0].folder = next((row.folder for row in rows if row.folder), "")
    return rows


def _row(cells: dict[str, str], base: Path, where: str) -> ListRow:
    def files(cell: str) -> tuple[str, ...]:
        paths = []
        for name in [cell] if os.path.exists(base / cell) else cell.split(SEPARATOR):  # noqa: PTH110
            spellings = (os.path.normpath(base / text) for text in (name, name.strip().replace("\\", "/")))
            if not (path := next(filter(os.path.isfile, spellings), None)):
                raise UserError(
                    f"{where}: there is no file `{name}`. Write a path from the list's folder, or a full one."
                )
            paths.append(path)
        return tuple(paths)

    is_background, split, page = cells["labels"].lower() == BACKGROUND, cells["split"].lower(), cells["page"]
    labels = files(cells["labels"]) if cells["labels"] and not is_background else ()
    classes = tuple(clean_name(name) for name in cells["class"].split(SEPARATOR) if name.strip() and labels)
    classes *= len(labels) if len(classes) == 1 else 1
    if classes and len(classes) != len(labels):
        raise UserError(f"{where}: has {len(classes)} classes for {len(labels)} files. Give each file one.")
    if split and split not in SPLIT_WORDS:
        raise UserError(f"{where}: `{cells['split']}` is no split. Write train, val or test, or nothing.")
    if (number := parse_integer(page or 1)) is None or number < 1:
        raise UserError(f"{where}: `{page}` is no page. Count them from 1.")
    folder = cells["folder"] and os.path.normpath(base / cells["folder"].replace("\\", "/"))
    images, group, place = files(cells["image"]), " ".join(cells["group"].split()), SPLIT_WORDS.get(split)
    part = cells["entry"], number - 1 if page else None, cells["block"]
    return ListRow(where, images, labels, is_background, place, group, classes, *part, folder)
