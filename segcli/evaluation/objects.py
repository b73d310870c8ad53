"""Found, missed and false objects over a split."""

import heapq
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segcli.data import DataSpec, PixelSize, Split, background_of, decoding_for, valid_pixels
from segcli.errors import UserError
from segcli.evaluation.intervals import Score, ratio, share_interval
from segcli.evaluation.scores import object_f1_of, or_null
from segcli.objects import ObjectMaps, ObjectRules, find_objects
from segcli.objects.matching import Matches, Truth

# Objects that are counted need the usual 0.5. A small defect would fail that by an edge one pixel off.
INSTANCE_IOU, DEFECT_IOU = 0.5, 0.25
MISSES_KEPT, MIN_SHOWN = 24, 32
SIZE_PERCENTILES = (10, 50, 90)


@dataclass(frozen=True)
class Matching:
    rules: ObjectRules = field(default_factory=ObjectRules)
    iou: float | None = None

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
        return cls(ObjectRules.parse(pixel_size, min_area, split_touching), match_iou)

    def min_iou(self, spec: DataSpec) -> float:
        return self.iou if self.iou is not None else INSTANCE_IOU if spec.instances else DEFECT_IOU


class ImageObjects:
    """Finds one image's true objects, and its predicted ones as `predict` does."""

    def __init__(self, split: Split, image: int, rules: ObjectRules) -> None:
        if split.samples[image].is_strokes and not split.spec.instances:
            raise UserError(
                "Strokes do not outline objects, so those cannot be scored. Give whole masks with --data."
            )
        self._sample, self._spec = sample, spec = split.samples[image], split.spec
        self.finder, self._valid = rules.finder(sample.image_file, measuring=False), None
        with suppress(UserError):  # A unit that nothing but the sizes needs leaves those in pixels.
            self.finder = rules.finder(sample.image_file)
        if sample.mask.without_data and sample.images:
            valid = valid_pixels(sample.picture(decoding_for(spec)))
            self._valid = valid if valid is None or sample.window is None else valid[sample.window]

    def truths(self, mask: np.ndarray, classes: list[int]) -> Iterator[Truth]:
        numbers = self._sample.objects(self._spec)
        return (Truth(mask, index, numbers, self.finder) for index in classes)

    def predicted(self, mask: np.ndarray, maps: ObjectMaps | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The objects' class mask and their numbers."""
        found = find_objects(self.with_gaps(mask), self._spec, self.finder, maps)
        return found.mask if self._valid is None else np.where(self._valid, found.mask, mask), found.numbers

    def with_gaps(self, mask: np.ndarray) -> np.ndarray:
        """With a value that is no class where the image has no data."""
        return mask if self._valid is None else np.where(self._valid, mask, np.int32(len(self._spec.classes)))

    def of_class(self, mask: np.ndarray, index: int, maps: ObjectMaps | None) -> np.ndarray:
        """The numbers of one class's predicted objects."""
        mask, numbers = self.predicted(mask, maps)
        return numbers * (mask == index)


class Miss(NamedTuple):
    pixels: int
    image: int
    class_index: int
    box: tuple[int, int, int, int]
    """Top, left, bottom and right."""

    def window(self, size: tuple[int, ...]) -> tuple[slice, ...]:
        """A square of twice the object's size, moved to lie within the image."""
        top, left, bottom, right = self.box
        side = max(MIN_SHOWN, 2 * (bottom - top), 2 * (right - left))
        starts = (
            max(0, min((ends - side) // 2, length - side))
            for ends, length in zip((top + bottom, left + right), size, strict=True)
        )
        return tuple(slice(start, start + side) for start in starts)


class ObjectScores:
    """Grows by one image at a time."""

    def __init__(self, split: Split, matching: Matching) -> None:
        self.split, self.rules, self.min_iou = split, matching.rules, matching.min_iou(split.spec)
        self.matches: list[dict[int, Matches]] = [{} for _ in split.spec.classes]
        """By class, and by each image that has it in the truth or the prediction."""
        self.largest_misses: dict[Miss, tuple[np.ndarray, np.ndarray]] = {}
        """With the predicted and the true numbers of the class in each one's window."""
        self._pixel_sizes: dict[int, PixelSize] = {}

    def add(self, image: int, truth: Tensor, prediction: Tensor, maps: ObjectMaps | None = None) -> Tensor:
        """Returns the mask that `predict` would write by the same rules."""
        objects = ImageObjects(self.split, image, self.rules)
        mask, numbers = objects.predicted(prediction.numpy(), maps)
        self._pixel_sizes[image] = objects.finder.pixel
        present = np.union1d(np.flatnonzero(self.split.class_pixels[image]), np.unique(mask)).tolist()
        classes = [index for index in present if index != background_of(self.split.spec)]
        for index, true in zip(classes, objects.truths(truth.numpy(), classes), strict=True):
            predicted = np.where(mask == index, numbers, 0)
            matches = self.matches[index][image] = true.match(predicted, self.min_iou)
            boxes = true.boxes()
            misses = (
                Miss(int(pixels), image, index, (rows.start, columns.start, rows.stop, columns.stop))
                for number, pixels in zip(
                    matches.numbers[~matches.found], matches.pixels[~matches.found], strict=True
                )
                for rows, columns in [boxes[number - 1]]
            )
            self.largest_misses = {
                miss: self.largest_misses.get(miss) or (predicted[window].copy(), true.numbers[window].copy())
                for miss in heapq.nlargest(MISSES_KEPT, [*self.largest_misses, *misses])
                for window in [miss.window(mask.shape)]
            }
        return torch.from_numpy(mask) if self.rules.change_the_mask else prediction

    def written(self, image: int, prediction: Tensor, maps: ObjectMaps | None = None) -> Tensor:
        if not self.rules.change_the_mask:
            return prediction
        objects = ImageObjects(self.split, image, self.rules)
        return torch.from_numpy(objects.predicted(prediction.numpy(), maps)[0])

    def counts(self, index: int, level: str = "objects") -> np.ndarray:
        """Images × (true, found, false)."""
        matches, images = self.matches[index], sorted(self._pixel_sizes)
        counts = [getattr(matches[image], level) if image in matches else (0, 0, 0) for image in images]
        return np.array(counts, int).reshape(-1, 3)

    @property
    def by_image(self) -> dict[int, np.ndarray]:
        """Classes × (true, found, false)."""
        counts = np.stack([self.counts(index) for index in range(len(self.matches))], 1)
        return dict(zip(sorted(self._pixel_sizes), counts, strict=True))

    @property
    def score(self) -> Score:
        return object_f1_of(list(self.by_image.values()))

    def diameters(self, index: int) -> tuple[np.ndarray, np.ndarray, str]:
        """Of circles as large as the true and the predicted objects. In pixels, where units differ."""
        units = {pixel.unit for pixel in self._pixel_sizes.values()}
        true, predicted = [np.zeros(0)], [np.zeros(0)]
        for image, matches in self.matches[index].items():
            area = self._pixel_sizes[image].area if len(units) == 1 else 1
            true.append(2 * np.sqrt(matches.pixels * area / np.pi))
            predicted.append(2 * np.sqrt(matches.predicted_pixels * area / np.pi))
        unit = units.pop() if len(units) == 1 else PixelSize().unit
        return np.concatenate(true), np.concatenate(predicted), unit

    def of_class(self, index: int) -> dict[str, Any]:
        """As `eval --objects --json` gives them."""
        matches = list(self.matches[index].values())
        objects, images = self.counts(index), self.counts(index, "images")
        surplus = objects[:, 1] + objects[:, 2] - objects[:, 0]
        areas = [
            sum(each.predicted_pixels.sum() for each in matches),
            sum(each.pixels.sum() for each in matches),
        ]
        true, predicted, unit = self.diameters(index)
        return {
            "objects": _scores(objects),
            "images": _scores(images),
            "recall_interval": {
                level: (interval := share_interval(counts[:, 1], counts[:, 0])) and list(interval)
                for level, counts in (("objects", objects), ("images", images))
            },
            "predicted_objects": len(predicted),
            "merged": sum(each.merged for each in matches),
            "split": sum(each.split for each in matches),
            "missed_by_size": _by_size(matches),
            "count_error": float(np.abs(surplus).mean()),
            "count_bias": or_null(float(ratio(surplus.sum(), len(true)))),
            "area_bias": or_null(float(ratio(*areas)) - 1),
            "diameters": {"unit": unit, "truth": _percentiles(true), "predicted": _percentiles(predicted)},
        }

    def rows(self) -> list[dict[str, Any]]:
        """The classes that have objects in the truth or the prediction."""
        names = self.split.spec.titles
        rows = ({"index": index, "name": name, **self.of_class(index)} for index, name in enumerate(names))
        return [row for row in rows if row["objects"]["truth"] or row["objects"]["false"]]


def _percentiles(diameters: np.ndarray) -> dict[str, float | None]:
    return {f"d{p}": float(np.percentile(diameters, p)) if len(diameters) else None for p in SIZE_PERCENTILES}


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
