"""Found, missed and false objects over a split."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from segcli.data import Split, background_of
from segcli.errors import UserError
from segcli.evaluation.intervals import share_interval
from segcli.evaluation.scores import or_null, ratio
from segcli.objects import ObjectRules
from segcli.objects.matching import Matches, Truth

# Lower than the usual 0.5, which a small object fails by an edge that is off by one pixel.
MATCH_IOU = 0.25
MISSES_KEPT = 24


@dataclass(frozen=True)
class Matching:
    rules: ObjectRules = field(default_factory=ObjectRules)
    least_iou: float = MATCH_IOU

    @classmethod
    def parse(
        cls,
        pixel_size: str | None,
        min_area: str | float | None,
        split_touching: bool,
        match_iou: float | None,
    ) -> "Matching":
        if match_iou is not None and not 0 <= match_iou <= 1:
            raise UserError(f"--match-iou is {match_iou:g}. Give a share from 0 (any overlap) to 1.")
        rules = ObjectRules.parse(pixel_size, min_area, split_touching)
        return cls(rules, MATCH_IOU if match_iou is None else match_iou)

    def truths(self, split: Split, image: int, mask: np.ndarray, classes: list[int]) -> Iterator[Truth]:
        sample = split.samples[image]
        finder = self.rules.finder(sample.image_file, measuring=False)
        numbers = sample.objects(split.spec)
        return (Truth(mask, index, numbers, finder) for index in classes)


class Miss(NamedTuple):
    pixels: int
    image: int
    class_index: int
    box: tuple[int, int, int, int]
    """Top, left, bottom and right."""


class ObjectScores:
    """Grows by one image at a time."""

    def __init__(self, split: Split, matching: Matching) -> None:
        if split.spec.partial:
            raise UserError(
                "Strokes do not outline objects, so objects cannot be scored on them. "
                "Give full masks with --data DIR data.partial=false."
            )
        self.split, self.matching, self.background = split, matching, background_of(split.spec)
        self.matches: list[list[Matches]] = [[] for _ in split.spec.classes]
        """By class, for the images that have it in the truth or the prediction."""
        self.largest_misses: list[Miss] = []

    def add(self, image: int, truth: Tensor, prediction: Tensor) -> None:
        mask, predicted = truth.numpy(), prediction.numpy()
        present = np.union1d(np.flatnonzero(self.split.class_pixels[image]), np.unique(predicted)).tolist()
        classes = [index for index in present if index != self.background]
        for index, objects in zip(
            classes, self.matching.truths(self.split, image, mask, classes), strict=True
        ):
            matches, boxes = objects.match(predicted == index, self.matching.least_iou), objects.boxes()
            self.matches[index].append(matches)
            misses = (
                Miss(int(pixels), image, index, (rows.start, columns.start, rows.stop, columns.stop))
                for number, pixels in zip(
                    matches.numbers[~matches.found], matches.pixels[~matches.found], strict=True
                )
                for rows, columns in [boxes[number - 1]]
            )
            self.largest_misses = heapq.nlargest(MISSES_KEPT, [*self.largest_misses, *misses])

    def of_class(self, index: int) -> dict[str, Any]:
        """As `eval --objects --json` gives them."""
        matches = self.matches[index]
        objects, images = (
            np.array([getattr(each, level) for each in matches], int).reshape(-1, 3)
            for level in ("objects", "images")
        )
        surplus = objects[:, 1] + objects[:, 2] - objects[:, 0]
        true_pixels = sum(int(each.pixels.sum()) for each in matches)
        return {
            "objects": _scores(objects),
            "images": _scores(images),
            "recall_interval": {
                level: (interval := share_interval(counts[:, 1], counts[:, 0])) and list(interval)
                for level, counts in (("objects", objects), ("images", images))
            },
            "missed_by_size": _by_size(matches),
            "count_error": float(np.abs(surplus).sum() / len(self.split)),
            "count_bias": or_null(float(ratio(surplus.sum(), objects[:, 0].sum()))),
            "area_bias": or_null(
                float(ratio(sum(each.predicted_pixels for each in matches), true_pixels)) - 1
            ),
        }

    def rows(self) -> list[dict[str, Any]]:
        """The classes that have objects in the truth or the prediction."""
        names = self.split.spec.titles
        rows = ({"index": index, "name": name, **self.of_class(index)} for index, name in enumerate(names))
        return [row for row in rows if row["objects"]["truth"] or row["objects"]["false"]]


def _scores(counts: np.ndarray) -> dict[str, Any]:
    truth, found, false = counts.sum(0).tolist()
    shares = {
        "precision": (found, found + false),
        "recall": (found, truth),
        "f1": (2 * found, truth + found + false),
    }
    return {"truth": truth, "found": found, "missed": truth - found, "false": false} | {
        name: or_null(float(ratio(*parts))) for name, parts in shares.items()
    }


def _by_size(matches: list[Matches]) -> list[dict[str, int]]:
    """Each range holds objects about twice as wide as the one before."""
    pixels = np.concatenate([each.pixels for each in matches] or [np.zeros(0, int)])
    found = np.concatenate([each.found for each in matches] or [np.zeros(0, bool)])
    powers = np.log2(pixels).astype(int) // 2
    return [
        {
            "from_pixels": 4**power,
            "to_pixels": 4 ** (power + 1) - 1,
            "truth": int(np.count_nonzero(powers == power)),
            "missed": int(np.count_nonzero(~found[powers == power])),
        }
        for power in np.unique(powers).tolist()
    ]
