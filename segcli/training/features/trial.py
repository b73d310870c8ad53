"""Scores an encoder's features in seconds, with the pixel probe on a few held-out training views."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from segcli.data import IGNORE
from segcli.features.probe import Probe, joined, sample_tiles, stepped, tiles_of
from segcli.models.base import SegNet

FOLDS, SAMPLED, STEPS, RATE, DROPOUT = 4, 20_000, 100, 2e-3, 0.4
PRIOR = 0.75  # How far the classes' true shares count. Below 1 suits a mean over classes.

View = tuple[Tensor, Tensor]


def object_size(views: Sequence[View], classes: int) -> float:
    """The width in pixels of the thinnest class's regions, as four times their area over their outline."""
    area, outline = np.zeros((2, classes))
    for mask in (mask.numpy() for _, mask in views):
        area += np.bincount(mask[mask != IGNORE], minlength=classes)
        for one, other in ((mask[1:], mask[:-1]), (mask[:, 1:], mask[:, :-1])):
            edges = np.concatenate([one[one != other], other[one != other]])
            outline += np.bincount(edges[edges != IGNORE], minlength=classes)
    return float((4 * area / np.maximum(outline, 1))[area > 0].min(initial=np.inf))


def held_out_score(model: SegNet, views: Sequence[View]) -> float:
    """The mean IoU of probes, each on the views that it has not learnt from. Every view needs a label."""
    classes, random = model.num_classes, np.random.default_rng(0)
    tiles = [list(tiles_of(image, model)) for image, _ in views]
    # A few channels vary twenty times as much as the others, and would drown them in so short a fit.
    spread = torch.stack([each[0].tokens.std((0, 1), correction=0) for each in tiles]).mean(0) / 2 + 0.1
    tiles = [[tile._replace(tokens=tile.tokens / spread) for tile in each] for each in tiles]
    masks = [stepped(mask).long() for _, mask in views]
    samples = [
        sample_tiles(each, mask, SAMPLED / len(views), random)
        for each, (_, mask) in zip(tiles, views, strict=True)
    ]
    pixels = torch.cat([mask[mask != IGNORE] for mask in masks]).bincount(minlength=classes)
    found, correct = torch.zeros(2, classes)
    for fold in range(FOLDS):
        others = [each for number, each in enumerate(samples) if number % FOLDS != fold]
        probe = Probe.fit(joined(others), classes, RATE, DROPOUT, steps=STEPS)
        offsets = PRIOR * probe.offsets(pixels / pixels.sum())
        for number in range(fold, len(views), FOLDS):
            for tile in tiles[number]:
                labels, answers = masks[number][tile.region], (probe.logits(tile) + offsets).argmax(2)
                found += answers[labels != IGNORE].bincount(minlength=classes)
                correct += answers[answers == labels].bincount(minlength=classes)
    return float((correct / (pixels + found - correct))[pixels > 0].mean())
