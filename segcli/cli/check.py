"""`segcli check`: what a data folder holds, and how it will be read."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table
from rich.text import Text

from segcli import console
from segcli.cli.common import command
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.startup import quick_start

if TYPE_CHECKING:
    from segcli.data import Dataset

_MAX_ROWS = 40
_PREVIEW_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def check(
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as data.ignore=0.", show_default=False),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The labelled folder, or a list. Without it, the built-in set."),
    ] = None,
    preview: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a picture of images with their masks.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    list_files: Annotated[bool, typer.Option("--list", help="List which image is in which split.")] = False,
    save_list: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.csv", help="Write each image's labels, split and group, to edit and give as --data."
        ),
    ] = None,
) -> None:
    """Show how a folder will be read: its layout, splits and classes, each guess and every problem."""
    with quick_start():
        from segcli.config import compose
        from segcli.data import Notes, inspect, summary, write_list

    try:
        if preview is not None and (preview := expand_home(preview)).suffix.lower() not in _PREVIEW_SUFFIXES:
            raise UserError(
                f"--preview {preview}: the name must end in one of {', '.join(_PREVIEW_SUFFIXES)}."
            )
        dataset, notes = inspect(config := compose(overrides or [], data_dir=data).data)
        if save_list is not None:
            write_list(config, dataset, save_list := expand_home(save_list))
            console.note(f"Wrote {save_list}. Edit it where it is wrong, and give it as --data.")
    except UserError as error:
        dataset, notes = None, Notes(problems=[str(error)])
    if as_json:
        console.json_result(summary(dataset, notes, list_files))
    elif dataset is not None and list_files:
        for name, split in dataset.splits.items():
            for file in split.names:
                print(f"{name}\t{console.printable(file)}")
    elif dataset is not None:
        _show(dataset)
    for warning in notes.warnings:
        console.warn(warning)
    if dataset is not None and dataset.spec.classes and preview is not None:
        from segcli.cli.preview import write_preview

        write_preview(dataset, preview)
        console.note(f"Wrote {preview}")
    notes.raise_problems()
    if not as_json and not list_files:
        source = ["--data", str(data)] if data else []
        console.result(f"\nReady to train: {command('train', *source, *(overrides or []))}")


def _sizes(dataset: Dataset) -> str:
    sizes = Counter(dataset.everything.sizes)
    ordered = [f"{width}×{height}" for height, width in sorted(sizes, key=lambda size: size[0] * size[1])]
    return ordered[0] if len(sizes) == 1 else f"{len(sizes):,} sizes, from {ordered[0]} to {ordered[-1]}"


def _share(pixels: int, whole: int) -> str:
    return "-" if not pixels else f"{pixels / whole:.2%}" if pixels / whole >= 5e-5 else "<0.01%"


def _show(dataset: Dataset) -> None:
    from segcli.data import object_count
    from segcli.wording import some

    spec, splits = dataset.spec, dataset.splits
    depth = "8-bit" if spec.eight_bit else f"values up to {spec.pixel_max:g}"
    console.result(f"Layout    {dataset.layout}")
    console.result("Images    " + ", ".join(f"{len(split):,} {name}" for name, split in splits.items()))
    console.result(
        f"Size      {_sizes(dataset)}" + f", scaled by {spec.scale:g} for the model" * (spec.scale != 1)
    )
    console.result(f"Channels  {spec.channels}, {depth}")
    if any(objects := list(map(object_count, splits.values()))):
        counts = ", ".join(f"{count or 0:,} {name}" for name, count in zip(splits, objects, strict=True))
        console.result(f"Objects   {counts}")
    console.result(f"Classes   {len(spec.classes):,}\n")

    table = Table(box=None, pad_edge=False)
    for heading in ("#", "class", "colour", "in masks", "images", *splits):
        is_number = heading not in ("class", "colour", "in masks")
        table.add_column(
            heading, justify="right" if is_number else "left", no_wrap=is_number, overflow="fold"
        )
    labels: dict[int, list[object]] = {}
    for label, index in spec.labels.table.items():
        labels.setdefault(index, []).append(label if label != "" else "(uncovered)")
    if spec.labels.numbered and spec.labels.rest is not None:
        labels.setdefault(spec.labels.rest, []).append("(numbers)")
    if (cut := spec.labels.threshold) is not None:
        labels = {
            spec.labels.table.get(0, -1): [f"below {cut}"],
            spec.labels.table.get(255, -1): [f"from {cut}"],
        }
    pixels = [[*split.class_pixels.sum(0).tolist(), int(split.ignored.sum())] for split in splits.values()]
    images = [
        *(dataset.everything.class_pixels > 0).sum(0).tolist(),
        int((dataset.everything.ignored > 0).sum()),
    ]
    listed = list(range(len(spec.classes)))
    if len(listed) > _MAX_ROWS:
        listed = sorted(
            sorted(filter(images.__getitem__, listed), key=lambda index: -images[index])[:_MAX_ROWS]
        )
    for index in [*listed, -1]:
        color = "#" + bytes(spec.colors[index]).hex() if index >= 0 else ""
        table.add_row(
            str(index) * (index >= 0),
            Text(console.printable(spec.classes[index]) if index >= 0 else "(ignored)"),
            Text.assemble(("  ", f"on {color}"), " ", color) if color else "",
            Text(console.printable(some(labels.get(index, []), 3))),
            f"{images[index]:,}",
            *(_share(counts[index], sum(counts)) for counts in pixels),
        )
    console.stdout.print(table)
    if len(listed) < len(spec.classes):
        console.result(f"and {len(spec.classes) - len(listed):,} rarer classes, which --json lists")
    if dataset.guesses:
        console.result("\nGuessed, with the setting that overrides each:")
    for guess in dataset.guesses:
        console.result(f"- {guess}")
