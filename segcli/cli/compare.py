"""`segcli compare`."""

from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from segcli import console
from segcli.errors import JobError, UserError

WIDEST_SETTING = 36  # up to here the run's path is folded instead, since a folded number misleads


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, checkpoints, or folders of runs.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Test the differences on these labelled images.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Test the differences on this split.")
    ] = None,
) -> None:
    """Rank runs by their best validation mIoU, and say whether two really differ."""
    console.starting()
    from segcli.config.values import as_typed
    from segcli.evaluation.scores import percent
    from segcli.training.planning.sweep import rank

    entries = rank(runs)
    paths = [entry.run for entry in entries]
    if as_json:
        paired = _differences(paths, data, split)
        fields = [asdict(entry) | {"difference": paired.get(place)} for place, entry in enumerate(entries, 1)]
        console.json_result(fields)
        return
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("#", "mIoU", "pixel\naccuracy", "step"):
        table.add_column(heading, justify="right", no_wrap=True)
    differences = [[f"{key}={as_typed(value)}" for key, value in entry.settings.items()] for entry in entries]
    heading = "settings that differ"
    longest = max(map(len, chain([heading], *differences)))
    table.add_column(heading, overflow="fold", width=min(longest, WIDEST_SETTING))
    table.add_column("run", overflow="fold")
    # A path that is folded into a narrow column cannot be read or copied.
    folders = {Path(path).parent for path in paths}
    if shared := len(paths) > 1 and len(folders) == 1 and folders != {Path()}:
        console.result(f"In {folders.pop()}\n")
    for place, (entry, settings) in enumerate(zip(entries, differences, strict=True), 1):
        scores = [entry.scores.get(name) for name in ("mean_iou", "pixel_accuracy")]
        cells = [
            place,
            *map(percent, scores),
            entry.step,
            " ".join(settings),
            Path(entry.run).name if shared else entry.run,
        ]
        table.add_row(*(Text(console.printable(str(cell))) for cell in cells))
    console.stdout.print(table)
    for place, difference in _differences(paths, data, split).items():
        console.result(f"\n#{place} against #1: {_verdict(difference)}")


def _differences(runs: list[str], data: Path | None, split: str | None) -> dict[int, dict[str, Any]]:
    """Each run against the first, by its place. That scores them anew, so more than two must be asked for."""
    from segcli.evaluation.several_runs import difference, score

    asked = data is not None or split is not None
    if len(runs) < 2 or (len(runs) > 2 and not asked):
        return {}
    try:
        first, *others = (score(Path(run), data, split) for run in runs)
        return {
            place: {"split": first.split_name, **difference(other.evaluation, first.evaluation)}
            for place, other in enumerate(others, 2)
        }
    except (UserError, JobError) as error:
        message = f"The difference cannot be tested. {error}"
        if asked:
            raise type(error)(message) from None
        console.note(message)
        return {}


def _verdict(difference: dict[str, Any]) -> str:
    from segcli.evaluation.intervals import MIN_PAIRED_IMAGES
    from segcli.wording import counted

    images = f"{counted(difference['images'], 'image')} of {difference['split']}"
    text = f"{100 * difference['mean_iou']:+.1f} points of mIoU on the same {images}"
    if interval := difference["interval"]:
        text += f" (paired 95% interval {100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})"
    if difference["images"] < MIN_PAIRED_IMAGES:
        return f"{text}. That is too few images to tell a real difference from chance."
    if difference["real"]:
        return f"{text}. The difference between these two models is real, though another seed may move it."
    return f"{text}. The difference may be chance."
