"""Sorts a folder of unlabelled images into those that may train beside a data set, and the rest."""

from dataclasses import replace
from itertools import compress
from pathlib import Path

from segcli.data import statistics
from segcli.data.dataset import Dataset
from segcli.data.io.images import decoding_for
from segcli.data.layouts.words import is_mask_folder, split_of
from segcli.data.learnt import gaps_to, group_of, learnt_from
from segcli.data.lookalikes import NEAR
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
    statistics.check_for_model([replace(s, name=s.images[0]) for s in samples], spec, notes)
    notes.raise_problems(20)

    for sample in samples:
        paths = sample.name, f"{folder.name}/{sample.name}"
        sample.group = group_of(paths[0], dataset.groups) or group_of(paths[1], dataset.groups)
    held_out = learnt_from([sample for sample in dataset.found if sample.split in _HELD_OUT])
    alike = list(compress((sample.name for sample in samples), gaps_to(held_out, samples) < NEAR))
    first = {s.key: s.name for s in reversed(samples)} | {s.key: "" for s in dataset.found}
    left_out |= {
        "like a validation or test image, or in its group": alike,
        "a copy of another image": [s.name for s in samples if first[s.key] != s.name],
    }
    unused = set().union(*left_out.values())
    return [sample for sample in samples if sample.name not in unused], left_out
