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
from segcli.errors import UserError
from segcli.startup import quick_start
from segcli.wording import counted

WIDEST_SETTING = 36  # up to here the run's path is folded instead, since a folded number misleads


def compare(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, checkpoints, or folders of runs.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Labelled images. By default, those of training.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="val (the default), test, train or all.")
    ] = None,
) -> None:
    """Rank runs by their mIoU or object F1 on the same images, and say whether they really differ."""
    console.starting()
    with quick_start():
        from segcli.evaluation.intervals import leading
        from segcli.evaluation.several_runs import as_validated, on_the_same_images
        from segcli.training.planning.sweep import rank

    entries = [asdict(entry) for entry in rank(runs)]
    paths = [Path(entry["run"]) for entry in entries]
    try:
        results = on_the_same_images(paths, data, split)
    except UserError as error:
        if data or split or (stored := as_validated(paths)) is None:
            raise
        console.note(f"These are the scores from training, since the runs cannot be scored anew. {error}")
        results = stored
    entries = [entry | result for entry, result in zip(entries, results, strict=True)]
    entries.sort(key=lambda entry: -(entry["scores"][leading(entry["scores"])] or 0))
    if as_json:
        console.json_result(entries)
    else:
        _show(entries)


def _show(entries: list[dict[str, Any]]) -> None:
    from segcli.config.values import as_typed
    from segcli.evaluation.intervals import leading, leading_name, percent
    from segcli.evaluation.scores import percent_range

    first, paths = entries[0], [entry["run"] for entry in entries]
    lead, name = leading(first["scores"]), leading_name(first["scores"], first["partial"])
    images = counted(int(first["scores"]["images"]), "image") if first["scores"]["images"] else "images"
    console.result(f"Split {first['split']}, the same {images} for each run")
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("#", name.replace(" ", "\n"), "95%\ninterval", "step"):
        table.add_column(heading, justify="right", no_wrap=True)
    differences = [
        [f"{key}={as_typed(value)}" for key, value in entry["settings"].items()] for entry in entries
    ]
    heading = "settings that differ"
    longest = max(map(len, chain([heading], *differences)))
    table.add_column(heading, overflow="fold", width=min(longest, WIDEST_SETTING))
    table.add_column("run", overflow="fold")
    # A path that is folded into a narrow column cannot be read or copied.
    folders = {Path(path).parent for path in paths}
    if shared := len(paths) > 1 and len(folders) == 1 and folders != {Path()}:
        console.result(f"In {folders.pop()}")
    console.result("")
    for place, (entry, settings) in enumerate(zip(entries, differences, strict=True), 1):
        scores, run = entry["scores"], entry["run"]
        low, high = scores[f"{lead}_low"], scores[f"{lead}_high"]
        interval = "n/a" if low is None else percent_range([low, high])
        cells = [place, percent(scores[lead]), interval, entry["step"], " ".join(settings)]
        cells.append(Path(run).name if shared else run)
        table.add_row(*(Text(console.printable(str(cell))) for cell in cells))
    console.stdout.print(table)
    console.result("")
    for place, entry in enumerate(entries, 1):
        if entry["difference"]:
            console.result(f"#{place} against #1: {_verdict(entry['difference'])}")
    if any(entry["difference"] and entry["difference"]["real"] for entry in entries):
        console.result("A real difference is between these models. Another training seed may move it.")
    for place, entry in enumerate(entries, 1):
        for remark in entry["remarks"]:
            console.result(f"#{place}: {remark}")


def _verdict(difference: dict[str, Any]) -> str:
    from segcli.evaluation.intervals import MIN_PAIRED_IMAGES, leading

    text = f"{100 * difference[leading(difference)]:+.1f} points"
    if interval := difference["interval"]:
        text += f" (paired 95% interval {100 * interval[0]:+.1f} to {100 * interval[1]:+.1f})"
    if difference["images"] < MIN_PAIRED_IMAGES:
        return f"{text}. Too few images to tell that from chance."
    return f"{text}. That {'is real' if difference['real'] else 'may be chance'}."
