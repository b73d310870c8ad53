"""Boundary F1: how well the contours of a prediction follow those of the truth."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from segcli.data import IGNORE
from segcli.evaluation.scores import mean_of_known

TOLERANCE = 0.0075
"""The distance within which two contours match, as a share of the image's diagonal."""

Labels = NDArray[np.integer]


def boundary_f1(truth: Labels, prediction: Labels) -> float:
    """The mean over the classes in the truth; NaN when every pixel is ignored."""
    ignored = truth == IGNORE
    # Blanked in both maps, so that nothing predicted under ignored pixels counts.
    prediction = np.where(ignored, np.int16(IGNORE), prediction)
    tolerance = TOLERANCE * math.hypot(*truth.shape)
    true_contours, predicted_contours = _Contours(truth), _Contours(prediction)
    if not true_contours.labels.size:
        # One label fills the image, so the only right answer is the same.
        return math.nan if ignored.all() else float(np.array_equal(truth, prediction))
    classes = np.setdiff1d(true_contours.labels, [IGNORE])
    return mean_of_known([_f1(true_contours.of(c), predicted_contours.of(c), tolerance) for c in classes])


class _Contours:
    """The pixels that have another label above, below or beside them."""

    def __init__(self, labels: Labels) -> None:
        self._width = labels.shape[1]
        on_contour = np.zeros_like(labels, dtype=bool)
        for values, marks in (labels, on_contour), (labels.T, on_contour.T):
            changes = values[1:] != values[:-1]
            marks[1:] |= changes
            marks[:-1] |= changes
        self._positions = np.flatnonzero(on_contour)
        self.labels = labels[on_contour]

    def of(self, label: int) -> Labels:
        positions = self._positions[self.labels == label]
        return np.column_stack(np.divmod(positions, self._width))


def _f1(truth: Labels, predicted: Labels, tolerance: float) -> float:
    if not len(predicted):
        return 0.0
    precision = _share_near(predicted, truth, tolerance)
    recall = _share_near(truth, predicted, tolerance)
    return 2 * precision * recall / (precision + recall) if precision else 0.0


def _share_near(points: Labels, others: Labels, tolerance: float) -> float:
    tree = KDTree(others, balanced_tree=False)
    distances, _ = tree.query(points, distance_upper_bound=tolerance + 1)
    return float(np.mean(distances <= tolerance))
