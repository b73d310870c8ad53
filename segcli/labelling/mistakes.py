"""Tries the usual mistakes on an image's labels: would undoing one bring them nearer to what is expected?

A score is about what undoing it gains, in IoU summed over the classes. So 1 is one class's worth.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from segcli.data import IGNORE, Split, background_of
from segcli.features.probe import STEP
from segcli.labelling.expectations import Expectation

SLACK = 0.25  # of a class's median area, added to its union, so that a speck does not count as a whole class
CHANCE = 0.05  # The best of many tries always gains a little: about this share of the disagreement.
SURE_LEAD = 6.0  # in logits
MAX_SHIFT = 0.1  # of the image's longer side
SHIFT_GRID, SHIFT_PIXELS = 8, 1500
FLIPS = {"flipped left to right": (1,), "flipped upside down": (0,), "turned by 180°": (0, 1)}


class Mistake(NamedTuple):
    score: float
    kind: str  # swapped, flipped, shifted, missing, extra or none
    reason: str
    box: tuple[int, int, int, int] | None = None  # left, top, right and bottom, in the image's own pixels


class Judge:
    def __init__(self, split: Split) -> None:
        self.names, self.background = split.spec.titles, background_of(split.spec)
        self.pixels_per_step = STEP / split.spec.scale
        areas = [np.median(pixels[pixels > 0]) if pixels.any() else 0 for pixels in split.class_pixels.T]
        self.median_area = np.maximum(np.array(areas) / self.pixels_per_step**2, 40)

    def likeliest(self, found: Expectation) -> Mistake:
        mistakes = [Mistake(0.0, "none", "nothing stands out")]
        if (found.labels != IGNORE).any():
            confusion = self._confusion(found.labels, found.expected)
            mistakes += [
                *self._swaps(confusion),
                *self._moves(found, confusion),
                *self._regions(found, confusion),
            ]
        return max(mistakes, key=lambda mistake: mistake.score)

    def _confusion(self, labels: np.ndarray, expected: np.ndarray) -> np.ndarray:
        classes = len(self.names)
        pairs = (labels.astype(np.int32) - IGNORE) * classes + expected
        return np.bincount(pairs.ravel(), minlength=(classes + 1) * classes).reshape(-1, classes)[1:]

    def _errors(self, confusion: np.ndarray) -> np.ndarray:
        """One minus the IoU of each labelled class with each expected class."""
        either = confusion.sum(1)[:, None] + confusion.sum(0) - confusion
        return (either - confusion) / (either + SLACK * self.median_area)

    def _swaps(self, confusion: np.ndarray) -> Iterator[Mistake]:
        errors = self._errors(confusion)
        gains = (errors.diagonal() - errors) * (confusion > 0)
        gains = (gains + gains.T) * (np.minimum(gains, gains.T) > 0)  # Both must gain.
        first, second = np.unravel_index(gains.argmax(), gains.shape)
        score = gains.max() - CHANCE * (errors.trace() - gains.max())
        yield Mistake(float(score), "swapped", f"{self.names[first]} and {self.names[second]} seem swapped")

    def _moves(self, found: Expectation, confusion: np.ndarray) -> Iterator[Mistake]:
        before = self._errors(confusion).trace()

        def gain(labels: np.ndarray) -> float:
            after = self._errors(self._confusion(labels, found.expected)).trace()
            return float(before - (1 + CHANCE) * after)

        for flip, axes in FLIPS.items():
            yield Mistake(gain(np.flip(found.labels, axes)), "flipped", f"the mask seems {flip}")
        shift = _best_shift(found)
        rows, columns = (
            (np.arange(side) - by).clip(0, side - 1)
            for side, by in zip(found.labels.shape, shift, strict=True)
        )
        ways = (
            f"{abs(by) * self.pixels_per_step:.0f} px too {words[int(by > 0)]}"
            for by, words in zip(shift, (("low", "high"), ("far right", "far left")), strict=True)
            if by
        )
        reason = f"the mask seems shifted: about {' and '.join(ways)}"
        yield Mistake(gain(found.labels[rows][:, columns]), "shifted", reason)

    def _regions(self, found: Expectation, confusion: np.ndarray) -> Iterator[Mistake]:
        """Expected objects that the labels lack. One that is only outlined otherwise counts for little."""
        labels, expected, lead = found
        for index in np.flatnonzero(confusion.sum(0) > confusion.diagonal()):
            objects, count = ndimage.label(expected == index, np.ones((3, 3)))
            inside = (objects > 0) & (labels != IGNORE)
            numbers, differs = objects[inside], labels[inside] != index
            sureness = np.minimum(lead[inside].astype(np.float32) / SURE_LEAD, 1)
            sizes, lacking, evidence = (
                np.bincount(numbers, weights, count + 1) for weights in (None, differs, differs * sureness)
            )
            evidence *= (lacking / sizes.clip(1)) ** 2
            # Objects add up only where none of the class is labelled, or every false speck would.
            counted = [evidence.argmax()] if confusion[index].any() else slice(None)
            score = float(evidence[counted].sum() / (lacking[counted].sum() + self.median_area[index]))
            rows, columns = np.nonzero((objects == evidence.argmax()) & inside & (labels != index))
            if len(rows):
                given = int(np.bincount(labels[rows, columns]).argmax())
                edges = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                left, top, right, bottom = (round(edge * self.pixels_per_step) for edge in edges)
                kind, what = self._describe(given, int(index))
                where = f"around x={(left + right) // 2}, y={(top + bottom) // 2}"
                yield Mistake(score, kind, f"{what}, {where}", (left, top, right, bottom))

    def _describe(self, given: int, expected: int) -> tuple[str, str]:
        if expected == self.background:
            return "extra", f"{self.names[given]} is labelled where there seems to be none"
        if given == self.background:
            return "missing", f"{self.names[expected]} seems to be missing"
        return "missing", f"{self.names[expected]} seems to be missing, or labelled as {self.names[given]}"


def _best_shift(found: Expectation) -> np.ndarray:
    """Down and across, for the labels to fit best. It tries as many pixels of each class, on finer grids."""
    places = np.flatnonzero(found.labels != IGNORE)
    classes = found.labels.ravel()[places]
    weights = np.cumsum(1 / np.bincount(classes)[classes])
    chosen = np.searchsorted(weights, (np.arange(SHIFT_PIXELS) + 0.5) / SHIFT_PIXELS * weights[-1])
    shape, best = found.labels.shape, np.zeros(2, int)
    step, reach = max(round(MAX_SHIFT * max(shape) / SHIFT_GRID), 1), SHIFT_GRID
    while True:
        grid = np.arange(-reach, reach + 1) * step
        rows, columns = (
            (starts + (grid + by)[:, None]).clip(0, side - 1)
            for starts, by, side in zip(np.unravel_index(places[chosen], shape), best, shape, strict=True)
        )
        hits = (found.expected[rows[:, None], columns] == classes[chosen]).sum(2)
        shortest_first = hits - np.hypot(grid[:, None], grid) / (2 * grid[-1])
        best += grid[list(np.unravel_index(shortest_first.argmax(), hits.shape))]
        if step == 1:
            return best
        step, reach = max(step // 3, 1), 2
