"""Tables in the terminal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from segcli import console


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column holds names, and is the only one that folds: a folded number would mislead."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(headings[0], overflow="fold")
    for heading in headings[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(
            *(Text(f"{cell:,}" if isinstance(cell, int) else console.printable(str(cell))) for cell in row)
        )
    console.stdout.print(table)


def print_ranking(images: Iterable[Mapping[str, Any]]) -> None:
    """Two lines for each, since a table would fold a long path, which could then not be copied."""
    for rank, row in enumerate(images, 1):
        frame = f", frame {row['frame']}" if row.get("frame") else ""
        console.result(f"{rank:>3}  {row['image']}{frame}\n     {row['score']:.2f}  {row['reason']}")
