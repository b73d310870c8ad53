"""Pairs one class's predicted objects with its true ones, in one image."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from segcli.data import IGNORE
from segcli.objects.rules import Finder, pixels_of


class Counts(NamedTuple):
    truth: int
    found: int
    false: int


@dataclass(frozen=True)
class Matches:
    numbers: np.ndarray
    """Of the true objects that count."""
    pixels: np.ndarray
    found: np.ndarray
    predicted: np.ndarray
    """The numbers of the predicted objects that count: those with a partner, and then the false ones."""
    predicted_pixels: np.ndarray
    merged: int
    """True objects that lie mostly within one predicted object, together with another."""
    split: int
    """True objects that hold most of each of several predicted ones."""

    @property
    def objects(self) -> Counts:
        found = int(self.found.sum())
        return Counts(len(self.found), found, len(self.predicted_pixels) - found)

    @property
    def images(self) -> Counts:
        """As a check that passes or rejects the image, which need not point at the right place."""
        holds, flagged = len(self.found) > 0, len(self.predicted_pixels) > 0
        return Counts(int(holds), int(holds and flagged), int(flagged and not holds))


class Truth:
    """One class's true objects: the labels' own instances, or else what the finder makes of its pixels."""

    def __init__(self, mask: np.ndarray, index: int, instances: np.ndarray | None, finder: Finder) -> None:
        covered, self._ignored = mask == index, mask == IGNORE
        if instances is None:
            self.numbers = finder.parts(covered)
        else:
            self.numbers = np.zeros(mask.shape, np.int32)
            self.numbers[covered] = np.unique(instances[covered], return_inverse=True)[1] + 1
        self._covered, self._pixels = self.numbers > 0, pixels_of(self.numbers)
        self._counted = self._pixels >= finder.fewest_pixels

    def boxes(self) -> list[tuple[slice, slice]]:
        from scipy import ndimage  # Here, so that training does not wait for SciPy to load.

        return ndimage.find_objects(self.numbers)

    def match(self, predicted: np.ndarray, min_iou: float) -> Matches:
        """Each numbered object has one partner at most, and the pairs that overlap most are taken first."""
        areas = pixels_of(predicted)
        scored = areas - np.bincount(predicted[self._ignored], minlength=len(areas) + 1)[1:]
        both = self._covered & (predicted > 0)
        pairs = (self.numbers[both] - 1).astype(np.int64) * len(areas) + predicted[both] - 1
        pairs, shared = np.unique(pairs, return_counts=True)
        true, guessed = np.divmod(pairs, max(len(areas), 1))
        iou = shared / (self._pixels[true] + scored[guessed] - shared)
        partners, taken = np.full(len(self._pixels), -1), np.zeros(len(areas), bool)
        for pair in np.argsort(-iou, kind="stable")[: np.count_nonzero(iou >= min_iou)]:
            if partners[true[pair]] < 0 and not taken[guessed[pair]]:
                partners[true[pair]], taken[guessed[pair]] = guessed[pair], True
        # Neither a true speck nor its partner counts, nor a guess that lies mostly where nothing is known.
        counted, false = self._counted, ~taken & (2 * scored > areas)
        found = partners[counted] >= 0
        guesses = np.append(partners[counted][found], np.flatnonzero(false))
        swallowed = np.bincount(guessed[counted[true] & (2 * shared > self._pixels[true])])
        parts = np.bincount(true[counted[true] & (2 * shared > scored[guessed])])
        return Matches(
            np.flatnonzero(counted) + 1,
            self._pixels[counted],
            found,
            guesses + 1,
            scored[guesses],
            merged=int(swallowed[swallowed > 1].sum()),
            split=int(np.count_nonzero(parts > 1)),
        )
