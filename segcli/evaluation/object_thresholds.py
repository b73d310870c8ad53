"""Fits the thresholds by which a model's maps become objects, during its validation."""

from itertools import product

import numpy as np
from torch import Tensor

from segcli.data import Split, background_of
from segcli.evaluation.objects import INSTANCE_IOU, ImageObjects
from segcli.evaluation.scores import object_f1_of
from segcli.objects import ObjectMaps, ObjectRules
from segcli.objects.finding import commonest_classes, foreground_of
from segcli.objects.flows import Basins, Thresholds

CONTACTS, CENTRES = (0.005, 0.02, 0.07, 0.3), (0.1, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9)
CANDIDATES = [Thresholds(*pair) for pair in product(CONTACTS, CENTRES)]
# Each step from the usual thresholds must gain an object, or a few images would choose them by chance.
STEPS = np.array(
    [
        abs(CONTACTS.index(contact) - CONTACTS.index(Thresholds().contact))
        + abs(CENTRES.index(centre) - CENTRES.index(Thresholds().centre))
        for contact, centre in CANDIDATES
    ]
)
COUNT_WEIGHT = 0.1  # Of the error in the total count. The best F1 alone tends to count too few.


class ThresholdSearch:
    def __init__(self, split: Split) -> None:
        self.split = split
        self.counts: dict[int, np.ndarray] = {}
        """For each image, candidates × classes × (true, found, false)."""

    def add(self, image: int, truth: Tensor, prediction: Tensor, maps: ObjectMaps | None) -> Tensor:
        if maps is None:
            return prediction
        spec, mask = self.split.spec, prediction.numpy()
        objects = ImageObjects(self.split, image, ObjectRules())
        basins = Basins(foreground_of(objects.with_gaps(mask), spec), maps.values)
        present = {
            *np.flatnonzero(self.split.class_pixels[image]),
            *np.flatnonzero(np.bincount(mask.ravel())),
        }
        classes = sorted(present - {background_of(spec)})
        truths = dict(zip(classes, objects.truths(truth.numpy(), classes), strict=True))
        counts = np.zeros((len(CONTACTS), len(CENTRES), len(spec.classes), 3), int)
        for row, contact in zip(counts, CONTACTS, strict=True):
            owners, centres = basins.joined(contact)
            labels = np.append(-1, commonest_classes(mask, owners[basins.numbers]))
            for index, true in truths.items():
                matches = true.match((owners * (labels[owners] == index))[basins.numbers], INSTANCE_IOU)
                kept, hits = centres[matches.predicted] >= np.array(CENTRES)[:, None], matches.objects.found
                row[:, index, 0] = len(matches.found)
                row[:, index, 1], row[:, index, 2] = kept[:, :hits].sum(1), kept[:, hits:].sum(1)
        self.counts[image] = counts.reshape(len(CANDIDATES), -1, 3)
        return prediction


def best_thresholds(counts: dict[int, np.ndarray]) -> tuple[Thresholds, dict[int, np.ndarray]]:
    """Those with the best F1 and count, and each image's counts at them."""
    totals = np.sum(list(counts.values()), 0)
    scores = np.nan_to_num([object_f1_of([each]).value for each in totals])
    true, found, false = totals.sum(1).T
    scores -= COUNT_WEIGHT * abs(found + false - true) / np.maximum(true, found + false).clip(1)
    best = int((scores - STEPS / max(2 * true[0], 1)).argmax())
    return CANDIDATES[best], {image: each[best] for image, each in counts.items()}
