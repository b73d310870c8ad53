"""`segcli predict`, and the prediction options that `segcli eval` shares."""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from segcli import console
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.startup import quick_start
from segcli.wording import counted, some

if TYPE_CHECKING:
    from segcli.prediction.job import Outcome

_HOW, _EXTRAS = "How to predict", "Extra files, each in its own sub-folder"
OBJECTS_PANEL = "What counts as an object"
MAX_LISTED = 10
BANDS = "data.bands="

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
PixelSize = Annotated[
    str | None,
    typer.Option(
        metavar="0.5um",
        help="A pixel's side. By default, the file's own calibration.",
        rich_help_panel=OBJECTS_PANEL,
    ),
]
MinArea = Annotated[
    str | None,
    typer.Option(
        metavar="AREA",
        help="Drop smaller objects: 20px, 5um2, or a number in the image's unit.",
        rich_help_panel=OBJECTS_PANEL,
    ),
]
SplitTouching = Annotated[
    bool,
    typer.Option(
        "--split-touching", help="Separate round objects that touch.", rich_help_panel=OBJECTS_PANEL
    ),
]


class Annotations(StrEnum):
    labelme = "labelme"
    coco = "coco"
    geojson = "geojson"
    imagej = "imagej"


def parse_scales(text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.strip("[]").split(","))
    except ValueError:
        raise UserError(f"--scales is '{text}'. Give numbers between commas, such as 0.75,1,1.25.") from None


def _extra(flag: str, description: str) -> typer.models.OptionInfo:
    return typer.Option(flag, help=description, rich_help_panel=_EXTRAS)


def predict(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run folder, checkpoint or ONNX export.")],
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT", help="Images, stacks, videos, folders or quoted globs.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the masks.")],
    overlays: Annotated[
        bool, _extra("--overlays", "Each image with its classes tinted, and any objects numbered.")
    ] = False,
    confidence: Annotated[bool, _extra("--confidence", "The top probability, as a grey image.")] = False,
    probabilities: Annotated[bool, _extra("--probabilities", "A K×H×W float32 .npy array.")] = False,
    areas: Annotated[bool, _extra("--areas", "A CSV of each class's pixels in each image.")] = False,
    geotiff: Annotated[bool, _extra("--geotiff", "A GeoTIFF's mask, with its geo-reference.")] = False,
    objects: Annotated[
        bool, _extra("--objects", "Each object's size and intensity as CSV, and its number as a TIFF.")
    ] = False,
    annotations: Annotated[
        list[Annotations] | None,
        typer.Option(
            metavar="FORM", help="Outlines: labelme, coco, geojson or imagej.", rich_help_panel=_EXTRAS
        ),
    ] = None,
    pixel_size: PixelSize = None,
    min_area: MinArea = None,
    split_touching: SplitTouching = False,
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
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
) -> None:
    """Write a mask for each image, and on request its objects and their outlines."""
    if model.suffix.lower() != ".onnx":
        console.starting()
    with quick_start():
        from segcli.objects import ObjectRules
        from segcli.prediction import Options, open_model
        from segcli.prediction.destination import Destination
        from segcli.prediction.job import predict_files
        from segcli.prediction.predictor import with_bands

        rules = ObjectRules.parse(pixel_size, min_area, split_touching)
        segmenter = open_model(expand_home(model), device, Options(tile, flip, parse_scales(scales)))

    wanted = {
        "overlays": overlays,
        "confidence": confidence,
        "probabilities": probabilities,
        "geotiff": geotiff,
        "areas": areas,
        "objects": objects,
        **{form.value: True for form in annotations or []},
    }
    destination = Destination(expand_home(out), frozenset(kind for kind in wanted if wanted[kind]))
    for setting in (text for text in inputs if text.startswith(BANDS)):
        segmenter = with_bands(segmenter, setting.removeprefix(BANDS))
    inputs = [text for text in inputs if not text.startswith(BANDS)]
    if max_pixels is not None:
        segmenter = replace(segmenter, spec=replace(segmenter.spec, max_pixels=max_pixels))
    outcome = predict_files(segmenter, inputs, destination, rules)
    _warn_of_unfamiliar(outcome)
    if outcome.masks and not as_json:
        console.result(f"Wrote {counted(outcome.masks, 'mask')} to {out}")
        if objects:
            _sum_up_objects(outcome, out)
        for form in dict.fromkeys(annotations or []):
            console.result(f"Wrote their outlines to {out / form.value}")
    failed = outcome.failures
    problems = [f"{failed} of the {outcome.inputs} inputs failed; each is named above."] * bool(failed)
    if as_json:
        unfamiliar = [each._asdict() for each in outcome.unfamiliar]
        fields = {"out": str(out), "masks": outcome.masks, "unfamiliar": unfamiliar, "problems": problems}
        console.json_result(fields)
    if failed:
        console.error(problems[0])
        raise typer.Exit(1 if outcome.out_of_memory else 2)


def _warn_of_unfamiliar(outcome: "Outcome") -> None:
    if not (found := outcome.unfamiliar):
        return
    lines = [f"  {image}{f', frame {frame}' * bool(frame)}: {reason}" for image, frame, reason in found]
    if len(lines) > MAX_LISTED:
        lines[MAX_LISTED:] = [f"  and {len(lines) - MAX_LISTED:,} more, which --json lists"]
    console.warn(
        f"Unlike the training images, so check their masks: {len(found):,} of {outcome.masks:,}. "
        "If such images are to be expected, label a few and train on them too.\n" + "\n".join(lines)
    )


def _sum_up_objects(outcome: "Outcome", out: Path) -> None:
    classes = some((f"{name} {count:,}" for name, count in outcome.objects.most_common()), 12)
    total = counted(outcome.objects.total(), "object")
    console.result(f"Wrote {total} to {out / 'objects'}" + f": {classes}" * bool(classes))
    sizes = (f"{counted(count, 'image')} in {size}" for size, count in outcome.pixel_sizes.most_common())
    console.result(f"Measured {some(sizes, 4)}")
    if len(outcome.units) > 1:
        console.warn(f"The rows differ in their unit ({some(sorted(outcome.units))}), so mind that column.")
