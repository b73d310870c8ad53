"""Predicts many files into one folder."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from segcli import console
from segcli.errors import UserError
from segcli.prediction.inputs import find_images, output_names
from segcli.prediction.outputs import (
    Destination,
    is_mask_of,
    is_predicted_mask,
    require_writable,
    write_outputs,
)
from segcli.prediction.segmenter import Segmenter
from segcli.prediction.tables import write_csv


def predict_files(segmenter: Segmenter, inputs: Sequence[str], destination: Destination) -> tuple[int, int]:
    """Report each input that fails, and go on. Returns the numbers of masks written and of failures."""
    sources, problems = find_images(inputs, destination.holds)
    if not sources:
        raise UserError("\n".join(problems))
    names = output_names(sources)
    outputs = [destination.paths(name) for name in names]
    _refuse_to_overwrite(sources, outputs)
    require_writable(destination.folder)
    for problem in problems:
        console.error(problem)
    _note_names(sources, [paths["mask"] for paths in outputs])

    classes, areas = segmenter.spec.classes, []
    with console.progress("Predicting", len(sources)) as bar:
        for source, paths in zip(sources, outputs, strict=True):
            try:
                mask = write_outputs(segmenter, source, paths)
            except UserError as error:
                # The reader names the setting of training, which predict takes as a flag.
                message = str(error).replace("data.max_pixels", "--max-pixels")
                console.error(message if source.name in message else f"{source}: {message}")
            else:
                pixels = torch.bincount(mask.flatten(), minlength=len(classes)).tolist()
                areas.append((str(source), paths["mask"].name, pixels))
            bar.advance()
    if destination.areas and areas:
        rows = (
            (source, mask_name, name, count, count / total)
            for source, mask_name, pixels in areas
            for total in [sum(pixels)]
            for name, count in zip(classes, pixels, strict=True)
        )
        write_csv(destination.areas_path, ["image", "mask", "class", "pixels", "share"], rows)
    return len(areas), len(problems) + len(sources) - len(areas)


def _refuse_to_overwrite(sources: Sequence[Path], outputs: Sequence[dict[str, Path]]) -> None:
    """Only an image's own earlier results may be replaced: never an input, and never other masks."""
    inputs = {_identity(source): source for source in sources}
    for source, paths in zip(sources, outputs, strict=True):
        for path in paths.values():
            if (identity := _identity(path)) is None:
                continue
            if identity in inputs:
                raise UserError(f"{path} would overwrite the input {inputs[identity]}. Choose another --out.")
            if not is_predicted_mask(path if path.suffix == ".png" else paths["mask"]):
                raise UserError(
                    f"{path} exists and is not an earlier prediction. Move it, or choose another --out."
                )
        if _identity(paths["mask"]) and not is_mask_of(source, paths["mask"]):
            raise UserError(
                f"{paths['mask']} was predicted from another file than {source}. Choose another --out, or "
                "delete the earlier results. Images that share a stem get their own names within one call."
            )


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every link to a file and every spelling of its path; None if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _note_names(sources: Sequence[Path], masks: Sequence[Path]) -> None:
    renamed = [
        (source, mask) for source, mask in zip(sources, masks, strict=True) if source.stem != mask.stem
    ]
    if renamed:
        source, mask = renamed[0]
        console.note(f"{len(renamed)} images share a name, so their masks get longer ones: {source} → {mask}")
    if replaced := sum(map(os.path.exists, masks)):
        console.note(f"Replacing earlier predictions in {masks[0].parent}: {replaced} of {len(masks)}.")
