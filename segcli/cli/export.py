"""`segcli export checkpoint`: write a model for use elsewhere."""

import math
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segcli import console
from segcli.cli.tables import print_table
from segcli.errors import UserError
from segcli.startup import quick_start
from segcli.wording import counted

if TYPE_CHECKING:
    from segcli.data import DataSpec
    from segcli.export import Exported
    from segcli.export.int8 import Report

LONGEST_SIDE = 8192


class Format(StrEnum):
    onnx = "onnx"
    pt2 = "pt2"
    safetensors = "safetensors"


class Output(StrEnum):
    logits = "logits"
    mask = "mask"


def export_checkpoint(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run folder or a checkpoint file.")],
    format: Annotated[
        Format | None, typer.Option(help="By default, the one that --out ends in, or else onnx.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="By default, a file beside the checkpoint.")
    ] = None,
    size: Annotated[
        str | None,
        typer.Option(
            metavar="HEIGHTxWIDTH",
            help="Fix the input to one image of this size, such as 360x480. By default, any batch and size.",
        ),
    ] = None,
    output: Annotated[
        Output, typer.Option(help="What an ONNX file gives: a score for each class, or class indices.")
    ] = Output.logits,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise an ONNX file on the run's images, and score it.")
    ] = False,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's labelled images, if they have moved.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the summary.")] = False,
) -> None:
    """Write a model as ONNX, pt2 or weights, and check the file against the checkpoint."""
    fixed_size = None if size is None else _parse_size(size)
    console.starting()

    with quick_start():
        from segcli import checkpoint
        from segcli.export import export

        loaded = checkpoint.load(model)
        exported = export(
            loaded, out, format and format.value, fixed_size, output=output.value, int8=int8, data=data
        )
    if as_json:
        console.json_result(exported.to_json())
    else:
        _print(exported, loaded.spec, fixed_size)
    for warning in exported.warnings:
        console.warn(warning)


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?:[xX×](\d{1,9}))?", text.strip())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if min(height, width) < 1 or max(height, width) > LONGEST_SIDE:
        raise UserError(
            f"--size {text} is not a size. Give the height and the width, each from 1 to {LONGEST_SIDE}, "
            "as in --size 360x480."
        )
    return height, width


def _print(exported: "Exported", spec: "DataSpec", size: tuple[int, int] | None) -> None:

    fields, report, error = exported.to_json(), exported.int8, exported.comparison.logit_error
    batch, sides = ("N", "H×W") if size is None else ("1", "{}×{}".format(*size))
    classes, images = (
        len(spec.classes),
        counted(len(exported.samples.images), f"{fields['checked_on']} image"),
    )
    # Rounded down, so that 100% means every pixel.
    equal = math.floor(fields["agreement"] * 10_000) / 10_000
    rows = {
        "size": _bytes(fields["bytes"]),
        "input": f"image, float32 {batch}×{spec.channels}×{sides}, pixel values as stored",
        "output": f"logits, float32 {batch}×{classes}×{sides}",
        "speed": f"{fields['milliseconds']:.1f} ms for {'×'.join(map(str, fields['timed_shape']))} "
        f"in {exported.runtime}, on {counted(fields['threads'], 'CPU thread')}",
        "agreement": f"{equal:.2%} of pixels in {images}",
    }
    if exported.output == Output.mask:
        rows["output"] = f"mask, {'uint8' if classes <= 256 else 'int32'} {batch}×{sides}, class indices"
    if spec.instances:
        rows["output"] += f"; objects, float32 {batch}×4×{sides}"
    if report:
        rows["size"] += f" (float: {_bytes(report.float_bytes)})"
        rows["speed"] += f" (float: {report.float_seconds * 1000:.1f} ms)"
    else:
        rows["agreement"] += f"; logits within {error:.0e} of their range" if error else "; logits equal"
    if exported.format == "safetensors":
        del rows["input"], rows["output"]
    console.result(f"Wrote {exported.path}")
    for label, text in rows.items():
        console.result(f"  {label:<10} {text}")
    if report:
        _print_scores(report)


def _print_scores(report: "Report") -> None:
    from segcli.evaluation.scores import percent

    console.result(f"\nint8 gives the float model's class to {percent(report.agreement)}% of the pixels.")
    if report.scores is None:
        console.result("There are no scores, since the model has learnt from every labelled image.")
        return
    console.result(f"IoU in percent, on {counted(len(report.scores[0].images), 'image')} of {report.split}\n")
    rows = [
        (
            name,
            percent(before),
            percent(after),
            "" if math.isnan(after - before) else f"{float(percent(after)) - float(percent(before)):+z.1f}",
        )
        for name, before, after in report.rows()
    ]
    print_table(("Class", "float", "int8", "Change"), rows)
    if report.object_f1:
        console.result("\nObject F1 {} in float, and {} in int8".format(*map(percent, report.object_f1)))


def _bytes(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB"
