"""Counts, and the scores that follow from them. A score that does not apply is NaN."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from segcli.evaluation.confidence import Confidence
from segcli.evaluation.intervals import OBJECT_F1, Score, mean_iou_name, percent, ratio

Counts = NDArray[np.int64]
Scores = NDArray[np.float64]


def mean_of_known(scores: ArrayLike) -> float:
    known = np.asarray(scores, dtype=np.float64)
    known = known[~np.isnan(known)]
    return float(known.mean()) if known.size else math.nan


def percent_range(interval: Sequence[float] | None) -> str:
    return "–".join(map(percent, interval or ()))


def or_null(score: float) -> float | None:
    return float(score) if math.isfinite(score) else None


@dataclass(frozen=True)
class ImageCounts:
    """One image's pixels per class: in the truth, in the prediction, and in both."""

    index: int
    name: str
    truth: Counts
    predicted: Counts
    correct: Counts
    loss_sum: float = math.nan
    boundary_f1: float = math.nan
    objects: Counts | None = None
    """Classes × (true, found, false), for a model that tells objects apart."""

    @property
    def pixels(self) -> int:
        return int(self.truth.sum())

    @property
    def union(self) -> Counts:
        return self.truth + self.predicted - self.correct

    @property
    def iou(self) -> Scores:
        return ratio(self.correct, self.union)

    @property
    def mean_iou(self) -> float:
        return mean_of_known(self.iou)

    @property
    def pixel_accuracy(self) -> float:
        return float(ratio(self.correct.sum(), self.pixels))

    @property
    def loss(self) -> float:
        return float(ratio(self.loss_sum, self.pixels))


def mean_iou_of(name: str, images: Sequence[ImageCounts]) -> Score:
    scored = [(image.correct, image.union) for image in images if image.pixels]
    return Score(name, *np.array(scored).swapaxes(0, 1) if scored else np.zeros((2, 0, 1)))


def object_f1_of(counts: ArrayLike) -> Score:
    """From images × classes × (true, found, false). It is averaged over the classes that have objects."""
    true, found, false = np.moveaxis(np.asarray(counts), -1, 0)
    return Score(OBJECT_F1, 2 * found, true + found + false)


@dataclass(frozen=True)
class Evaluation:
    """The counts of a split. Those of its shards add up with `+` to exactly the same."""

    classes: tuple[str, ...]
    confusion: Counts
    """Rows are the truth, columns the prediction."""
    images: tuple[ImageCounts, ...]
    confidence: Confidence = field(default_factory=Confidence.none)
    strokes: bool = False
    """Whether the labels cover only drawn pixels."""

    def __add__(self, other: "Evaluation") -> "Evaluation":
        images = sorted(self.images + other.images, key=lambda image: image.index)
        if self.classes != other.classes or len({image.index for image in images}) < len(images):
            raise ValueError("Only shards with the same classes and different images add up.")
        confusion, confidence = self.confusion + other.confusion, self.confidence + other.confidence
        return replace(self, confusion=confusion, images=tuple(images), confidence=confidence)

    @property
    def pixels(self) -> Counts:
        return self.confusion.sum(1)

    @property
    def predicted(self) -> Counts:
        return self.confusion.sum(0)

    @property
    def iou(self) -> Scores:
        correct = self.confusion.diagonal()
        return ratio(correct, self.pixels + self.predicted - correct)

    @property
    def accuracy(self) -> Scores:
        return ratio(self.confusion.diagonal(), self.pixels)

    @property
    def precision(self) -> Scores:
        return ratio(self.confusion.diagonal(), self.predicted)

    @property
    def dice(self) -> Scores:
        return ratio(2 * self.confusion.diagonal(), self.pixels + self.predicted)

    @property
    def loss(self) -> float:
        total = sum(image.loss_sum for image in self.images)
        return float(ratio(total, self.confusion.sum()))

    @property
    def pixel_accuracy(self) -> float:
        return float(ratio(self.confusion.trace(), self.confusion.sum()))

    @property
    def mean_accuracy(self) -> float:
        return mean_of_known(self.accuracy)

    @property
    def mean_iou(self) -> float:
        return mean_of_known(self.iou)

    @property
    def boundary_f1(self) -> float:
        return mean_of_known([image.boundary_f1 for image in self.images])

    @property
    def score(self) -> Score:
        """The mIoU, with its name and its interval."""
        return mean_iou_of(mean_iou_name(self.strokes), self.images)

    @property
    def object_score(self) -> Score | None:
        counts = [image.objects for image in self.images if image.objects is not None]
        return object_f1_of(counts) if counts else None

    def with_objects(self, counts: Mapping[int, Counts]) -> "Evaluation":
        return replace(self, images=tuple(replace(each, objects=counts[each.index]) for each in self.images))

    def class_rows(self) -> list[dict[str, Any]]:
        """Each class's name, scores and pixels."""
        fields = ("name", "iou", "accuracy", "precision", "dice", "pixels")
        columns = (self.iou, self.accuracy, self.precision, self.dice, self.pixels)
        rows = zip(self.classes, *(column.tolist() for column in columns), strict=True)
        return [dict(zip(fields, row, strict=True)) for row in rows]

    def to_json(self) -> dict[str, Any]:
        interval = self.score.interval
        return {
            "images": len(self.images),
            "loss": or_null(self.loss),
            "pixel_accuracy": or_null(self.pixel_accuracy),
            "mean_accuracy": or_null(self.mean_accuracy),
            "mean_iou": or_null(self.mean_iou),
            "mean_iou_interval": list(interval) if interval else None,
            "boundary_f1": or_null(self.boundary_f1),
            "calibration_error": or_null(self.confidence.error),
            "confusion": self.confusion.tolist(),
            "classes": [
                {key: or_null(cell) if isinstance(cell, float) else cell for key, cell in row.items()}
                for row in self.class_rows()
            ],
        }
