"""Tells whether an image is one that a model has learnt from, or a twin of another."""

import re
from collections.abc import Iterable, Sequence
from hashlib import sha1

import numpy as np

from segcli.data.lookalikes import COPY, distances
from segcli.data.samples import Sample
from segcli.data.spec import GROUP_KEY, DataSpec, Learnt

# Roboflow names the augmented copies of one photo x_jpg.rf.<hash>.
_ROBOFLOW_COPY = r"([^/]+)\.rf\.[0-9a-f]{32}\."
_PART_KEY = "part:"


def group_of(name: str, pattern: str | None) -> str:
    """Empty for a name in no group."""
    match = re.search(pattern or _ROBOFLOW_COPY, name)
    return "/".join(filter(None, match.groups())) or match[0] if match else ""


def _group_keys(groups: Iterable[str]) -> set[str]:
    return {GROUP_KEY + sha1(ascii(group).encode()).hexdigest()[:12] for group in groups if group}


def learnt_from(samples: Sequence[Sample]) -> Learnt:
    keys = {sample.look.hash for sample in samples} | _group_keys(sample.group for sample in samples)
    keys |= {_PART_KEY + sample.scene.whole.look.hash for sample in samples if sample.scene}
    return Learnt(tuple(sorted(keys - {""})), tuple(sample.image.thumbnail for sample in samples))


def gaps_to(learnt: Learnt, samples: Sequence[Sample]) -> np.ndarray:
    """Each sample's distance to the nearest image that is there. 0 if its group is."""
    keys, gaps = set(learnt.keys), distances([s.image.thumbnail for s in samples], learnt.thumbnails)
    for index, sample in enumerate(samples):
        # A scene is known by any of its windows, and a window by its whole scene.
        other = sample.scene.whole.look.hash if sample.scene else _PART_KEY + sample.look.hash
        if not keys.isdisjoint({sample.look.hash, other, *_group_keys([sample.group])}):
            gaps[index] = 0
    return gaps


def among(learnt: Learnt, samples: Sequence[Sample]) -> np.ndarray:
    """For each sample, whether it, a copy of it or its group is there."""
    return gaps_to(learnt, samples) < COPY


def learnt_of(model: DataSpec, pattern: str | None) -> Learnt:
    """With the groups that `pattern`, the `data.groups` in force now, finds in the model's list."""
    groups = _group_keys(group_of(row.name, pattern) for row in model.listing if row.split == "train")
    return (model.learnt or Learnt()) | Learnt(tuple(groups))


def learnt_by(model: DataSpec, samples: Sequence[Sample], pattern: str | None) -> np.ndarray:
    """For each sample, whether the model has learnt from it."""
    if model.learnt is not None:
        found = among(learnt_of(model, pattern), samples)
        # An export lists no groups, but its images give theirs away.
        groups = {sample.group for sample, is_learnt in zip(samples, found, strict=True) if is_learnt} - {""}
        return found | np.array([sample.group in groups for sample in samples], bool)
    # A run from before the lists knows only its validation images. Any image beside them may have trained.
    validated = model.validation_keys
    held_out = np.array([sample.key in validated for sample in samples], bool)
    return held_out.any() & ~held_out & np.array([s.split not in ("val", "test") for s in samples], bool)
