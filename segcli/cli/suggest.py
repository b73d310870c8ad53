"""`segcli suggest`."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from segcli import console
from segcli.cli.tables import print_ranking
from segcli.files import expand_home
from segcli.startup import quick_start
from segcli.wording import counted


def suggest(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A run folder, checkpoint or ONNX export.")],
    inputs: Annotated[
        list[str], typer.Argument(metavar="INPUT", help="Images, stacks, videos, folders or quoted globs.")
    ],
    count: Annotated[int, typer.Option(min=1, metavar="N", help="How many images to name.")] = 10,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Copy them here, beside their outlines for LabelMe.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The labelled images. By default, those of training.")
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Name the images to label next, each with its reason."""
    console.starting()
    with quick_start():
        from segcli.labelling import suggest as job

    result = job.suggest(
        expand_home(model), inputs, count, out and expand_home(out), data and expand_home(data), device
    )
    if result.candidates and len(result.images) < count:
        console.warn(
            f"Only {len(result.images):,} of the {count:,} are left that are new and unlike each other."
        )
    if as_json:
        console.json_result(asdict(result))
    else:
        if result.images:
            console.result(f"Label these next, of {counted(result.candidates, 'image')} without labels:\n")
            print_ranking(result.images)
            console.result("")
        twins = counted(result.near_duplicates, "near-duplicate")
        console.result(f"Passed over: {result.labelled:,} with labels, {twins}.")
        if out is not None and result.images:
            console.result(
                f"The chosen images are in {out}, beside their predicted outlines. Correct those in LabelMe."
            )
    if result.problems:
        # Not an exception, which would print a second JSON document.
        console.error(f"Left out: {counted(len(result.problems), 'input')} that failed, as named above.")
        sys.exit(2)
