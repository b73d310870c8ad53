"""Decides which images train, validate and test."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import compress
from typing import NamedTuple

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.grouping import grouped
from segcli.data.learnt import gaps_to, learnt_by, learnt_from
from segcli.data.lookalikes import COPY, NEAR, near_duplicates
from segcli.data.notes import Notes, named
from segcli.data.samples import Sample
from segcli.data.spec import DataSpec
from segcli.errors import UserError
from segcli.wording import counted, some

DEFAULT_SHARE = 0.2
SPLITS = ("train", "val", "test")

Indices = dict[str, list[int]]
"""The places of each split's samples. An empty split has no entry."""


class Unit(NamedTuple):
    """Images that stay on one side."""

    rank: float
    """From 0 to 1. The lowest are held out."""
    members: list[int]


def split_settings(config: DataConfig) -> str:
    return " ".join(
        f"{key}={getattr(config, key)}" for key in ("val_share", "split_seed", "groups", "fold", "folds")
    )


def has_own_validation(samples: Iterable[Sample], config: DataConfig) -> bool:
    return config.val_share is None and config.fold is None and any(s.split == "val" for s in samples)


def keeps_split_of(model: DataSpec, config: DataConfig) -> bool:
    """Other settings ask for another split. Those that were left out do not."""
    return split_settings(config) in (model.split_settings, split_settings(DataConfig()))


def split_for_training(
    samples: Sequence[Sample],
    config: DataConfig,
    parents: Sequence[DataSpec],
    groups: str | None,
    notes: Notes,
) -> Indices:
    """Validates on what a parent was validated on, and never on what any has learnt."""
    learnt = frozenset(int(i) for each in parents for i in np.flatnonzero(learnt_by(each, samples, groups)))
    earlier = [
        each.validation_keys for each in parents if keeps_split_of(each, config) and config.fold is None
    ]
    present = {sample.key for sample in samples}
    pinned = max(earlier, key=lambda keys: (bool(keys & present), bool(keys)), default=frozenset[str]())
    return Splitter(samples, config, notes, pinned, learnt).divide()


@dataclass
class Splitter:
    samples: Sequence[Sample]
    config: DataConfig
    notes: Notes
    pinned: frozenset[str] = frozenset()
    """The keys of the images that an earlier model was validated on."""
    learnt: frozenset[int] = frozenset()
    """The images that the models which this one starts from have learnt."""
    new_run: bool = True
    """Otherwise the splits are a trained model's, and nothing is taken out of them."""
    trained_on: bool = True
    """False for data that a model is only scored on, which needs no training split."""
    unlisted: bool = False
    """Whether to draw as runs did that stored neither a list nor their validation images."""

    def divide(self) -> Indices:
        splits = self._given()
        unchecked = {i for i, sample in enumerate(self.samples) if sample.is_unchecked(self.config)}
        # An image that is meant for scoring does not train either, since it may be corrected later.
        waiting = {i for i in unchecked if self.samples[i].key in self.pinned}
        only_train = [index for index in splits["train"] if index in unchecked - waiting]
        train, val, test = ([i for i in members if i not in unchecked] for members in splits.values())
        own = has_own_validation((self.samples[index] for index in val), self.config)
        hashes = [{self.samples[index].look.hash for index in each} for each in (train + only_train, val)]
        if own and self.new_run and train and hashes[0] <= hashes[1]:
            self.notes.guess("The validation split repeats the training images, so one is drawn.")
            own, val = False, []
        if own:
            val = self._unlearnt([Unit(0, [index]) for index in val])[1]
        elif pool := sorted(train + val):
            val = self._validation(pool, bool(only_train))
            train = sorted(set(pool).difference(val))
        train = sorted(train + only_train)
        if self.new_run:
            train = self._without_twins(train, given=val + test if own else test, drawn=[] if own else val)
            self._compare_validation({self.samples[index].key for index in val})
        return {name: members for name, members in zip(splits, (train, val, test), strict=True) if members}

    def _pixels(self, indices: Sequence[int]) -> np.ndarray:
        """Of each class."""
        return sum((self.samples[index].counts for index in indices), 0 * self.samples[0].counts)[:-1]

    def _names(self, indices: Iterable[int]) -> str:
        return named([self.samples[index].name for index in indices])

    def _given(self) -> Indices:
        given = grouped((sample.split, index) for index, sample in enumerate(self.samples))
        others = [index for index, sample in enumerate(self.samples) if sample.split != "test"]
        splits, guesses = {name: given[name] for name in SPLITS}, self.notes.guesses
        if splits["test"] and not self._pixels(splits["test"]).any() and self._pixels(others).any():
            guesses.append("The test split is skipped: every pixel of its masks is ignored.")
            splits["test"] = []
        loose = given[None]
        if loose and any(splits.values()):
            placed = {self.samples[index].key for members in splits.values() for index in members}
            if repeated := [index for index in loose if self.samples[index].key in placed]:
                guesses.append(
                    f"Skipped, outside the splits and with a copy inside: {self._names(repeated)}."
                )
            if loose := [index for index in loose if self.samples[index].key not in placed]:
                guesses.append(f"Images outside the splits are for training: {self._names(loose)}.")
        splits["train"] = train = sorted(splits["train"] + loose)
        # As in MVTec, where the only defects are under test/.
        donor = "val" if splits["val"] else "test"
        ours, theirs = (np.count_nonzero(self._pixels(each)) for each in (train, splits[donor]))
        if splits[donor] and (donor == "test" and ours < 2 <= theirs if train else self.trained_on):
            guesses.append(
                f"There are no other labels to train on, so the {donor} split is used for training."
            )
            splits["train"], splits[donor] = sorted(train + splits[donor]), []
        return splits

    def _gaps(self, train: list[int], held_out: list[int]) -> np.ndarray:
        return gaps_to(learnt_from([self.samples[i] for i in held_out]), [self.samples[i] for i in train])

    def _without_twins(self, train: list[int], given: list[int], drawn: list[int]) -> list[int]:
        gaps = self._gaps(train, given)
        is_twin = np.minimum(gaps, self._gaps(train, drawn)) < COPY
        twins = self._names(compress(train, is_twin))
        why = f"as copies of a validation or test image, or in its group: {twins}"
        if train and is_twin.all():
            raise UserError(
                f"No image is left to train on. These are left out, {why}. "
                "Add other images, correct data.groups, or leave the copies out with data.exclude."
            )
        if is_twin.any():
            self.notes.guess(f"Left out of training, {why}.")
        # Other frames of one scene are no copies, so the split of the data's owners stands.
        if near := list(compress(train, (gaps < NEAR) & ~is_twin)):
            self.notes.warnings.append(
                f"The data's own splits score scenes that also train, in {self._names(near)}. For a score on "
                "new scenes, leave these out with data.exclude, or name each scene with data.groups."
            )
        return list(compress(train, ~is_twin))

    def _unlearnt(self, units: list[Unit]) -> tuple[list[Unit], list[int]]:
        """The units that are fit to validate on, and their images."""
        kept = [unit for unit in units if self.learnt.isdisjoint(unit.members)]
        lost = [i for unit in units if not self.learnt.isdisjoint(unit.members) for i in unit.members]
        which = f"the model of --init or --teacher has learnt from them: {self._names(sorted(lost))}"
        if lost and not kept:
            raise UserError(
                f"No image is left to validate on, since {which}. Add labelled images that it has not seen, "
                "or train without a score: data.val_share=0."
            )
        if lost:
            self.notes.guess(f"Not validated on, since {which}.")
        return kept, sorted(index for unit in kept for index in unit.members)

    def _compare_validation(self, now: set[str]) -> None:
        earlier = f"the model's {counted(len(self.pinned), 'validation image')}"
        if self.pinned and now == self.pinned:
            self.notes.guess(f"Validation keeps {earlier}, so scores compare (data.split_seed).")
        elif self.pinned:
            changes = ((len(self.pinned - now), "missing from val"), (len(now - self.pinned), "new"))
            listed = ", ".join(f"{count:,} {change}" for count, change in changes if count)
            self.notes.warnings.append(f"Scores do not compare with those on {earlier}: {listed}.")

    def _validation(self, pool: list[int], others_train: bool) -> list[int]:
        if self.config.val_share == 0:
            return []
        # Scores on strokes miss the edges, where most mistakes are.
        full = [index for index in pool if not self.samples[index].is_strokes]
        candidates = set(full if full and self.new_run else pool)
        kept = [
            i for i in pool if self.samples[i].key in self.pinned and i in candidates and i not in self.learnt
        ]
        if kept and (len(kept) < len(pool) or others_train):
            return kept
        every, in_order = self._units(pool)
        what = "group" if self.config.groups else "distinct image"
        if len(every) < 2 and self.config.fold is None:
            self.notes.warnings.append(f"There is no validation split, since there is only one {what}.")
            return []
        units, images = self._unlearnt(
            [unit for unit in every if candidates.issuperset(unit.members)] or every
        )
        fold, folds = self.config.fold, self.config.folds
        if fold is None:
            chosen = self._draw(units, sorted(set(pool).difference(images)), len(pool) - len(candidates))
            if in_order and self.new_run:  # The cut may have fallen between two copies.
                rest = sorted(set(images).difference(chosen))
                twins = list(compress(rest, self._gaps(rest, chosen) < COPY))
                chosen = sorted(chosen + twins) if len(twins) < len(rest) else chosen
            among_full = ", from those with whole labels" * (len(candidates) < len(pool))
            self.notes.guess(
                f"{len(chosen):,} of {counted(len(pool), 'image')} are held out for validation{among_full} "
                "(data.val_share, data.groups)."
            )
            return chosen
        if len(units) < folds:
            raise UserError(
                f"{counted(len(units), what)}{' that no earlier model has learnt' * bool(self.learnt)} "
                f"cannot fill {folds} folds. Lower data.folds or --folds."
            )
        piece = units[len(units) * fold // folds : len(units) * (fold + 1) // folds]
        return sorted(index for unit in (piece if in_order else units[fold::folds]) for index in unit.members)

    def _units(self, pool: list[int]) -> tuple[list[Unit], bool]:
        """In the order of their ranks, and whether those run along series of neighbours."""
        samples, config = self.samples, self.config
        if config.groups and (strays := [samples[i].name for i in pool if not samples[i].group]):
            raise UserError(
                f"data.groups={config.groups} does not match {some(strays, 3)}. It must match every path."
            )
        alike = [
            [pool[i] for i in near] for near in near_duplicates([samples[i].image.thumbnail for i in pool])
        ]
        pieces = (i for i in pool if samples[i].scene or samples[i].page is not None)
        parts = list(grouped((samples[i].images, i) for i in pieces).values())
        units = self._joined(pool, alike + parts)
        # One stack, scene or video cannot go to one side as a whole.
        series = [unit.members for unit in units if len(unit.members) > len(pool) / 2]
        series = parts if parts and len(units) < config.folds else series
        has_groups = bool(config.groups) or (
            len({samples[i].group for i in pool}) > 1 and all(samples[i].group for i in pool)
        )
        if series and (alike or parts) and not has_groups:
            ranks = {i: 1 - (place + 0.5) / len(run) for run in series for place, i in enumerate(run)}
            units = self._joined(pool, [near for near in alike if ranks.keys().isdisjoint(near)])
            self.notes.guess(
                f"Images such as {samples[series[0][0]].name} form a series of neighbours, so validation "
                "takes them in one piece (data.groups)."
            )
            return sorted(Unit(ranks.get(members[0], rank), members) for rank, members in units), True
        if has_groups and len(units) < 2:
            return self._joined(pool, []), False
        if alike:
            twins = some(samples[index].name for index in alike[0][:2])
            self.notes.guess(f"Near-duplicates, such as {twins}, stay on one side of the split.")
        return units, False

    def _joined(self, pool: list[int], together: list[list[int]]) -> list[Unit]:
        """Only a unit's own names decide its rank, so that other files do not reshuffle the split."""
        samples, components = self.samples, {index: index for index in pool}
        together = [*together, *grouped((samples[i].look.hash, i) for i in pool).values()]
        together += grouped((samples[i].group, i) for i in pool if samples[i].group).values()
        if links := [(linked[0], index) for linked in together for index in linked[1:]]:
            from scipy.sparse import coo_array, csgraph

            graph = coo_array((np.ones(len(links), bool), np.transpose(links)), (len(samples),) * 2)
            components = dict(enumerate(csgraph.connected_components(graph, directed=False)[1].tolist()))
        units = []
        for members in grouped((components[index], index) for index in pool).values():
            names = (samples[i].group or samples[i].name.rpartition(".")[0] for i in members)
            name = min(unicodedata.normalize("NFC", name) for name in names)
            digest = sha256(f"{self.config.split_seed}/{name}".encode("utf-8", "replace")).digest()
            units.append(Unit(int.from_bytes(digest[:6]) / 2**48, members))
        return sorted(units)

    def _draw(self, units: list[Unit], training: list[int], strokes: int) -> list[int]:
        """The stated share of the units' images and `strokes` more. Those of `training` train in any case."""
        share = self.config.val_share or DEFAULT_SHARE
        totals = np.cumsum([len(unit.members) for unit in units])
        count = int(np.abs(totals - share * (totals[-1] + strokes) - 1e-6).argmin()) + 1
        limit = count + (count + 1) // 2
        if self.unlisted:
            count, limit = sum(unit.rank < share for unit in units), int(1.5 * share * len(units)) + 8
        count = min(count, (len(units) - 1) // 2 if share < 0.5 else len(units) - 1)
        held = np.arange(len(units)) < max(count, 1)
        present = np.array([self._pixels(unit.members) > 0 for unit in units])
        _spread_classes(
            held, present, self._pixels(training) > 0, min(limit, len(units) // 2), not self.unlisted
        )
        return sorted(index for place in np.flatnonzero(held) for index in units[place].members)


def _spread_classes(
    held: np.ndarray, present: np.ndarray, trained: np.ndarray, limit: int, swap: bool
) -> None:
    """Moves units so that every class trains and, if it occurs twice, is validated too.

    With `swap`, another unit goes the opposite way wherever that costs no class, which keeps the share.
    """
    in_train, in_val, wanted = present[~held].sum(0) + trained, present[held].sum(0), held.sum()

    def move(unit: int) -> None:
        step = -1 if held[unit] else 1
        in_train[present[unit]] -= step
        in_val[present[unit]] += step
        held[unit] = not held[unit]

    def move_spare(units: np.ndarray, on_their_side: np.ndarray) -> bool:
        spare = next((unit for unit in units if (on_their_side[present[unit]] > 1).all()), None)
        if spare is not None:
            move(spare)
        return spare is not None

    for column in np.flatnonzero(in_val > 0):
        if in_train[column] == 0:
            move(int(np.flatnonzero(held & present[:, column])[-1]))
    for column in np.flatnonzero(in_train > 1):
        if in_val[column] == 0 and held.sum() < limit:
            move_spare(np.flatnonzero(present[:, column] & ~held), in_train)
        if swap and held.sum() > wanted:
            move_spare(np.flatnonzero(held)[::-1], in_val)
    while held.sum() < (wanted if swap else 1) and move_spare(np.flatnonzero(~held), in_train):
        pass
    if not held.any():
        move(0)
