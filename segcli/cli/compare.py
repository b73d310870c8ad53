"""`segcli compare`."""

import json
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from segcli import console

WIDEST_SETTING = 36  # up to here the run's path is folded instead, since a folded number misleads


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, checkpoints, or folders of runs.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Rank runs by their best validation mIoU, beside the settings in which they differ."""
    from segcli.config.values import as_typed
    from segcli.training.planning.sweep import rank

    entries = rank(runs)
    if as_json:
        print(json.dumps([asdict(entry) for entry in entries], indent=2))
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("#", "mIoU", "accuracy", "step"):
        table.add_column(heading, justify="right", no_wrap=True)
    differences = [[f"{key}={as_typed(value)}" for key, value in entry.settings.items()] for entry in entries]
    heading = "settings that differ"
    longest = max(map(len, chain([heading], *differences)))
    table.add_column(heading, overflow="fold", width=min(longest, WIDEST_SETTING))
    table.add_column("run", overflow="fold")
    for place, (entry, settings) in enumerate(zip(entries, differences, strict=True), 1):
        scores = [entry.scores.get(name) for name in ("mean_iou", "pixel_accuracy")]
        cells = [
            place,
            *("n/a" if s is None else f"{100 * s:.1f}" for s in scores),
            entry.step,
            " ".join(settings),
            entry.run,
        ]
        table.add_row(*(Text(console.printable(str(cell))) for cell in cells))
    console.stdout.print(table)
