"""A run's list of images, labels, splits and digests, and how a data set differs from it."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from os.path import basename

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.grouping import grouped
from segcli.data.lookalikes import Look
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.data.spec import DataSpec, Listed
from segcli.data.split import SPLITS, Indices, Splitter, keeps_split_of
from segcli.wording import counted, some


def content_digest(samples: Sequence[Sample]) -> str:
    """Of the files as they were read, wherever the folder lies."""
    facts = [(s.name, s.split, s.image.digest, s.mask.digest, s.mask.labels, s.mask.colors) for s in samples]
    return sha256(json.dumps(facts).encode()).hexdigest()[:16]


def fingerprint_of(content: str, samples: Sequence[Sample], indices: Indices) -> str:
    """The content's digest, and then one of the splits and the classes."""
    counts = np.array([sample.counts for sample in samples], "<i8")
    return content + sha256(json.dumps(indices).encode() + counts.tobytes()).hexdigest()[:8]


def rows_of(samples: Sequence[Sample], indices: Indices) -> tuple[Listed, ...]:
    """An image that is in no split has its row too, so that it does not pass for a new one."""
    splits = {index: split for split, members in indices.items() for index in members}
    return tuple(
        Listed(
            sample.name,
            basename(sample.label_file),  # noqa: PTH119 - a Path for each would slow a cached scan.
            splits.get(index, ""),
            sample.key,
            f"{zlib.crc32(sample.counts.astype('<i8').tobytes(), sample.mask.digest):08x}",
        )
        for index, sample in enumerate(samples)
    )


def splits_of(
    model: DataSpec, samples: list[Sample], uncut: list[Sample], config: DataConfig, content: str
) -> tuple[list[Sample], Indices]:
    """From the model's list, if these are its very images. `uncut` has a lone scene in one piece."""
    own_data, keeps = model.fingerprint.startswith(content), keeps_split_of(model, config)
    listed = [(row.name, row.image_digest) for row in model.listing]
    for each in (samples, uncut) if keeps and own_data else ():
        if listed == [(sample.name, sample.key) for sample in each]:
            splits = grouped((row.split, index) for index, row in enumerate(model.listing))
            return each, {name: splits[name] for name in SPLITS if name in splits}
    pinned = model.validation_keys if keeps else frozenset()
    unlisted = own_data and model.learnt is None and not pinned
    splitter = Splitter(
        samples, config, Notes(), pinned, new_run=False, trained_on=own_data, unlisted=unlisted
    )
    indices = splitter.divide()
    if unlisted and fingerprint_of(content, samples, indices) != model.fingerprint:
        # The first release neither cut scenes nor looked for near-duplicates.
        plain = [replace(s, image=s.image._replace(thumbnail=""), look=Look(s.key)) for s in uncut]
        first = replace(splitter, samples=plain).divide()
        if fingerprint_of(content, uncut, first) == model.fingerprint:
            return uncut, first
    return samples, indices


def changes(model: DataSpec, now: Sequence[Listed]) -> str:
    """For data whose fingerprint is not the model's."""
    before, after = ({row.name: row for row in rows if row.name} for rows in (model.listing, now))
    both = [(row, after[name]) for name, row in before.items() if name in after]
    kinds = {
        "missing": [name for name in before if name not in after],
        "new": [name for name in after if name not in before],
        "with other pixels": [old.name for old, new in both if old.image_digest != new.image_digest],
        "with other labels": [
            f"{old.name} by {new.labels}" for old, new in both if old.label_digest != new.label_digest
        ],
    }
    if not before:
        return "its files have changed, or this release reads their labels more correctly"
    found = [
        f"{counted(len(names), 'image')} {kind} ({some(names, 3)})" for kind, names in kinds.items() if names
    ]
    return ", ".join(found) or "its images are in other splits, or their labels are written in another way"
