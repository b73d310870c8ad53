"""Fills the training masks before the first step, for as many images as the run can afford."""

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic

import numpy as np
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from segcli import console
from segcli.checkpoint import Checkpoint
from segcli.data import IGNORE, MemoryBudget, Split
from segcli.errors import UserError
from segcli.features.cache import serve_from_cache
from segcli.prediction import evaluating
from segcli.training.features import encoding
from segcli.training.learning.learner import wants_16_bits
from segcli.training.preparation import Setup, with_split
from segcli.training.processes.sharing import share_out
from segcli.training.recording.run_folder import TARGETS, TEACHER
from segcli.training.targets import strokes
from segcli.training.targets.store import Counts, Store, count_pixels
from segcli.training.targets.teacher import Teacher, open_teacher
from segcli.wording import counted

TIME_SHARE = 0.35  # of what is left
TRUE_SHARE = 0.5  # of a labelled image's pixels, which keep their own label under a teacher

Fill = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""From an image's index: the likeliest labels, which are counted, and those to train on."""


def applies(setup: Setup) -> bool:
    spreads = setup.template.spec.partial and setup.learner.model.feature_stride is not None
    return _has_teacher(setup) or spreads


def needs_own_teacher(setup: Setup, run: Path) -> bool:
    return setup.pool is not None and setup.template.config.train.teacher is None and not _stored(setup, run)


def _has_teacher(setup: Setup) -> bool:
    return setup.pool is not None or setup.template.config.train.teacher is not None


def _stored(setup: Setup, run: Path) -> Counts | None:
    """Without a checkpoint, nothing says that the data is still that of the stored masks."""
    return setup.learner.cluster.from_leader(Store(run / TARGETS).counts) if setup.resumed else None


def with_filled_masks(setup: Setup, run: Path, elapsed: float) -> tuple[Setup, list[str]]:
    """The run on the filled masks, and what to tell the user."""
    split, store, began = setup.batches.split, Store(run / TARGETS), monotonic()
    labelled = len(setup.dataset.splits["train"])
    keys = [*map(str, range(labelled)), *(setup.pool.digests if setup.pool else ())]
    if (counts := _stored(setup, run)) is None:
        seconds = TIME_SHARE * ((setup.template.config.train.seconds or math.inf) - elapsed)
        counts = _compute(setup, run, keys, seconds)
    elif lost := len(counts.keys() - keys):
        raise UserError(
            f"{setup.template.config.train.unlabelled} has lost {counted(lost, 'image')} since {run} began. "
            f"Put them back, or start a new run from these weights with --init {run}."
        )
    used = [index for index, key in enumerate(keys) if index < labelled or key in counts]
    reached = {"labelled": sum(key in counts for key in keys[:labelled]), "unlabelled": len(used) - labelled}
    parts = [
        f"{count} of the {counted(total, f'{kind} image')}"
        for (kind, count), total in zip(reached.items(), (labelled, len(keys) - labelled), strict=True)
        if total
    ]
    what = "the teacher's answers for" if _has_teacher(setup) else "strokes spread over"
    lines = [f"{what} {' and '.join(parts)}; {console.duration(monotonic() - began)} spent"]
    if len(counts) < len(keys):
        lines.append("a new run with more time reaches more")
    return with_split(setup, store.filled(split, keys, counts).subset(used)), lines


def _compute(setup: Setup, run: Path, keys: list[str], seconds: float) -> Counts:
    cluster, store, counts = setup.learner.cluster, Store(run / TARGETS), Counts()
    # Nothing is kept, since training reads these images with other masks.
    split, deadline = replace(setup.batches.split, budget=MemoryBudget(0), tiles=None), monotonic() + seconds

    def go_through(fill: Fill, indices: Sequence[int], label: str, seconds: float) -> None:
        done = Counts()

        def work(number: int) -> None:
            likeliest, mask = fill(indices[number])
            store.add(keys[indices[number]], mask)
            done[keys[indices[number]]] = count_pixels(likeliest, len(split.spec.classes))

        share_out(label, work, len(indices), seconds, cluster)
        for part in cluster.gather(done):
            counts.update(part)

    order = np.random.default_rng(0).permutation(len(keys)).tolist()
    if _has_teacher(setup):
        with cluster.together():
            saved = open_teacher(setup.template.config.train.teacher or str(run / TEACHER), split.spec)
            teacher = _ready(setup, saved)
        # Time may run out, and an image without labels gains the most.
        count = len(setup.dataset.splits["train"])
        unlabelled, labelled = [i for i in order if i >= count], [i for i in order if i < count]
        go_through(_taught(setup, split, teacher), unlabelled + labelled, "targets", seconds)
        if saved.config.augment.scale and len(counts) == len(keys):
            again = _taught(setup, split, teacher.looking_twice(saved.config.augment.hflip))
            go_through(again, unlabelled, "a second look", deadline - monotonic())
    else:
        go_through(*_spread(setup, split, order, seconds), "spreading", math.inf)
    cluster.from_leader(lambda: store.finish(counts))
    return counts


def _ready(setup: Setup, saved: Checkpoint) -> Teacher:
    device = setup.learner.device
    if wants_16_bits(setup.template.config.train, device):
        saved.model.prefer_16_bits()
    serve_from_cache(saved.model.to(device))
    return Teacher.on(device, saved, setup.template.spec)


def _taught(setup: Setup, split: Split, teacher: Teacher) -> Fill:
    labelled = len(setup.dataset.splits["train"])

    def fill(index: int) -> tuple[np.ndarray, np.ndarray]:
        image, own = split.load(index)
        random = torch.Generator().manual_seed(zlib.crc32(f"{setup.template.config.seed} {index}".encode()))
        first, drawn = teacher.labels(image, random)
        if index >= labelled:
            kept = own == IGNORE
        elif split.spec.partial:
            kept = own != IGNORE
        else:
            kept = (own == IGNORE) | (torch.rand(own.shape, generator=random) < TRUE_SHARE)
        return torch.where(kept, own, first).numpy(), torch.where(kept, own, drawn).numpy()

    return fill


def _spread(setup: Setup, split: Split, order: Sequence[int], seconds: float) -> tuple[Fill, list[int]]:
    """Also returns the images whose strokes there was time to learn from."""
    model, cluster, samples = setup.learner.result, setup.learner.cluster, {}
    if encoding.applies(setup.learner.model):
        serve_from_cache(model)

    def look(number: int) -> None:
        views = [split.load_scaled(order[number])]
        if setup.template.config.augment.hflip:  # Or the probe would learn where in an image the strokes lie.
            views.append((views[0][0].flip(-1), views[0][1].flip(-1)))
        samples[number] = [
            strokes.samples_of(*view, model, len(order) * len(views), number) for view in views
        ]

    with evaluating(model):
        # Spreading takes about as long again.
        count = share_out("strokes", look, len(order), seconds / 2, cluster)
    samples = {number: each for part in cluster.gather(samples) for number, each in part.items()}
    spreader = strokes.Spreader.fit([each for number in range(count) for each in samples[number]], model)

    def fill(index: int) -> tuple[np.ndarray, np.ndarray]:
        with evaluating(model):
            spread = spreader.spread(*split.load_scaled(index))
        mask = T.resize(spread[None], list(split.sizes[index]), InterpolationMode.NEAREST_EXACT)[0].numpy()
        return mask, mask

    return fill, list(order[:count])
