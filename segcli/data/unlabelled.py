"""Sorts a folder of unlabelled images into those that may train beside a data set, and the rest."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from segcli.data.dataset import Dataset
from segcli.data.io import statistics
from segcli.data.io.images import check_range, decoding_for
from segcli.data.layouts.words import is_mask_folder, split_of
from segcli.data.learnt import among, group_of, learnt_from
from segcli.data.lookalikes import NEAR, distances
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.data.scan import scanned

_HELD_OUT = ("val", "test")


def unlabelled_samples(
    folder: Path, names: list[str], dataset: Dataset
) -> tuple[list[Sample], dict[str, list[str]]]:
    """The samples that may train, and the names of the others under each reason."""
    own = {Path(file).resolve() for sample in dataset.found for file in sample.files}
    parents = {name: Path(name).parent.as_posix() for name in names}
    left_out = {
        "part of the labelled data": [name for name in names if (folder / name).resolve() in own],
        "in a folder of masks": [name for name in names if is_mask_folder(parents[name])],
        "in a validation or test folder": [name for name in names if split_of(parents[name]) in _HELD_OUT],
    }
    unread, notes, spec = set().union(*left_out.values()), Notes(), dataset.spec
    files = [Sample(name, images=(str(folder / name),)) for name in names if name not in unread]
    # A key of its own, or this scan would replace that of labelled data in the same folder.
    samples = scanned(f"{folder}/unlabelled", files, decoding_for(spec), notes)
    for sample in samples:
        check_range(
            sample.image.dtype, sample.image.largest, fmean(sample.image.mean), spec, sample.images[0]
        )
    if samples:
        statistics.check_images(
            [s.images[0] for s in samples], [s.image for s in samples], spec.channels, notes
        )
    notes.raise_problems(20)

    samples = [
        replace(
            s, group=group_of(s.name, dataset.groups) or group_of(f"{folder.name}/{s.name}", dataset.groups)
        )
        for s in samples
    ]
    held_out = learnt_from([sample for sample in dataset.found if sample.split in _HELD_OUT])
    alike = among(held_out, samples) | (
        distances([s.image.thumbnail for s in samples], held_out.thumbnails) < NEAR
    )
    first = {s.key: s.name for s in reversed(samples)} | {s.key: "" for s in dataset.found}
    left_out |= {
        "like a validation or test image, or in its group": [
            s.name for s, flag in zip(samples, alike, strict=True) if flag
        ],
        "a copy of another image": [s.name for s in samples if first[s.key] != s.name],
    }
    unused = set().union(*left_out.values())
    return [sample for sample in samples if sample.name not in unused], left_out
