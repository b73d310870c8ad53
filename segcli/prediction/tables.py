"""CSV files in which users' text stays text."""

import csv
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from segcli.console import printable
from segcli.files import atomic_write

FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    with atomic_write(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as file:
        # Quoting all text keeps a name whole where the spreadsheet also splits at semicolons.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, header))
        writer.writerows(map(_cell, row) for row in rows)


def has_header(path: Path, header: Sequence[str]) -> bool:
    """Whether the file starts as `write_csv` starts it."""
    expected = ",".join(f'"{name}"' for name in header).encode()
    try:
        with path.open("rb") as file:
            return file.readline(len(expected) + 2).rstrip() == expected
    except OSError:
        return False


def _cell(value: str | float) -> str | float:
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
    return round(value, 6) if math.isfinite(value) else ""
