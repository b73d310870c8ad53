"""`segcli predict`, and the prediction options that `segcli eval` shares."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from segcli import console
from segcli.errors import JobError, UserError
from segcli.files import expand_home

_HOW, _EXTRAS = "How to predict", "Extra files, each in its own sub-folder"

Tile = Annotated[
    int | None,
    typer.Option(
        metavar="PIXELS",
        help="The side of a tile; 0 never tiles. By default, large images are tiled to fit in memory.",
        rich_help_panel=_HOW,
    ),
]
Flip = Annotated[bool, typer.Option("--flip", help="Average with the mirror image.", rich_help_panel=_HOW)]
Scales = Annotated[
    str, typer.Option(metavar="LIST", help="Average over sizes, such as 0.75,1,1.25.", rich_help_panel=_HOW)
]


def parse_scales(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.strip("[]").split(","))
    except ValueError:
        raise UserError(f"--scales is '{text}'. Give numbers between commas, such as 0.75,1,1.25.") from None


def _extra(flag: str, description: str) -> typer.models.OptionInfo:
    return typer.Option(flag, help=description, rich_help_panel=_EXTRAS)


def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run folder, checkpoint or ONNX export.")],
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT", help="Images, folders or quoted globs.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the masks.")],
    overlays: Annotated[bool, _extra("--overlays", "Each image tinted with its classes' colours.")] = False,
    confidence: Annotated[bool, _extra("--confidence", "The top probability, as a grey image.")] = False,
    probabilities: Annotated[bool, _extra("--probabilities", "A K×H×W float32 .npy array.")] = False,
    areas: Annotated[bool, _extra("--areas", "A CSV of each class's pixels in each image.")] = False,
    geotiff: Annotated[bool, _extra("--geotiff", "A GeoTIFF's mask, with its geo-reference.")] = False,
    tile: Tile = None,
    flip: Flip = False,
    scales: Scales = "1",
    device: Annotated[
        str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.", rich_help_panel=_HOW)
    ] = "auto",
    max_pixels: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="Refuse larger images. By default, the limit of training.",
            rich_help_panel=_HOW,
        ),
    ] = None,
) -> None:
    """Write a mask for each image."""
    from segcli.data.notes import counted
    from segcli.prediction import Options, open_model
    from segcli.prediction.destination import Destination
    from segcli.prediction.job import predict_files

    wanted = {
        "overlays": overlays,
        "confidence": confidence,
        "probabilities": probabilities,
        "geotiff": geotiff,
    }
    destination = Destination(expand_home(out), frozenset(kind for kind in wanted if wanted[kind]), areas)
    segmenter = open_model(expand_home(model), device, Options(tile, flip, parse_scales(scales)))
    if max_pixels is not None:
        segmenter = replace(segmenter, spec=replace(segmenter.spec, max_pixels=max_pixels))
    outcome = predict_files(segmenter, inputs, destination)
    if outcome.masks:
        console.result(f"Wrote {counted(outcome.masks, 'mask')} to {out}")
    if failed := outcome.bad_inputs + outcome.out_of_memory:
        failure = JobError if outcome.out_of_memory else UserError
        raise failure(f"{failed} of the {outcome.masks + failed} inputs failed; each is named above.")
