"""CSV files in which users' text stays text."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from segcli.console import printable
from segcli.files import atomic_write

FORMULA_STARTS = ("=", "+", "-", "@")

Row = Iterable[str | float]


def csv_text(rows: Iterable[Row]) -> str:
    text = io.StringIO()
    # Quoting all text keeps a name whole where the spreadsheet also splits at semicolons.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Row]) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(csv_text([header, *rows]), encoding="utf-8", newline="")


def _cell(value: str | float | None) -> str | float:
    if value is None:
        return ""
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
    if isinstance(value, int):
        return int(value)
    # Six decimals would leave nothing of a small area in a large unit.
    return "" if not math.isfinite(value) else round(value, 6) if abs(value) >= 1 else float(f"{value:.6g}")
