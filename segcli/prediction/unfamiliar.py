"""Tells whether an image is unlike those that a model was trained on, by a few traits of its pixels."""

import math
from dataclasses import replace

import numpy as np

from segcli.data import DataSpec, MemoryBudget, Split
from segcli.prediction.arrays import Array

SAMPLED_SIDE = 96
MAX_IMAGES, MIN_IMAGES, MAX_PIXELS = 200, 8, 30_000_000
# For each trait: the words for too low and too high, and the least room beyond the training images' range.
# The last stands for every band.
TRAITS = (
    ("darker", "brighter", 0.3),
    ("lower in contrast", "higher in contrast", 0.3),
    ("smoother", "grainier", 0.3),
    ("weaker in {}", "stronger in {}", 0.1),
)
BAND_NAMES = ("red", "green", "blue")


def traits(image: Array, spec: DataSpec) -> np.ndarray:
    """In the training set's standard deviations. Contrast and grain are logarithms."""
    image = np.asarray(image)
    step = math.isqrt(image[0].size) // SAMPLED_SIDE | 1
    mean, std = (np.array(values)[:, None, None] for values in (spec.mean, spec.std))
    pixels, neighbours = ((image[:, ::step, start::step] - mean) / std for start in (0, image.shape[2] > 1))
    bands, contrast = pixels.mean((1, 2)), pixels.std((1, 2)).mean()
    grain = np.abs(neighbours - pixels[..., : neighbours.shape[2]]).mean()
    return np.array([bands.mean(), np.log(contrast + 0.01), np.log(grain + 0.001), *(bands - bands.mean())])


def usual_ranges(split: Split) -> tuple[tuple[float, float], ...]:
    """Those of a sample of the images, widened the more the fewer they are."""
    order = np.random.default_rng(0).permutation(len(split))[:MAX_IMAGES]
    affordable = int((np.prod(split.sizes, axis=1)[order].cumsum() <= MAX_PIXELS).sum())
    uncached = replace(split, budget=MemoryBudget(0))
    found = np.stack([traits(uncached.load(i)[0], split.spec) for i in order[: max(affordable, MIN_IMAGES)]])
    least = [_trait(number)[2] for number in range(found.shape[1])]
    room = np.maximum(least, np.ptp(found, axis=0) * 2 / math.sqrt(len(found)))
    low, high = (limit.round(3).tolist() for limit in (found.min(0) - room, found.max(0) + room))
    return tuple(zip(low, high, strict=True))


def unlike_training(image: Array, spec: DataSpec) -> str | None:
    """How the image stands out, such as "darker, smoother". None too if the model holds no ranges."""
    if not spec.usual:
        return None
    bands = BAND_NAMES if spec.channels == 3 else [f"band {number + 1}" for number in range(spec.channels)]
    words, found = [], zip(traits(image, spec).tolist(), spec.usual, ("", "", "", *bands), strict=True)
    for number, (value, (low, high), band) in enumerate(found):
        if not low <= value <= high:
            less, more, _ = _trait(number)
            words.append((more if value > high else less).format(band))
    return ", ".join(words) or None


def _trait(number: int) -> tuple[str, str, float]:
    return TRAITS[min(number, len(TRAITS) - 1)]
