"""Tells masks whose values number objects from those whose values are classes, by how the values behave."""

from collections import Counter, defaultdict
from enum import Enum
from itertools import pairwise
from pathlib import Path

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.mask_census import Census
from segcli.data.classes.table_fitting import void_labels
from segcli.data.notes import Notes
from segcli.data.spec import Label

MIN_TOUCHING = 0.1
"""From this fraction of objects that touch another of their class, a model learns to part them."""
_MIN_ONE_PIECE = 0.8
_OWN, _FAINT = 0.7, 0.1
"""Fractions of a trait's variance that the values explain."""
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
            {"if each is one object": "data.instances=true", "if each is a class": "data.class_from=values"},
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
    sizes, distinct, occurrences = Counter(map(len, masks)), set().union(*masks), sum(map(len, masks))
    never_recur = occurrences >= 12 and len(distinct) > 0.8 * occurrences
    if len(distinct) < 2 or (max(sizes) < 2 and not never_recur):
        return Verdict.CLASSES
    many, few_files, one_piece = max(sizes) >= _MANY, len(masks) < 4, _one_piece(masks)
    in_sequence = sum(_is_range(mask, 1) for mask in masks) >= 0.9 * len(masks)
    counted_up = in_sequence and max(sizes.values()) <= 0.75 * len(masks)
    # Classes that are absent leave gaps, so only counting gives so many lengths without one.
    surely_counted = counted_up and len(sizes) >= 4
    zeros = files.totals("index")[0]
    blank = zeros + sum(mask.without_data for mask in files.masks)
    # A street scene has no background around its parts, and nor has a sheet of cells.
    surrounded = blank / len(files.masks) >= 2 * (files.pixels - zeros) / occurrences
    if one_piece < _MIN_ONE_PIECE:
        # Objects that hide each other fall into pieces, which are larger than the levels of a blurred edge.
        is_large = np.median([count for mask in files.masks for count in mask.counts]) > 64
        may_overlap = (
            few_files and in_sequence and max(sizes) > 3 and one_piece > 0.25 and is_large and surrounded
        )
        return Verdict.DOUBT if surely_counted or may_overlap else Verdict.CLASSES
    look, place = _consistency(files)
    own_look, own_place = look > _OWN, place > _OWN
    if len(distinct) == 2:
        alike = counted_up and len(masks) >= 10 and max(look, place) < _FAINT and not partial
        return Verdict.DOUBT if alike else Verdict.CLASSES
    if counted_up and (not own_look or (surely_counted and many)):
        # Vertebrae are counted too, but keep their places. Cellpose's names for its files settle that.
        placed = own_place and not all(Path(file).stem.endswith("_masks") for file in files.files)
        return Verdict.DOUBT if placed or (partial and not many) else Verdict.OBJECTS
    if not surrounded:
        has_gaps = any(mask.labels[:1] == [0] and mask.pieces[0] > 3 for mask in files.masks)
        heaped = has_gaps and (counted_up or few_files)
        return Verdict.DOUBT if (many or heaped) and in_sequence and not own_place else Verdict.CLASSES
    if (own_look or own_place) and not (in_sequence or never_recur) and _come_and_go(masks):
        return Verdict.CLASSES  # Teeth, say. A cell that is tracked through a film does not come back.
    # Files that show different parts of a spine share runs of values.
    windows = not (in_sequence or never_recur) and all(_is_range(mask) for mask in masks)
    if max(sizes) > _CROWD or (many and not (own_look or own_place or windows)):
        return Verdict.OBJECTS
    interchangeable = (in_sequence or max(sizes) > 3) and not (own_look or own_place or partial)
    is_open = many or surely_counted or (counted_up and few_files) or never_recur or interchangeable
    return Verdict.DOUBT if is_open else Verdict.CLASSES


def _is_range(values: dict[Label, int], first: int | None = None) -> bool:
    first = first or min((value for value in values if isinstance(value, int)), default=0)
    return values.keys() == set(range(first, first + len(values)))


def _come_and_go(masks: list[dict[Label, int]]) -> bool:
    """Whether many values return after a file without them."""
    arrivals = Counter(value for old, new in pairwise([{}, *masks]) for value in new if value not in old)
    return 4 * sum(count > 1 for count in arrivals.values()) > len(arrivals)


def _consistency(files: Census) -> tuple[float, float]:
    """How far a value has its own size or look from file to file, and how far its own place."""
    seen = defaultdict(list)
    for mask in files.masks:
        for label, count, traits in zip(mask.labels, mask.counts, mask.traits, strict=False):
            seen[label].append([np.log(count), *traits, 0, 0, 0][:6])
    groups = [np.array(rows) for label, rows in seen.items() if label != 0 and len(rows) > 1]
    if len(groups) < 2:
        return 0, 0
    within = np.concatenate([group - group.mean(0) for group in groups]).var(0, ddof=len(groups))
    total = np.concatenate(groups).var(0, ddof=1)
    size, place, look = (
        1 - (within[part].sum() + 1e-9) / (total[part].sum() + 1e-9)
        for part in (slice(1), slice(1, 3), slice(3, 6))
    )
    return max(size, look), place
