"""`segcli eval`."""

import json
import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Table
from rich.text import Text

from segcli import console
from segcli.cli.predict import Flip, Scales, Tile, parse_scales
from segcli.errors import UserError
from segcli.files import expand_home

if TYPE_CHECKING:
    from segcli.evaluation.job import Outcome


# What the start of each kind of file holds when segcli wrote it.
_SIGNATURES = {".csv": b'"image","pixels","loss"', ".html": b'<meta name="generator" content="segcli">'}


class MaskValues(StrEnum):
    auto = "auto"
    indices = "indices"
    colors = "colors"
    labels = "labels"


def evaluate(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL", help="A run folder, checkpoint, ONNX export or folder of predicted masks."
        ),
    ],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="data.*, loss.*, device or backend.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Labelled images. By default, those of training.")
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="val (the default), test, train or all.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    per_image: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write each image's scores.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report with pictures.")
    ] = None,
    mask_values: Annotated[
        MaskValues,
        typer.Option(
            metavar="KIND", help="What a folder of predicted masks holds: indices, colors or labels."
        ),
    ] = MaskValues.auto,
    tile: Tile = None,
    flip: Flip = False,
    scales: Scales = "1",
) -> None:
    """Score a model, or masks that any tool predicted, on labelled images."""
    from segcli.evaluation import job
    from segcli.prediction import Options

    per_image, report = _output("--per-image", per_image, ".csv"), _output("--report", report, ".html")
    options = Options(tile, flip, parse_scales(scales))
    outcome = job.run(
        job.Request(expand_home(model), data, split, overrides or [], options, mask_values.value)
    )
    if as_json:
        print(json.dumps({"split": outcome.split_name, **outcome.evaluation.to_json()}, allow_nan=False))
    else:
        _print_scores(outcome)
    if per_image is not None:
        job.write_image_scores(per_image, outcome.evaluation)
        console.note(f"Wrote {per_image}")
    if report is not None:
        _write_report(report, expand_home(model), outcome)
        console.note(f"Wrote {report}")


def _output(flag: str, path: Path | None, suffix: str) -> Path | None:
    """The path, checked before the work rather than after it."""
    from segcli.prediction.outputs import require_writable

    if path is None:
        return None
    if path.suffix.lower() != suffix:
        raise UserError(
            f"{flag} takes the name of a {suffix} file, not '{path}'. Try {flag} {flag[2:]}{suffix}."
        )
    path = expand_home(path)
    require_writable(path.parent)
    if not _replaceable(path, _SIGNATURES[suffix]):
        raise UserError(f"{path} exists and is not an earlier result of {flag}. Choose another name.")
    return path


def _replaceable(path: Path, signature: bytes) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return not start or signature in start


def _print_scores(outcome: "Outcome") -> None:
    from segcli.data.notes import counted
    from segcli.evaluation.scores import percent

    evaluation = outcome.evaluation
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Class", overflow="fold")
    for heading in ("IoU", "Accuracy", "Precision", "Dice", "Pixels"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in evaluation.class_rows():
        scores = (percent(row[field]) for field in ("iou", "accuracy", "precision", "dice"))
        table.add_row(Text(console.printable(row["name"])), *scores, f"{row['pixels']:,}")
    console.result(f"Split {outcome.split_name}, {counted(len(evaluation.images), 'image')}, in percent\n")
    console.stdout.print(table)

    interval = evaluation.mean_iou_interval()
    spread = f"  (95% interval {percent(interval[0])} to {percent(interval[1])})" if interval else ""
    console.result(f"\nMean IoU        {percent(evaluation.mean_iou):>5}{spread}")
    console.result(f"Pixel accuracy  {percent(evaluation.pixel_accuracy):>5}")
    console.result(f"Class accuracy  {percent(evaluation.mean_accuracy):>5}")
    console.result(f"Boundary F1     {percent(evaluation.boundary_f1):>5}")
    if math.isfinite(evaluation.loss):
        console.result(f"Loss            {evaluation.loss:.3f}")


def _write_report(path: Path, model: Path, outcome: "Outcome") -> None:
    from segcli.report import read_history, render_examples, write_report

    evaluation, spec = outcome.evaluation, outcome.split.spec
    run = model if model.is_dir() else model.parent
    write_report(
        path,
        spec=spec,
        settings={"source": str(model), **outcome.settings},
        history=[] if outcome.step is None else read_history(run / "metrics.jsonl"),
        evaluation=evaluation,
        examples=render_examples(evaluation, outcome.split, spec, outcome.predict),
        title=f"Evaluation of {model.resolve().name}",
        split=outcome.split_name,
        step=outcome.step,
    )
