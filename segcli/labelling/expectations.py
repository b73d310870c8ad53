"""What each image's labels should be, going by the labels of the other images."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch

from segcli import console
from segcli.data import Split
from segcli.features.probe import MAX_SAMPLED, Probe, joined, sample_tiles, stepped, tiles_of
from segcli.models.base import SegNet

FOLDS = 4
MAX_TEACHERS = 400  # images; more would each give too few pixels to be worth reading twice
PRIOR = 0.75  # How far the classes' true shares count. Below 1, small classes are expected more readily.


class Expectation(NamedTuple):
    """Maps of the pixels that a probe classifies."""

    labels: np.ndarray
    expected: np.ndarray
    lead: np.ndarray  # of the expected class's logit over the label's


class Expectations:
    """A probe for each fold, fitted on the other folds."""

    def __init__(self, split: Split, model: SegNet) -> None:
        self.split, self.model = split, model
        self.teachers = _teachers(split.class_pixels)
        self.folds = min(FOLDS, len(self.teachers))
        self.fold_of = np.arange(len(split)) % self.folds
        self.fold_of[self.teachers] = np.arange(len(self.teachers)) % self.folds
        each = MAX_SAMPLED * self.folds // (self.folds - 1) // len(self.teachers)
        self.samples = {}
        with console.progress("Reading features", len(self.teachers)) as bar:
            for index in self.teachers:
                image, mask = split.load_scaled(index)
                self.samples[index] = sample_tiles(
                    tiles_of(image, model), mask, each, np.random.default_rng(index)
                )
                bar.advance()

    def learn(self, without: Collection[int] = ()) -> None:
        """Fits the probes. `without` must leave teachers in two folds."""
        teachers = [index for index in self.teachers if index not in without]
        pixels = self.split.class_pixels[teachers].sum(0)
        self.shares, self.probes = torch.from_numpy(pixels / pixels.sum()), []
        with console.progress("Learning the classes", self.folds) as bar:
            for fold in range(self.folds):
                others = [self.samples[index] for index in teachers if self.fold_of[index] != fold]
                self.probes.append(Probe.fit(joined(others), len(pixels)))
                bar.advance()

    def of(self, index: int) -> Expectation:
        image, mask = self.split.load_scaled(index)
        probe, labels = self.probes[self.fold_of[index]], stepped(mask)
        offsets = PRIOR * probe.offsets(self.shares)
        expected, lead = torch.zeros_like(labels), torch.zeros(labels.shape, dtype=torch.float16)
        for tile in tiles_of(image, self.model):
            logits, given = probe.logits(tile) + offsets, labels[tile.region].long().clamp(min=0)
            top, classes = logits.max(2)
            expected[tile.region] = classes
            lead[tile.region] = top - logits.gather(2, given[..., None])[..., 0]
        return Expectation(labels.numpy(), expected.numpy(), lead.numpy())


def _teachers(class_pixels: np.ndarray) -> list[int]:
    """The images to learn from, in order of their rarest class, so that each fold is dealt every class."""
    present = class_pixels > 0
    labelled = np.random.default_rng(0).permutation(np.flatnonzero(present.any(1)))
    rarest = np.where(present, present.sum(0), len(present) + 1).argmin(1)[labelled]
    turn = np.zeros(len(labelled), int)
    for index in np.unique(rarest):
        turn[rarest == index] = np.arange(np.count_nonzero(rarest == index))
    kept = np.argsort(turn, kind="stable")[:MAX_TEACHERS]
    return labelled[kept[np.argsort(rarest[kept], kind="stable")]].tolist()
