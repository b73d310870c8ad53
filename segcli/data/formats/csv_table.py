"""Reads a CSV file with a header, whatever its delimiter and the titles above it."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from segcli.data.io.text import read_text

IsHeader = Callable[[set[str]], object]
"""Tells from a line's squeezed cells whether it is the header."""
_MAX_TITLE_LINES = 20


def squeezed(title: str) -> str:
    """The same for ClassName, class_name and "Class name"."""
    return re.sub(r"[\W_]", "", title).lower()


def find_header(text: str, is_header: IsHeader) -> tuple[int, str] | None:
    """Its line, from 0, and its delimiter."""
    for number, line in enumerate(islice(io.StringIO(text, newline=None), _MAX_TITLE_LINES)):
        for delimiter in ",;\t|":
            if is_header(set(map(squeezed, line[:4096].split(delimiter)))):
                return number, delimiter
    return None


def read_table(path: str, is_header: IsHeader) -> tuple[list[str], dict[str, list[str]]]:
    """The titles, and each row's cells under its place in the file. Both are empty without a header."""
    text = read_text(path).rstrip("\x1a")
    if not (header := find_header(text, is_header)):
        return [], {}
    csv.field_size_limit(2**31 - 1)
    lines = islice(io.StringIO(text, newline=None), header[0], None)
    reader = csv.reader(lines, delimiter=header[1], skipinitialspace=True)
    titles, rows = _trimmed(next(reader)), {}
    for cells in map(_trimmed, reader):
        is_comment = "".join(cells[:1]).startswith("#") and not os.path.lexists(Path(path).parent / cells[0])
        if any(cells) and cells != titles and not is_comment:
            rows[f"{path}, line {header[0] + reader.line_num}"] = cells + [""] * (len(titles) - len(cells))
    return titles, rows


def _trimmed(cells: Iterable[str]) -> list[str]:
    return [cell.strip("\ufeff\u200b\xa0\t\n ") for cell in cells]
