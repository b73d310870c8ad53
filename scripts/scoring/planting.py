"""Mistakes put into masks by a program, to see whether `segcli audit` finds them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from segcli.data import DataSpec, Sample, Split

SHARE = 0.1  # of the images
SHIFTS = (8, 24)  # pixels
SMALLEST = 200  # pixels of a class that is swapped, or of an object that is removed
OBJECTS = ("car", "pedestrian", "bicyclist", "sign", "symptom", "defect")  # A whole leaf would be too easy.

Plant = Callable[[np.ndarray, DataSpec, np.random.Generator], np.ndarray]


def swapped(mask: np.ndarray, spec: DataSpec, random: np.random.Generator) -> np.ndarray:
    """Any two of its classes."""
    present = np.flatnonzero(np.bincount(mask[mask >= 0]) >= SMALLEST)
    if len(present) < 2:
        return mask
    first, second = random.choice(present, 2, replace=False)
    return np.where(mask == first, second, np.where(mask == second, first, mask)).astype(mask.dtype)


def missing(mask: np.ndarray, spec: DataSpec, random: np.random.Generator) -> np.ndarray:
    """The largest object of any one class of objects takes the labels around it."""
    for index in random.permutation(len(spec.classes)):
        if spec.classes[index] not in OBJECTS:
            continue
        objects, count = ndimage.label(mask == index, np.ones((3, 3)))
        if count and (gone := objects == np.bincount(objects[objects > 0]).argmax()).sum() >= SMALLEST:
            outside = (mask >= 0) & (mask != index)
            nearest = ndimage.distance_transform_edt(~outside, return_distances=False, return_indices=True)
            return np.where(gone, mask[tuple(nearest)], mask)
    return mask


def shifted(mask: np.ndarray, spec: DataSpec, random: np.random.Generator) -> np.ndarray:
    angle, length = random.uniform(0, 2 * np.pi), random.uniform(*SHIFTS)
    return ndimage.shift(mask, (length * np.sin(angle), length * np.cos(angle)), order=0, mode="nearest")


def flipped(mask: np.ndarray, spec: DataSpec, random: np.random.Generator) -> np.ndarray:
    return np.flip(mask, int(random.integers(2))).copy()


PLANTS: tuple[Plant, ...] = (swapped, missing, shifted, flipped)


@dataclass(frozen=True)
class Relabelled:
    sample: Sample
    mask: np.ndarray

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        return self.sample.arrays(spec)[0], self.mask


def with_mistakes(split: Split, seed: int) -> tuple[Split, dict[int, str]]:
    """The split with each kind of mistake in turn, and the kind by each image's index."""
    random, planted = np.random.default_rng(seed), dict[int, str]()
    samples = list(split.samples)
    for index in map(int, random.permutation(len(split))):
        if len(planted) == round(SHARE * len(split)):
            break
        plant, mask = PLANTS[len(planted) % len(PLANTS)], samples[index].arrays(split.spec)[1]
        if ((wrong := plant(mask, split.spec, random)) != mask).any():
            planted[index], source = plant.__name__, Relabelled(samples[index], wrong)
            counts = np.roll(np.bincount(wrong.ravel() + 1, minlength=len(split.spec.classes) + 1), -1)
            samples[index] = replace(samples[index], source=source, counts=counts)
    return replace(split, samples=samples), planted
