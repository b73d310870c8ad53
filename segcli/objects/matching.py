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
    false: int
    predicted_pixels: int

    @property
    def objects(self) -> Counts:
        return Counts(len(self.found), int(self.found.sum()), self.false)

    @property
    def images(self) -> Counts:
        """As a check that passes or rejects the image, which need not point at the right place."""
        holds, flagged = len(self.found) > 0, self.found.any() or self.false > 0
        return Counts(int(holds), int(holds and flagged), int(flagged and not holds))


class Truth:
    """One class's true objects: the labels' own instances, or else what the finder makes of its pixels."""

    def __init__(self, mask: np.ndarray, index: int, instances: np.ndarray | None, finder: Finder) -> None:
        covered, self._ignored, self._finder = mask == index, mask == IGNORE, finder
        if instances is None:
            self.numbers = Finder(finder.pixel, 0, finder.split_touching).numbers(covered)
        else:
            self.numbers = np.zeros(mask.shape, np.int32)
            self.numbers[covered] = np.unique(instances[covered], return_inverse=True)[1] + 1
        self._covered, self._pixels = covered, pixels_of(self.numbers)

    def boxes(self) -> list[tuple[slice, slice]]:
        from scipy import ndimage  # Here, so that training does not wait for SciPy to load.

        return ndimage.find_objects(self.numbers)

    def match(self, covered: np.ndarray, least_iou: float) -> Matches:
        """Each object has one partner at most, and the pairs that overlap most are taken first."""
        predicted = self._finder.numbers(covered)
        whole = pixels_of(predicted)
        scored = whole - np.bincount(predicted[self._ignored], minlength=len(whole) + 1)[1:]
        both = self._covered & (predicted > 0)
        pairs = (self.numbers[both] - 1).astype(np.int64) * len(whole) + predicted[both] - 1
        pairs, shared = np.unique(pairs, return_counts=True)
        true, guessed = np.divmod(pairs, max(len(whole), 1))
        iou = shared / (self._pixels[true] + scored[guessed] - shared)
        partners, taken = np.full(len(self._pixels), -1), np.zeros(len(whole), bool)
        for pair in np.argsort(-iou, kind="stable")[: np.count_nonzero(iou >= least_iou)]:
            if partners[true[pair]] < 0 and not taken[guessed[pair]]:
                partners[true[pair]], taken[guessed[pair]] = guessed[pair], True
        # Neither a true speck nor its partner counts, nor a guess that lies mostly where nothing is known.
        counts, false = self._pixels >= self._finder.fewest_pixels, ~taken & (2 * scored > whole)
        found = partners[counts] >= 0
        pixels = scored[partners[counts][found]].sum() + scored[false].sum()
        return Matches(np.flatnonzero(counts) + 1, self._pixels[counts], found, int(false.sum()), int(pixels))
