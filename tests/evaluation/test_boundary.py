import math

import numpy as np
import pytest

from segcli.data import IGNORE
from segcli.evaluation.boundary import boundary_f1


def contour(labels, label):
    height, width = labels.shape
    return [
        (y, x)
        for y, x in np.argwhere(labels == label).tolist()
        if any(
            0 <= v < height and 0 <= u < width and labels[v, u] != label
            for v, u in [(y - 1, x), (y + 1, x), (y, x - 1), (y, x + 1)]
        )
    ]


def brute_force(truth, prediction):
    prediction = np.where(truth == IGNORE, IGNORE, prediction)
    tolerance, scores = 0.0075 * math.hypot(*truth.shape), []
    for label in set(truth.flat) - {IGNORE}:
        true, predicted = contour(truth, label), contour(prediction, label)
        if not predicted:
            scores.append(0)
            continue
        near = np.linalg.norm(np.array(true)[:, None] - np.array(predicted)[None], axis=2) <= tolerance
        precision, recall = near.any(0).mean(), near.any(1).mean()
        scores.append(2 * precision * recall / (precision + recall) if near.any() else 0)
    return np.mean(scores)


@pytest.mark.parametrize(
    ("seed", "size"), list(enumerate([(40, 300), (200, 31), (9, 11), (1, 420), (20, 500)]))
)
def test_boundary_f1_equals_a_brute_force_count(seed, size):
    random = np.random.default_rng(seed)
    truth, prediction = np.zeros(size, np.int16), np.zeros(size, np.uint8)
    for label in (1, 2, 3, 1, IGNORE, 2):
        corner, sides = random.integers(0, size), random.integers(3, 60, 2)
        for mask, value, (y, x) in (
            (truth, label, corner),
            (prediction, label % 5, corner + random.integers(0, 5, 2)),
        ):
            mask[y : y + sides[0], x : x + sides[1]] = value
    prediction[random.random(size) < 0.002] = 1
    assert boundary_f1(truth, prediction) == pytest.approx(brute_force(truth, prediction))


@pytest.mark.parametrize(("shift", "expected"), [(0, 1), (4, 1), (5, 0)])
def test_the_tolerance_is_four_and_a_half_pixels_at_480_by_360(shift, expected):
    columns = np.broadcast_to(np.arange(480), (360, 480))
    assert (
        boundary_f1((columns >= 200).astype(np.int16), (columns >= 200 + shift).astype(np.uint8)) == expected
    )


def test_images_without_contours():
    ones = np.ones((5, 5), np.int16)
    assert boundary_f1(ones, ones) == 1
    assert boundary_f1(ones, ones * 0) == 0
    assert math.isnan(boundary_f1(ones * IGNORE, ones))


def test_objects_with_an_ignored_outline_are_scored():
    truth = np.pad(np.pad(np.ones((20, 20), np.int16), 3, constant_values=IGNORE), 10)
    assert boundary_f1(truth, (truth != 0).astype(np.uint8)) == 1
    assert boundary_f1(truth, np.zeros(truth.shape, np.uint8)) < 0.5
