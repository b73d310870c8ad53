"""Predicts many files into one folder."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import NamedTuple

from segcli import console, memory
from segcli.config.model import FASTER_MODEL
from segcli.errors import UserError
from segcli.objects import ObjectRules
from segcli.prediction.collected import Collector, ImageResult
from segcli.prediction.destination import Destination, is_predicted_mask
from segcli.prediction.inputs import Input, find_images, output_names, read_frames
from segcli.prediction.manifest import FOLDER, add_learnt, taking_turns
from segcli.prediction.outputs import Writer, require_writable
from segcli.prediction.segmenter import Segmenter
from segcli.prediction.unfamiliar import unlike_training
from segcli.wording import counted

# A larger image is alone in memory: no other is read or written beside it.
MAX_OVERLAPPED_PIXELS = 4_000_000
# A small image keeps only some cores busy, so where there are many, two share the cores.
MAX_PAIRED_PIXELS, MIN_PAIRED_FILES = 1_100_000, 8
SMALL_TILE = 256
TIMED_IMAGES, SLOW_SECONDS = 3, 60


class Unfamiliar(NamedTuple):
    """An image that is unlike the training images."""

    image: str
    frame: int | None
    reason: str


@dataclass
class Outcome:
    inputs: int = 0
    masks: int = 0
    failures: int = 0
    out_of_memory: bool = False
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
    sources, problems = find_images(inputs, is_predicted_mask)
    if not sources:
        raise UserError("\n".join(problems) or "Give the images to predict.")
    names = output_names(sources)
    require_writable(destination.folder)
    outcome = Outcome(len(sources) + len(problems), failures=len(problems))
    if not (destination.folder / FOLDER).exists():  # A run that is refused leaves not even a lock there.
        _refuse_losses(replace(destination), segmenter, sources, names)
    with (
        taking_turns(destination.folder),
        _refuse_losses(destination, segmenter, sources, names) as collector,
    ):
        destination.remove_partials()
        if learnt := segmenter.spec.for_export().learnt:  # So that `eval` of these masks can leave them out.
            add_learnt(destination.folder, learnt.keys)
        for problem in problems:
            console.error(problem)
        _note_names(sources, [destination.path("mask", name) for name in names])
        try:
            _Pipeline(Writer(segmenter, destination, rules), collector, outcome).run(sources, names)
        finally:
            # The tables of a run that is cut short agree with its masks too.
            outcome.files.update(collector.finish())
            _warn_of_earlier_results(destination, outcome.files)
    return outcome


def _refuse_losses(
    destination: Destination, segmenter: Segmenter, sources: Sequence[Path], names: Sequence[str]
) -> Collector:
    destination.refuse_to_overwrite(sources, names)
    collector = Collector(destination, segmenter.spec)
    for source, name in zip(sources, names, strict=True):
        collector.refuse_edits(source, name)
    return collector


class _Frame(NamedTuple):
    image: Input
    source: Path
    name: str
    progress: float


@dataclass
class _Pipeline:
    """While the network runs on one image, a thread reads the next, and another writes the last."""

    writer: Writer
    collector: Collector
    outcome: Outcome
    failed: set[Path] = field(default_factory=set)

    def run(self, sources: Sequence[Path], names: Sequence[str]) -> None:
        frames, writing = self._read(sources, names), Future[None]()
        writing.set_result(None)
        network = self.writer.segmenter.network
        began, may_be_slow = monotonic(), network.windowed
        pairs = network.runs_in_pairs and len(sources) >= MIN_PAIRED_FILES
        with _threads(pairs) as threads, console.progress("Predicting", len(sources)) as bar:
            reading = threads.submit(next, frames, None)
            while frame := reading.result():
                if overlaps := frame.image.array[0].size <= MAX_OVERLAPPED_PIXELS:
                    reading = threads.submit(next, frames, None)
                else:
                    writing.result()
                with self._reporting(frame.source):
                    paired = pairs and frame.image.array[0].size <= MAX_PAIRED_PIXELS
                    finish = None if paired else self.writer.predict(frame.image, frame.source, frame.name)
                    writing = threads.submit(self._write, frame, finish, earlier := writing)
                    earlier.result()
                bar.update(frame.progress, f"frame {frame.image.frame}" if frame.image.frame else "")
                if may_be_slow and frame.progress >= TIMED_IMAGES:
                    may_be_slow = False
                    _note_cost((monotonic() - began) / frame.progress, len(sources))
                if not overlaps:
                    writing.result()
                    reading = threads.submit(next, frames, None)
            writing.result()

    def _read(self, sources: Sequence[Path], names: Sequence[str]) -> Iterator[_Frame]:
        destination = self.writer.destination
        for number, (source, name) in enumerate(zip(sources, names, strict=True)):
            with self._reporting(source):
                for image, share in read_frames(source, self.writer.segmenter.spec):
                    if source in self.failed:
                        break
                    own_name = f"{name}#{image.frame:04}" if image.frame else name
                    if image.frame:
                        destination.refuse_to_overwrite([source], [own_name])
                        self.collector.refuse_edits(source, own_name, image.frame)
                    yield _Frame(image, source, own_name, number + share * (image.frame or 1))

    def _write(self, frame: _Frame, finish: Callable[[], ImageResult] | None, earlier: Future[None]) -> None:
        outcome, spec = self.outcome, self.writer.segmenter.spec
        with self._reporting(frame.source):
            try:
                finish = finish or self.writer.predict(frame.image, frame.source, frame.name)
            finally:
                wait([earlier])
            self.collector.add(result := finish())
            outcome.masks += 1
            outcome.files.update(result.files)
            outcome.pixel_sizes[str(result.pixel_size)] += 1
            outcome.units.add(result.pixel_size.unit)
            outcome.objects.update(result.annotated.measured.columns["class"] if result.annotated else ())
            if reason := unlike_training(frame.image.array, spec):
                outcome.unfamiliar.append(Unfamiliar(str(frame.source), frame.image.frame, reason))

    @contextmanager
    def _reporting(self, source: Path) -> Iterator[None]:
        """A fault is reported, and ends this input alone."""
        try:
            yield
            return
        except UserError as error:
            # The reader names the setting of training, which predict takes as a flag.
            message = str(error).replace("data.max_pixels", "--max-pixels")
        except Exception as error:
            if not memory.ran_out(error):
                raise
            self.outcome.out_of_memory = True
            message = f"memory ran out. {_how_to_save_memory(self.writer.segmenter.options.tile)}"
        if source not in self.failed:
            self.failed.add(source)
            self.outcome.failures += 1
            console.error(message if source.name in message else f"{source}: {message}")


@contextmanager
def _threads(pairs: bool) -> Iterator[ThreadPoolExecutor]:
    """One reads, and two write. For `pairs` they predict as well, each on half of the cores."""
    with ExitStack() as stack:
        halve = None
        if pairs:
            import torch

            stack.callback(torch.set_num_threads, count := torch.get_num_threads())
            halve = partial(torch.set_num_threads, math.ceil(count / 2))
        yield stack.enter_context(ThreadPoolExecutor(3, initializer=halve))


def _note_cost(seconds: float, images: int) -> None:
    if seconds * images > SLOW_SECONDS:
        console.note(
            f"An image takes about {seconds:.2g} s, so these {images:,} take "
            f"{console.duration(seconds * images)}. For a faster model, {FASTER_MODEL}."
        )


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
            for paths in earlier
        )
        console.warn(
            f"{destination.folder} still holds results of an earlier run, whose model or options may differ. "
            "For this run's alone, choose an empty --out.\n" + "\n".join(kinds)
        )
