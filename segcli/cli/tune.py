"""`segcli tune`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from segcli import console
from segcli.cli.common import command
from segcli.cli.eval import MatchIou
from segcli.cli.predict import MinArea, PixelSize, SplitTouching
from segcli.cli.tables import print_table
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.startup import quick_start


class Level(StrEnum):
    pixel = "pixel"
    object = "object"
    image = "image"


def tune(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run folder or checkpoint.")],
    class_name: Annotated[str, typer.Option("--class", metavar="NAME", help="The class to tune.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The new checkpoint, such as tuned.safetensors.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="data.*, device or backend.")
    ] = None,
    level: Annotated[
        Level, typer.Option(metavar="KIND", help="What is counted: pixel, object or image.")
    ] = Level.pixel,
    recall: Annotated[
        float | None, typer.Option(metavar="0.95", help="The share that must be found.")
    ] = None,
    precision: Annotated[
        float | None, typer.Option(metavar="0.95", help="The share of the findings that must be right.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Labelled images. By default, those of training.")
    ] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="By default, val.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    pixel_size: PixelSize = None,
    min_area: MinArea = None,
    split_touching: SplitTouching = False,
    match_iou: MatchIou = None,
) -> None:
    """Set a class's threshold for a wanted recall or precision, and show what that costs."""
    goals = {name: goal for name, goal in (("recall", recall), ("precision", precision)) if goal is not None}
    if len(goals) != 1:
        raise UserError("Give one goal: either --recall or --precision, such as --recall 0.95.")
    ((score, target),) = goals.items()
    if not 0 < target <= 1:
        raise UserError(f"--{score} is {target:g}. Give a share above 0 and up to 1, such as 0.95.")
    console.starting()
    with quick_start():
        from segcli.evaluation import job, thresholds
        from segcli.evaluation.objects import Matching
        from segcli.prediction import Options

    matching = Matching.parse(pixel_size, min_area, split_touching, match_iou)
    if level is Level.pixel and matching != Matching():
        raise UserError(
            "The options for objects do not apply to pixels. Add --level object or --level image."
        )
    request = job.Request(expand_home(model), data, split, overrides or [], Options())
    result = thresholds.tune(
        request, thresholds.Goal(class_name, level.value, score, target, matching), expand_home(out)
    )
    if as_json:
        console.json_result(result)
    else:
        _show(result, score)
        given = {"--data": data, "--pixel-size": pixel_size, "--min-area": min_area, "--match-iou": match_iou}
        flags = [f"{flag}={value}" for flag, value in given.items() if value is not None]
        flags += ["--split-touching"] * split_touching + (overrides or [])
        console.result("If you have a test split, measure it there:")
        console.result(f"  {command('eval', out, '--split', 'test', '--objects', *flags)}")


def _show(result: dict[str, Any], goal: str) -> None:
    from segcli.evaluation.intervals import describe, percent
    from segcli.evaluation.scores import percent_range
    from segcli.wording import counted

    before, after = result["before"], result["after"]
    console.result(
        f"{result['class']}: the threshold goes from {before['threshold']:.5g} to {after['threshold']:.5g}.\n"
        f"Split {result['split']}, {counted(result['images'], 'image')}, in percent with 95% intervals\n"
    )
    moments = {"before": before, "fitted": after, "expected": result["expected"] or {}}
    rows = [
        (
            f"{level}s, {moment}",
            *(
                cell
                for score in ("recall", "precision")
                for cell in (
                    percent(scores[score]),
                    "" if moment == "fitted" else percent_range(scores[f"{score}_interval"]),
                )
            ),
            scores["missed"],
            scores["false"],
        )
        for level in Level
        for moment, levels in moments.items()
        if (scores := levels.get(level))
    ]
    print_table(("", "Recall", "", "Precision", "", "Missed", "False"), rows)
    console.result("\nThe fitted scores are too good, since these images chose the threshold.")
    if expected := moments["expected"].get(result["level"]):
        name = f"Expected {goal} of {result['level']}s"
        console.result(describe(name, expected[goal], expected[f"{goal}_interval"], result["images"]))
        console.result("That scores each image at the threshold that the others choose.")
    else:
        console.result(f"Only one holds {result['class']}, so what new images will give is unknown.")
    for remark in result["remarks"]:
        console.result(remark)
    console.result(f"\nWrote {result['out']}")
