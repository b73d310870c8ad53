"""`segcli eval`."""

import math
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segcli import console
from segcli.cli.predict import (
    OBJECTS_PANEL,
    Flip,
    MinArea,
    PixelSize,
    Scales,
    SplitTouching,
    Tile,
    parse_scales,
)
from segcli.cli.tables import print_table
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.startup import quick_start
from segcli.wording import counted

if TYPE_CHECKING:
    from segcli.evaluation.job import Outcome
    from segcli.evaluation.objects import ObjectScores


# What the start of each kind of file holds when segcli wrote it.
_CSV_SIGNATURE, _REPORT_SIGNATURE = b'"image","pixels","loss"', b'<meta name="generator" content="segcli">'

MatchIou = Annotated[
    float | None,
    typer.Option(
        metavar="IOU",
        help="The overlap at which an object counts as found: 0.5 for instances, else 0.25.",
        rich_help_panel=OBJECTS_PANEL,
    ),
]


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
    objects: Annotated[
        bool, typer.Option("--objects", help="Count found, missed and false objects too.")
    ] = False,
    pixel_size: PixelSize = None,
    min_area: MinArea = None,
    split_touching: SplitTouching = False,
    match_iou: MatchIou = None,
    tile: Tile = None,
    flip: Flip = False,
    scales: Scales = "1",
) -> None:
    """Score a model, or masks that any tool predicted, on labelled images."""
    console.starting()
    with quick_start():
        from segcli.evaluation import job
        from segcli.prediction import Options

    per_image = checked_output("--per-image", per_image, ".csv", _CSV_SIGNATURE)
    report = checked_output("--report", report, ".html", _REPORT_SIGNATURE)
    options = Options(tile, flip, parse_scales(scales))
    matching = job.matching_for(objects, pixel_size, min_area, split_touching, match_iou)
    outcome = job.run(
        job.Request(expand_home(model), data, split, overrides or [], options, mask_values.value, matching)
    )
    if not as_json:
        _show(outcome)
    if per_image is not None:
        job.write_image_scores(per_image, outcome.evaluation)
        console.note(f"Wrote {per_image}")
    if report is not None:
        _write_report(report, expand_home(model), outcome)
        console.note(f"Wrote {report}")
    if as_json:
        console.json_result(outcome.to_json())


def checked_output(flag: str, path: Path | None, suffix: str, signature: bytes) -> Path | None:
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
    if not _replaceable(path, signature):
        raise UserError(f"{path} exists and is not an earlier result of {flag}. Choose another name.")
    return path


def _replaceable(path: Path, signature: bytes) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return not start or signature in start


def _show(outcome: "Outcome") -> None:
    selection, objects = outcome.selection, outcome.objects
    console.result(f"Split {selection.name}, {counted(len(selection.split), 'image')}, in percent")
    for remark in selection.remarks():
        console.result(remark)
    leads = objects is not None and selection.split.spec.instances
    if objects and leads:
        _print_objects(objects)
    _print_pixels(outcome)
    if objects and not leads:
        _print_objects(objects)


def _print_pixels(outcome: "Outcome") -> None:
    from segcli.evaluation.intervals import percent

    evaluation = outcome.evaluation
    console.result(f"\n{evaluation.score}\n")
    scores = ("iou", "accuracy", "precision", "dice")
    print_table(
        ("Class", "IoU", "Recall", "Precision", "Dice", "Pixels"),
        (
            (title, *(percent(row[score]) for score in scores), row["pixels"])
            for title, row in zip(outcome.selection.split.spec.titles, evaluation.class_rows(), strict=True)
        ),
    )

    console.result(f"\nPixel accuracy  {percent(evaluation.pixel_accuracy):>5}")
    console.result(f"Class accuracy  {percent(evaluation.mean_accuracy):>5}  (the mean of the recalls)")
    if math.isfinite(evaluation.boundary_f1):
        console.result(f"Boundary F1     {percent(evaluation.boundary_f1):>5}")
    if math.isfinite(error := evaluation.confidence.error):
        console.result(f"Calibration     {percent(error):>5}  (the mean gap between confidence and accuracy)")
    if math.isfinite(evaluation.loss):
        console.result(f"Loss            {evaluation.loss:.3f}")
    if evaluation.strokes:
        console.result("\nThese scores cover drawn pixels only. Whole masks score lower.")


def _print_objects(scores: "ObjectScores") -> None:
    from segcli.report.object_tables import object_tables

    if not (rows := scores.rows()):
        console.result("\nNeither the labels nor the prediction hold any object.")
        return
    console.result(f"\n{scores.score}")
    for table in object_tables(rows, scores.min_iou):
        console.result(f"\n{table.title}. {table.note}".rstrip() + "\n")
        print_table(table.headings, table.rows)


def _write_report(path: Path, model: Path, outcome: "Outcome") -> None:
    from segcli.report import read_history, render_examples, render_misses, write_report

    evaluation, split = outcome.evaluation, outcome.selection.split
    run = model if model.is_dir() else model.parent
    write_report(
        path,
        spec=split.spec,
        settings={"source": str(model), **outcome.settings},
        history=[] if outcome.step is None else read_history(run / "metrics.jsonl"),
        evaluation=evaluation,
        examples=render_examples(evaluation, split, split.spec, outcome.predict),
        objects=outcome.objects,
        misses=render_misses(outcome.objects) if outcome.objects else [],
        title=f"Evaluation of {model.resolve().name}",
        split=outcome.selection.name,
        remarks=outcome.selection.remarks(),
        step=outcome.step,
    )
