"""Scores with their uncertainty: how far each would move on another sample of images."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from segcli.wording import counted

TAIL = 0.025
# A few images may agree by luck, so one of them is always allowed to have been this far off.
MIN_SPREAD = 0.1
# With fewer, even a model that wins on every image does so by chance more than one time in twenty.
MIN_PAIRED_IMAGES = 6
OBJECT_F1 = "Object F1"

Interval = tuple[float, float]


def ratio(part: ArrayLike, total: ArrayLike) -> NDArray[np.float64]:
    return np.divide(part, np.where(np.equal(total, 0), np.nan, total))


def percent(score: float | None) -> str:
    return "n/a" if score is None or math.isnan(score) else f"{100 * score:.1f}"


def uncertainty(interval: Sequence[float] | None, images: int) -> str:
    if interval is None:
        return f"{counted(images, 'image')}, too few for an interval"
    return f"95% interval {percent(interval[0])} to {percent(interval[1])}, {counted(images, 'image')}"


def describe(name: str, value: float | None, interval: Sequence[float] | None, images: int) -> str:
    """The one wording of a headline score."""
    return f"{name} {percent(value)} ({uncertainty(interval, images)})"


def mean_iou_name(strokes: bool) -> str:
    return "mIoU on strokes" if strokes else "mIoU"


def leading(scores: Mapping[str, Any]) -> str:
    """The key of the score by which models are chosen. Its interval has the endings _low and _high."""
    return "object_f1" if "object_f1" in scores else "mean_iou"


def leading_name(scores: Mapping[str, Any], strokes: bool) -> str:
    return OBJECT_F1 if "object_f1" in scores else mean_iou_name(strokes)


@dataclass(frozen=True)
class Score:
    """The mean over classes of summed hits over summed totals. Both are images × classes."""

    name: str
    hits: np.ndarray
    totals: np.ndarray

    @property
    def images(self) -> int:
        return len(self.hits)

    @property
    def value(self) -> float:
        return float(_class_mean(self.hits.sum(0), self.totals.sum(0)))

    @property
    def interval(self) -> Interval | None:
        """At 95%. None unless at least two images count towards the score."""
        if np.count_nonzero(self.totals.any(1)) < 2:
            return None
        margin = _margin(self.without_each()[self.totals.any(1)], MIN_SPREAD)
        return max(self.value - margin, 0.0), min(self.value + margin, 1.0)

    def without_each(self) -> np.ndarray:
        return _class_mean(self.hits.sum(0) - self.hits, self.totals.sum(0) - self.totals)

    def __str__(self) -> str:
        return describe(self.name, self.value, self.interval, self.images)

    def fields(self, key: str) -> dict[str, float | None]:
        low, high = self.interval or (None, None)
        return {key: None if math.isnan(self.value) else self.value, f"{key}_low": low, f"{key}_high": high}

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "hits": self.hits.tolist(), "totals": self.totals.tolist()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Score":
        return cls(stored["name"], np.array(stored["hits"]), np.array(stored["totals"]))


def difference_interval(one: Score, other: Score) -> Interval | None:
    """Of `one` less `other`, on the same images in the same order, whose difficulty thus cancels."""
    differences = (one.without_each() - other.without_each())[one.totals.any(1) | other.totals.any(1)]
    if len(differences) < 2 or np.isnan(differences).any():
        return None
    difference, margin = one.value - other.value, _margin(differences)
    return max(difference - margin, -1.0), min(difference + margin, 1.0)


def better_beyond_chance(one: Score, other: Score) -> bool:
    interval = difference_interval(one, other)
    return one.images >= MIN_PAIRED_IMAGES and interval is not None and interval[0] > 0


def share_interval(hits: np.ndarray, totals: np.ndarray) -> Interval | None:
    """For a share such as recall, from each image's counts. At least as wide as the exact binomial one."""
    from scipy.special import betaincinv

    if (interval := Score("share", hits[:, None], totals[:, None]).interval) is None:
        return None
    right, wrong = int(hits.sum()), int(totals.sum() - hits.sum())
    return (
        min(interval[0], float(betaincinv(right, wrong + 1, TAIL))) if right else 0.0,
        max(interval[1], float(betaincinv(right + 1, wrong, 1 - TAIL))) if wrong else 1.0,
    )


def _class_mean(hits: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(ratio(hits, totals), -1), np.count_nonzero(totals, -1))


def _margin(without_each: np.ndarray, min_spread: float = 0) -> float:
    """The jackknife's standard error times Student's t. A bootstrap is far too sure of a few images."""
    from scipy.special import stdtrit

    images = len(without_each)
    variance = (images - 1) * without_each.var() + (min_spread / images) ** 2
    return float(stdtrit(images - 1, 1 - TAIL) * math.sqrt(variance))
