"""Predicts many files into one folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from segcli import console, memory
from segcli.data.notes import counted
from segcli.errors import UserError
from segcli.prediction.destination import AREAS_HEADER, Destination, taking_turns
from segcli.prediction.inputs import find_images, output_names
from segcli.prediction.outputs import require_writable, write_outputs
from segcli.prediction.segmenter import Segmenter
from segcli.prediction.tables import write_csv

SMALL_TILE = 256


@dataclass
class Outcome:
    masks: int = 0
    bad_inputs: int = 0
    out_of_memory: int = 0
    files: set[Path] = field(default_factory=set)


def predict_files(segmenter: Segmenter, inputs: Sequence[str], destination: Destination) -> Outcome:
    """Report each input that fails, and go on."""
    sources, problems = find_images(inputs, destination.holds)
    if not sources:
        raise UserError("\n".join(problems))
    names = output_names(sources)
    require_writable(destination.folder)
    outcome = Outcome(bad_inputs=len(problems))
    with taking_turns(destination.folder):
        destination.refuse_to_overwrite(sources, names)
        destination.remove_partials(names)
        for problem in problems:
            console.error(problem)
        _note_names(sources, [destination.path("mask", name) for name in names])
        try:
            _predict_each(segmenter, dict(zip(sources, names, strict=True)), destination, outcome)
        finally:
            # A run that is cut short leaves old and new results side by side too.
            _warn_of_earlier_results(destination, outcome.files)
    return outcome


def _predict_each(
    segmenter: Segmenter, names: dict[Path, str], destination: Destination, outcome: Outcome
) -> None:
    classes, areas = segmenter.spec.classes, []
    with console.progress("Predicting", len(names)) as bar:
        for source, name in names.items():
            try:
                mask, files = write_outputs(segmenter, source, destination, name)
            except UserError as error:
                outcome.bad_inputs += 1
                # The reader names the setting of training, which predict takes as a flag.
                message = str(error).replace("data.max_pixels", "--max-pixels")
                console.error(message if source.name in message else f"{source}: {message}")
            except Exception as error:
                if not memory.ran_out(error):
                    raise
                outcome.out_of_memory += 1
                console.error(f"{source}: memory ran out. {_how_to_save_memory(segmenter.options.tile)}")
            else:
                outcome.masks += 1
                outcome.files.update(files)
                pixels = torch.bincount(mask.flatten(), minlength=len(classes)).tolist()
                areas.append((str(source), destination.path("mask", name).name, pixels))
            bar.advance()
    if destination.areas and areas:
        rows = (
            (source, mask_name, name, count, count / total)
            for source, mask_name, pixels in areas
            for total in [sum(pixels)]
            for name, count in zip(classes, pixels, strict=True)
        )
        write_csv(destination.areas_path, AREAS_HEADER, rows)
        outcome.files.add(destination.areas_path)


def _how_to_save_memory(tile: int | None) -> str:
    smaller = max(1, min(tile // 2, SMALL_TILE)) if tile else SMALL_TILE
    return (
        f"Predict it with --tile {smaller}. If that fails too, free some memory or cut the image into parts."
    )


def _note_names(sources: Sequence[Path], masks: Sequence[Path]) -> None:
    renamed = [
        (source, mask) for source, mask in zip(sources, masks, strict=True) if source.stem != mask.stem
    ]
    if renamed:
        source, mask = renamed[0]
        console.note(f"{len(renamed)} images share a name, so their masks get longer ones: {source} → {mask}")
    if replaced := sum(map(os.path.exists, masks)):
        console.note(f"Replacing earlier predictions in {masks[0].parent}: {replaced} of {len(masks)}.")


def _warn_of_earlier_results(destination: Destination, written: set[Path]) -> None:
    if earlier := destination.results_besides(written):
        kinds = (
            f"  {paths[0]}" + (f" and {counted(len(paths) - 1, 'other')}" if paths[1:] else "")
            for paths in earlier.values()
        )
        console.warn(
            f"{destination.folder} still holds results of an earlier run, whose model or options may differ. "
            "For this run's alone, choose an empty --out.\n" + "\n".join(kinds)
        )
