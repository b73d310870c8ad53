"""Predicts many files into one folder."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from segcli import console, memory
from segcli.errors import UserError
from segcli.files import remove_partials
from segcli.objects import ObjectRules
from segcli.prediction.collected import STARTS, Collector, ImageResult
from segcli.prediction.destination import Destination, taking_turns
from segcli.prediction.inputs import find_images, output_names, read_frames
from segcli.prediction.outputs import Writer, require_writable
from segcli.prediction.segmenter import Segmenter
from segcli.prediction.unfamiliar import unlike_training
from segcli.wording import counted

SMALL_TILE = 256


class Unfamiliar(NamedTuple):
    """An image that is unlike the training images."""

    image: str
    frame: int | None
    reason: str


@dataclass
class Outcome:
    inputs: int = 0
    masks: int = 0
    bad_inputs: int = 0
    out_of_memory: int = 0
    files: set[Path] = field(default_factory=set)
    objects: Counter[str] = field(default_factory=Counter)
    pixel_sizes: Counter[str] = field(default_factory=Counter)
    units: set[str] = field(default_factory=set)
    unfamiliar: list[Unfamiliar] = field(default_factory=list)


def predict_files(
    segmenter: Segmenter, inputs: Sequence[str], destination: Destination, rules: ObjectRules
) -> Outcome:
    """Report each input that fails, and go on."""
    for extra in sorted(destination.extras & {"confidence", "probabilities"}):
        segmenter.network.require_probabilities(f"--{extra}")
    sources, problems = find_images(inputs, destination.holds)
    if not sources:
        raise UserError("\n".join(problems))
    names = output_names(sources)
    require_writable(destination.folder)
    outcome = Outcome(len(sources) + len(problems), bad_inputs=len(problems))
    with taking_turns(destination.folder):
        destination.refuse_to_overwrite(sources, names)
        destination.remove_partials(names)
        remove_partials(destination.folder / name for name in STARTS)
        for problem in problems:
            console.error(problem)
        _note_names(sources, [destination.path("mask", name) for name in names])
        if tables := [name for name in destination.collected if (destination.folder / name).exists()]:
            console.note(f"Replacing {', '.join(tables)}, which will hold the images of this call alone.")
        try:
            _predict_each(
                Writer(segmenter, destination, rules), dict(zip(sources, names, strict=True)), outcome
            )
        finally:
            # A run that is cut short leaves old and new results side by side too.
            _warn_of_earlier_results(destination, outcome.files)
    return outcome


def _predict_each(writer: Writer, names: dict[Path, str], outcome: Outcome) -> None:
    destination, segmenter = writer.destination, writer.segmenter
    collector = Collector(destination.folder, destination.collected, segmenter.spec)
    with collector, console.progress("Predicting", len(names)) as bar:
        for number, (source, name) in enumerate(names.items()):
            for result, share in _results(writer, source, name, outcome):
                collector.add(result)
                outcome.masks += 1
                outcome.files.update(result.files)
                outcome.pixel_sizes[str(result.pixel_size)] += 1
                outcome.units.add(result.pixel_size.unit)
                for found in result.annotated.classes:
                    outcome.objects[segmenter.spec.classes[found.index]] += len(found)
                if result.frame:
                    bar.update(number + share * result.frame, f"frame {result.frame}")
            bar.update(number + 1)
        destination.refuse_edited_tables()
        collected = collector.finish()
    outcome.files.update(collected)


def _results(
    writer: Writer, source: Path, name: str, outcome: Outcome
) -> Iterator[tuple[ImageResult, float]]:
    """Those of each frame. A fault is reported, and ends this input alone."""
    frame_names = []
    try:
        for image, share in read_frames(source, writer.segmenter.spec):
            if image.frame:
                frame_names.append(f"{name}#{image.frame:04}")
                writer.destination.refuse_to_overwrite([source], frame_names[-1:])
            result = writer.write(image, source, frame_names[-1] if image.frame else name)
            if reason := unlike_training(image.pixels, writer.segmenter.spec):
                outcome.unfamiliar.append(Unfamiliar(str(source), image.frame, reason))
            yield result, share
    except UserError as error:
        outcome.bad_inputs += 1
        # The reader names the setting of training, which predict takes as a flag.
        message = str(error).replace("data.max_pixels", "--max-pixels")
        console.error(message if source.name in message else f"{source}: {message}")
    except Exception as error:
        if not memory.ran_out(error):
            raise
        outcome.out_of_memory += 1
        console.error(f"{source}: memory ran out. {_how_to_save_memory(writer.segmenter.options.tile)}")
    writer.destination.remove_partials(frame_names)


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
