"""Boundary F1: how well the contours of a prediction follow those of the truth."""

import math

import numpy as np
from numpy.typing import NDArray

from segcli.data import IGNORE

TOLERANCE = 0.0075
"""The distance within which two contours match, as a share of the image's diagonal."""

Labels = NDArray[np.integer]


def boundary_f1(truth: Labels, prediction: Labels) -> float:
    """The mean over the classes in the truth; NaN when every pixel is ignored."""
    ignored = truth == IGNORE
    # Blanked in both maps, so that nothing predicted under ignored pixels counts.
    prediction = np.where(ignored, np.int16(IGNORE), prediction)
    tolerance = TOLERANCE * math.hypot(*truth.shape)
    # Each label gets a plane of its own, with a margin that no search crosses.
    height, width = (side + math.ceil(tolerance) for side in truth.shape)
    true, predicted = (_contours(labels, height, width) for labels in (truth, prediction))
    if not true.size:
        # One label fills the image, so the only right answer is the same.
        return math.nan if ignored.all() else float(np.array_equal(truth, prediction))
    classes = int(true[-1] // (height * width)) + 1

    def by_class(places: Labels) -> Labels:
        return np.diff(places.searchsorted(np.arange(classes + 1) * height * width))

    precision, recall = (
        (by_class(own) - by_class(_far(own, others, tolerance, width))) / by_class(own).clip(min=1)
        for own, others in ((predicted, true), (true, predicted))
    )
    scores = 2 * precision * recall / np.where(precision, precision + recall, 1)
    return float(scores[by_class(true) > 0].mean())


def _contours(labels: Labels, height: int, width: int) -> Labels:
    """The pixels with another label above, below or beside them, as sorted places in the planes."""
    on_contour = np.zeros_like(labels, dtype=bool)
    for values, marks in (labels, on_contour), (labels.T, on_contour.T):
        changes = values[1:] != values[:-1]
        marks[1:] |= changes
        marks[:-1] |= changes
    rows, columns = np.divmod(np.flatnonzero(on_contour & (labels != IGNORE)), labels.shape[1])
    return np.sort((labels[rows, columns].astype(np.int64) * height + rows) * width + columns)


def _far(places: Labels, others: Labels, tolerance: float, width: int) -> Labels:
    """Those that have none of the others within a disc, each row of which is one range of places."""
    others = np.append(others, np.iinfo(np.int64).max)
    for down in sorted(range(-int(tolerance), int(tolerance) + 1), key=abs):
        middles, across = places + down * width, math.isqrt(int(tolerance**2) - down**2)
        places = places[others[others.searchsorted(middles - across)] > middles + across]
    return places
