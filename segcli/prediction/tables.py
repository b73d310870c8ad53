"""CSV files in which users' text stays text, and into which a later run merges its rows."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from segcli.console import printable
from segcli.files import atomic_write
from segcli.prediction.manifest import text_hash

FORMULA_STARTS = ("=", "+", "-", "@")

Row = Iterable[str | float]


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        file.writelines(",".join(map(cell, row)) + "\r\n" for row in [header, *rows])


def cell(value: str | float | None) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if isinstance(value, int):
        return f"{value:d}"
    if value is None or not math.isfinite(value):
        return '""'
    # Six decimals would leave nothing of a small area in a large unit.
    return str(round(value, 6) if abs(value) >= 1 else float(f"{value:.6g}"))


def as_text(value: str) -> str:
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text


@lru_cache(maxsize=1024)
def _quoted(value: str) -> str:
    # Quoting all text keeps a name whole where the spreadsheet also splits at semicolons.
    return '"' + as_text(value).replace('"', '""') + '"'


class Table:
    """A table as it is on disk. Each image's rows keep their own text, whatever the user made of it."""

    def __init__(self, path: Path, label_columns: Sequence[str]) -> None:
        """Raises ValueError if the file is some other table."""
        self.header: list[str] = []
        self.parts: dict[str, list[str]] = defaultdict(list)
        text = path.read_bytes().decode("utf-8-sig") if path.exists() else ""
        self._start, lines, end = "", io.StringIO(text, newline="").readlines(), 0
        reader = csv.reader(lines, strict=True)
        for row in reader:
            written, end = "".join(lines[end : reader.line_num]).rstrip("\r\n"), reader.line_num
            if not self.header:
                self.header, self._start = row, written
                places = [row.index(column) for column in label_columns]
            elif row:
                self.parts["#".join(row[place] for place in places if row[place:])].append(written)

    def hashes(self) -> dict[str, str]:
        return {label: _hash(rows) for label, rows in self.parts.items()}

    def write(
        self, file: IO[str], columns: Sequence[str], new: Iterable[tuple[str, Mapping[str, Any]]]
    ) -> Iterator[tuple[str, str]]:
        """The rows here, then each new label's cells, by column. Gives each new label and its hash."""
        added = [column for column in columns if column not in self.header]
        file.write(",".join([self._start] * bool(self.header) + [*map(cell, added)]) + "\r\n")
        file.writelines(row + "," * len(added) + "\r\n" for rows in self.parts.values() for row in rows)
        for label, cells in new:
            blank = [""] * len(cells["image"])
            rows = [*map(",".join, zip(*(cells.get(key, blank) for key in self.header + added), strict=True))]
            file.writelines(row + "\r\n" for row in rows)
            yield label, _hash(rows)


def _hash(rows: Iterable[str]) -> str:
    """The empty cells that new columns add are no edit."""
    return text_hash("\n".join(row.rstrip(",") for row in rows))
