"""Decides which images train, validate and test."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.held_out import image_key
from segcli.data.lookalikes import near_duplicates
from segcli.data.notes import Notes
from segcli.errors import UserError
from segcli.wording import counted, some

DEFAULT_SHARE = 0.2
# Roboflow names the augmented copies of one photo x_jpg.rf.<hash>.
_ROBOFLOW_COPY = re.compile(r"(.+)\.rf\.[0-9a-f]{32}\.")


@dataclass
class Candidates:
    """The images to divide, with the split that the data gave each, if any."""

    names: Sequence[str]
    digests: Sequence[str]
    splits: Sequence[str | None]
    class_pixels: np.ndarray
    wholes: Sequence[str]
    """The stack or scene that each is part of, or ""."""
    thumbnails: Sequence[str]
    """Empty if near-duplicates are not to be looked for."""
    uncorrected: Collection[int] = ()
    """The images whose labels are not to be scored on."""
    pinned: frozenset[str] = frozenset()
    """The keys of the images that an earlier model was validated on."""


class Division(NamedTuple):
    indices: dict[str, list[int]]
    own_val: bool
    """Whether the validation split is the data's own."""
    pinned_val: bool
    """Whether it is that of the earlier model."""


def partition(images: Candidates, config: DataConfig, notes: Notes, training: bool = True) -> Division:
    splits = _given_splits(images, notes, training)
    held = {index for index, digest in enumerate(images.digests) if image_key(digest) in images.pinned}
    # An image that is meant for scoring does not train either, since it may be corrected later.
    unscored = [index for index in splits["train"] if index in images.uncorrected and index not in held]
    splits = {name: [i for i in indices if i not in images.uncorrected] for name, indices in splits.items()}
    own_val = bool(splits["val"]) and config.val_share is None and config.fold is None
    pool = sorted(splits["train"] + splits["val"])
    alike = list(near_duplicates(images.thumbnails))
    chosen = held.intersection(pool)
    pinned_val = not own_val and 0 < len(chosen) < len(pool) + len(unscored)
    if not own_val and pool:
        if not pinned_val:
            chosen = set() if config.val_share == 0 else _draw(images, pool, alike, config, notes)
        splits["train"] = [index for index in pool if index not in chosen]
        splits["val"] = sorted(chosen)
    splits["train"] = sorted(splits["train"] + unscored)
    if images.pinned:
        _compare_validation(images, splits, pinned_val, training, notes)
    _warn_of_leaks("image", images.digests, images.names, splits, notes)
    _warn_of_lookalikes(images, alike, splits, own_val, notes)
    if config.groups:
        _warn_of_leaks("group", _groups(images.names, config), images.names, splits, notes)
    return Division({name: indices for name, indices in splits.items() if indices}, own_val, pinned_val)


def _compare_validation(
    images: Candidates, splits: dict[str, list[int]], pinned_val: bool, training: bool, notes: Notes
) -> None:
    before, now = images.pinned, {image_key(images.digests[index]) for index in splits["val"]}
    earlier = f"the model's {counted(len(before), 'validation image')}"
    if pinned_val and now == before:
        notes.guesses.append(
            f"Validation keeps {earlier}, so scores compare (in a new run, data.split_seed draws anew)."
        )
    elif now != before and not before.isdisjoint(map(image_key, images.digests) if training else now):
        changes = ((len(before - now), "missing from val"), (len(now - before), "new"))
        notes.warnings.append(
            f"Scores do not compare with those on {earlier}: "
            f"{', '.join(f'{count:,} {change}' for count, change in changes if count)}. "
            "To compare, put the images and their labels back as they were."
        )
    elif now != before and training:
        notes.warnings.append(f"None of {earlier} is in this data, so scores do not compare with its own.")


def _given_splits(images: Candidates, notes: Notes, training: bool) -> dict[str, list[int]]:
    given: dict[str | None, list[int]] = defaultdict(list)
    for index, split in enumerate(images.splits):
        given[split].append(index)
    splits = {name: given[name] for name in ("train", "val", "test")}
    scored = images.class_pixels.sum(1) > 0
    if splits["test"] and scored.any() and not scored[splits["test"]].any():
        notes.guesses.append("The test split is skipped: every pixel of its masks is ignored.")
        splits["test"] = []
    if given[None] and any(splits.values()):
        placed = {images.digests[index] for indices in splits.values() for index in indices}
        loose = [index for index in given[None] if images.digests[index] not in placed]
        if copies := len(given[None]) - len(loose):
            notes.guesses.append(
                f"Skipped: {counted(copies, 'image')} outside the splits, with a copy inside one."
            )
        if loose:
            notes.guesses.append(
                f"Images outside the splits, such as {images.names[loose[0]]}, are for training."
            )
        given[None] = loose
    splits["train"] = sorted(splits["train"] + given[None])
    # As in MVTec, where the only defects are under test/.
    varied = (images.class_pixels[splits["train"]].sum(0) > 0).sum() > 1
    if not varied and (training or splits["train"]) and (splits["val"] or splits["test"]):
        donor = "val" if splits["val"] else "test"
        if not splits["train"] or (
            donor == "test" and (images.class_pixels[splits[donor]].sum(0) > 0).sum() > 1
        ):
            notes.guesses.append(
                f"There are no other labels to train on, so the {donor} split is used for training."
            )
            splits["train"], splits[donor] = sorted(splits["train"] + splits[donor]), []
    return splits


def _warn_of_leaks(
    what: str, keys: Sequence[str], names: Sequence[str], splits: dict[str, list[int]], notes: Notes
) -> None:
    first: dict[str, tuple[str, int]] = {}
    leaks = defaultdict(list)
    for split, indices in splits.items():
        for index in indices:
            other, twin = first.setdefault(keys[index], (split, index))
            if other != split and keys[index]:
                leaks[other, split].append(f"{names[twin]} and {names[index]}")
    for (other, split), twins in leaks.items():
        notes.warnings.append(
            f"The same {what} is in both {other} and {split}, which flatters the scores: {some(twins, 3)}."
        )


def _warn_of_lookalikes(
    images: Candidates, alike: list[list[int]], splits: dict[str, list[int]], own_val: bool, notes: Notes
) -> None:
    split_of = {index: split for split, indices in splits.items() for index in indices}
    leaks: dict[str, dict[int, str]] = defaultdict(dict)
    for members in alike:
        trained = [index for index in members if split_of.get(index) == "train"]
        copies = {images.digests[index] for index in trained}
        for index in members if trained else ():
            if split_of.get(index, "train") != "train" and images.digests[index] not in copies:
                leaks[split_of[index]][index] = f"{images.names[index]} like {images.names[trained[-1]]}"
    for split, twins in leaks.items():
        # A split that is drawn here would only take the next neighbour in place of an excluded one.
        is_given = own_val or split == "test"
        cure = "Leave them out with data.exclude." if is_given else "Add images of other scenes."
        notes.warnings.append(
            f"Near-duplicates of training images are in {split}, which flatters the scores: "
            f"{counted(len(twins), 'image')} ({some(twins.values(), 3)}). {cure}"
        )


def _groups(names: Sequence[str], config: DataConfig) -> list[str]:
    """Each name's group, or "" for none."""
    pattern = re.compile(config.groups) if config.groups else _ROBOFLOW_COPY
    matches = [pattern.search(name) for name in names]
    return ["/".join(filter(None, match.groups())) or match[0] if match else "" for match in matches]


def _units(
    images: Candidates, pool: list[int], together: Iterable[list[int]], config: DataConfig
) -> list[tuple[float, list[int]]]:
    """Sets of images that stay together, each with a lot from 0 to 1 that only its own names decide."""
    groups = _groups(images.names, config)
    if config.groups and (strays := [images.names[index] for index in pool if not groups[index]]):
        raise UserError(
            f"data.groups={config.groups} does not match {some(strays, 3)}. It must match every image's path."
        )
    parents = {index: index for index in pool}

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    first: dict[tuple[bool, str], int] = {}
    for index in pool:
        for key in ((False, images.digests[index]), (True, groups[index])):
            if key[1]:
                parents[root(index)] = root(first.setdefault(key, index))
    for linked in together:
        inside = [index for index in linked if index in parents]
        for index in inside[1:]:
            parents[root(index)] = root(inside[0])
    members = defaultdict(list)
    for index in pool:
        members[root(index)].append(index)
    units = []
    for indices in members.values():
        name = min(
            unicodedata.normalize("NFC", groups[i] or images.names[i].rpartition(".")[0]) for i in indices
        )
        digest = sha256(f"{config.split_seed}/{name}".encode("utf-8", "replace")).digest()
        units.append((int.from_bytes(digest[:6]) / 2**48, indices))
    return sorted(units)


def _units_in_order(
    images: Candidates,
    pool: list[int],
    series: list[list[int]],
    together: list[list[int]],
    config: DataConfig,
) -> list[tuple[float, list[int]]]:
    """As `_units`, but lots fall along each series, so that the share held out is one piece at its end."""
    lots = {index: 1 - (place + 0.5) / len(run) for run in series for place, index in enumerate(run)}
    return sorted(
        (lots.get(indices[0], lot), indices) for lot, indices in _units(images, pool, together, config)
    )


def _draw(
    images: Candidates, pool: list[int], alike: list[list[int]], config: DataConfig, notes: Notes
) -> set[int]:
    parts = defaultdict(list)
    for index in pool:
        if images.wholes[index]:
            parts[images.wholes[index]].append(index)
    units = _units(images, pool, [*alike, *parts.values()], config)
    # One stack, scene or video cannot go to one side as a whole.
    series = [indices for _, indices in units if len(indices) > len(pool) / 2]
    series = list(parts.values()) if parts and len(units) < config.folds else series
    in_order = bool(series and (alike or parts) and not config.groups)
    if in_order:
        in_series = {index for run in series for index in run}
        others = [linked for linked in alike if in_series.isdisjoint(linked)]
        units = _units_in_order(images, pool, series, others, config)
        notes.guesses.append(
            f"Images such as {images.names[series[0][0]]} form a series of neighbours, so validation takes "
            "them in one piece (data.groups)."
        )
    elif config.groups and len(units) < 2:
        units = _units(images, pool, [], config)
    elif alike:
        twins = some(sorted(images.names[index] for index in alike[0][:2]))
        notes.guesses.append(f"Near-duplicates, such as {twins}, stay on one side of the validation split.")
    what = "group" if config.groups else "distinct image"
    if config.fold is not None:
        if len(units) < config.folds:
            raise UserError(
                f"{counted(len(units), what)} cannot fill {config.folds} folds. Lower data.folds or --folds."
            )
        start, end = (len(units) * fold // config.folds for fold in (config.fold, config.fold + 1))
        fold = units[start:end] if in_order else units[config.fold :: config.folds]
        return {index for _, indices in fold for index in indices}
    if len(units) < 2:
        notes.warnings.append(f"There is no validation split, since there is only one {what}.")
        return set()
    share = config.val_share or DEFAULT_SHARE
    held = np.array([lot < share for lot, _ in units])
    if share < 0.5:  # Chance must not give most of a handful of images to validation.
        held[(len(units) - 1) // 2 :] = False
    held[0], held[-1] = True, False
    present = np.array([images.class_pixels[indices].any(0) for _, indices in units])
    _spread_classes(held, present, most=min(len(units) // 2, int(1.5 * share * len(units)) + 8))
    chosen = {
        index for (_, indices), is_held in zip(units, held, strict=True) if is_held for index in indices
    }
    notes.guesses.append(
        f"{len(chosen):,} of {counted(len(pool), 'image')} are held out for validation "
        "(data.val_share, data.groups)."
    )
    return chosen


def _spread_classes(held: np.ndarray, present: np.ndarray, most: int) -> None:
    """Moves units so that every class trains and, if it occurs twice, is validated too."""
    in_train, in_val = present[~held].sum(0), present[held].sum(0)

    def move(unit: int) -> None:
        step = -1 if held[unit] else 1
        in_train[present[unit]] -= step
        in_val[present[unit]] += step
        held[unit] = not held[unit]

    for column in np.flatnonzero(in_val > 0):
        if in_train[column] == 0:
            move(int(np.flatnonzero(held & present[:, column])[-1]))

    def hold_spare(among: np.ndarray) -> None:
        spares = (unit for unit in np.flatnonzero(among & ~held) if (in_train[present[unit]] > 1).all())
        if (spare := next(spares, None)) is not None:
            move(int(spare))

    for column in np.flatnonzero(in_train > 1):
        if in_val[column] == 0 and held.sum() < most:
            hold_spare(present[:, column])
    if not held.any():
        hold_spare(~held)
    if not held.any():
        move(0)
