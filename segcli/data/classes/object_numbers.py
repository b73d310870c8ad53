"""Tells masks whose values number objects from those whose values are classes, by how the values behave."""

from collections import Counter, defaultdict
from enum import Enum

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.mask_census import Census
from segcli.data.classes.table_fitting import void_labels
from segcli.data.notes import Notes
from segcli.data.spec import Label

MIN_TOUCHING = 0.1
"""From this fraction of objects that touch another of their class, a model learns to part them."""
_MIN_ONE_PIECE = 0.8
_MIN_EXPLAINED = 0.7
_MANY = 8
"""Few images show this many classes, each in one piece."""
_CROWD = 40


class Verdict(Enum):
    CLASSES, OBJECTS, DOUBT = range(3)


def are_numbered(files: Census, config: DataConfig, notes: Notes | None) -> bool:
    """Whether the values number objects. With `notes`, a doubt stops the run."""
    setting = str(config.instances).lower()
    if any(mask.numbered for mask in files.masks):
        return True
    if setting == "true":
        return _one_piece(_values(files)) >= 0.5 and len(files.totals("index").keys() - {0}) > 1
    if config.class_from == "values" or any(mask.lossy or mask.bands for mask in files.masks):
        return False
    verdict = _judge(files, bool(config.partial))
    if verdict is Verdict.DOUBT and setting == "auto" and notes:
        file, _ = max(zip(files.files, files.masks, strict=True), key=lambda pair: len(pair[1].labels))
        notes.doubt(
            f"The values in masks such as {file} may number objects, or be classes.",
            {"if each is one object": "data.instances=true", "if each is a class": "data.instances=false"},
        )
    return verdict is Verdict.OBJECTS


def _values(files: Census) -> list[dict[Label, int]]:
    """For each mask with anything in it, the pieces of each value."""
    blank = {0, *void_labels(set(files.totals("index")), indexed=False)}
    masks = (dict(zip(mask.labels, mask.pieces, strict=True)) for mask in files.masks)
    return [found for mask in masks if (found := {v: n for v, n in mask.items() if v not in blank})]


def _one_piece(masks: list[dict[Label, int]]) -> float:
    pieces = [count for mask in masks for count in mask.values()]
    return (pieces.count(1) + pieces.count(0)) / max(len(pieces), 1)  # A ring counts 0.


def _judge(files: Census, partial: bool) -> Verdict:
    masks = _values(files)
    sizes, distinct = Counter(map(len, masks)), set().union(*masks)
    if len(distinct) < 3 or max(sizes) < 2:
        return Verdict.CLASSES
    in_sequence = sum(mask.keys() == set(range(1, len(mask) + 1)) for mask in masks) >= 0.9 * len(masks)
    counted_up = in_sequence and max(sizes.values()) <= 0.75 * len(masks)
    # Classes that are absent leave gaps, so only counting gives so many lengths without one.
    surely_counted = counted_up and len(sizes) >= 4
    if _one_piece(masks) < _MIN_ONE_PIECE:
        return Verdict.DOUBT if surely_counted else Verdict.CLASSES
    own_look, own_place = _consistency(files)
    many, occurrences = max(sizes) >= _MANY, sum(map(len, masks))
    if counted_up and (not own_look or (surely_counted and many)):
        return Verdict.DOUBT if partial and not many else Verdict.OBJECTS  # One stroke a class is as likely.
    zeros = files.totals("index")[0]
    blank = zeros + sum(mask.without_data for mask in files.masks)
    if blank / len(files.masks) < 2 * (files.pixels - zeros) / occurrences:
        # No background lies around them, as in a street scene or a sheet of cells.
        return Verdict.DOUBT if many and in_sequence and not own_place else Verdict.CLASSES
    if max(sizes) > _CROWD or (many and not own_look and not own_place):
        return Verdict.OBJECTS
    may_be_chance = counted_up and len(masks) < 4
    never_recur = occurrences >= 12 and len(distinct) > 0.8 * occurrences
    interchangeable = in_sequence and not (own_look or own_place or partial)
    is_open = many or surely_counted or may_be_chance or never_recur or interchangeable
    return Verdict.DOUBT if is_open else Verdict.CLASSES


def _consistency(files: Census) -> tuple[bool, bool]:
    """Whether a value has its own size or look from file to file, and whether it has its own place."""
    seen = defaultdict(list)
    for mask in files.masks:
        for label, count, traits in zip(mask.labels, mask.counts, mask.traits, strict=False):
            seen[label].append([np.log(count), *traits, 0, 0, 0][:6])
    groups = [np.array(rows) for label, rows in seen.items() if label != 0 and len(rows) > 1]
    if len(groups) < 2:
        return False, False
    within = np.concatenate([group - group.mean(0) for group in groups]).var(0, ddof=len(groups))
    total = np.concatenate(groups).var(0, ddof=1)
    size, place, look = (
        bool(within[part].sum() + 1e-9 < (1 - _MIN_EXPLAINED) * total[part].sum())
        for part in (slice(1), slice(1, 3), slice(3, 6))
    )
    return size or look, place
