"""`segcli export checkpoint`: write a model for use elsewhere."""

import math
import re
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segcli import console
from segcli.errors import UserError

if TYPE_CHECKING:
    from segcli.data import DataSpec
    from segcli.export import Exported

LONGEST_SIDE = 8192
LOW_AGREEMENT = 0.99


class Format(StrEnum):
    onnx = "onnx"
    pt2 = "pt2"
    safetensors = "safetensors"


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
) -> None:
    """Write a model as ONNX, pt2 or weights, and check the file against the checkpoint."""
    fixed_size = None if size is None else _parse_size(size)
    console.starting()

    from segcli import checkpoint
    from segcli.export import export

    loaded = checkpoint.load(model)
    exported = export(loaded, out, format and format.value, fixed_size)
    _print(exported, loaded.spec, fixed_size)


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
    import torch

    from segcli.data.notes import counted

    comparison, images = exported.comparison, exported.samples.images
    batch, sides = ("N", "H×W") if size is None else ("1", "{}×{}".format(*size))
    height, width = images[0].shape[2:]
    error = comparison.logit_error
    size_in_bytes = exported.path.stat().st_size
    # Rounded down, so that 100% means every pixel.
    equal = math.floor(comparison.equal_pixels * 10_000) / 10_000
    rows = {
        "size": f"{size_in_bytes / 1e6:.1f} MB" if size_in_bytes >= 1e6 else f"{size_in_bytes / 1e3:.0f} kB",
        "input": f"image, float32 {batch}×{spec.channels}×{sides}, pixel values as stored",
        "output": f"logits, float32 {batch}×{len(spec.classes)}×{sides}",
        "speed": f"{comparison.seconds * 1000:.1f} ms for 1×{spec.channels}×{height}×{width} "
        f"in {exported.runtime}, on {counted(torch.get_num_threads(), 'CPU thread')}",
        "agreement": f"{equal:.2%} of pixels in {counted(len(images), exported.samples.kind + ' image')}; "
        + (f"logits within {error:.0e} of their range" if error else "logits equal"),
    }
    if exported.format == "safetensors":
        del rows["input"], rows["output"]
    console.result(f"Wrote {exported.path}")
    for label, text in rows.items():
        console.result(f"  {label:<10} {text}")
    if spec.scale != 1 and exported.format == "safetensors":
        console.warn(
            f"This model was trained with data.scale={spec.scale:g}, which weights alone cannot apply. "
            "Resize each image by that factor before you pass it in."
        )
    if equal < LOW_AGREEMENT:
        console.warn(
            "The file computes the same model, but rounding decides near-ties differently in each runtime. "
            "Training with model.encoder_addition=true makes a model less sensitive to them."
        )
