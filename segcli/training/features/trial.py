"""Scores an encoder's features in seconds, with the pixel probe on a few held-out training views."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from segcli.data import IGNORE
from segcli.features.probe import Probe, joined, sample_tiles, stepped, tiles_of
from segcli.models.base import SegNet

FOLDS, SAMPLED, STEPS, RATE, DROPOUT = 4, 20_000, 100, 2e-3, 0.4
PRIOR = 0.75  # How far the classes' true shares count. Below 1 suits a mean over classes.
SPACING = 3  # of the scored pixels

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
    """The mean average precision of probes, each on views that it has not learnt from and that have labels.

    Unlike IoU, it also sees a gain in the rare classes, which so small a probe seldom ranks first.
    """
    classes, random = model.num_classes, np.random.default_rng(0)
    tiles = [list(tiles_of(image, model)) for image, _ in views]
    # A few channels vary twenty times as much as the others, and would drown them in so short a fit.
    spread = torch.stack([each[0].tokens.std((0, 1), correction=0) for each in tiles]).mean(0) / 2 + 0.1
    tiles = [[tile._replace(tokens=tile.tokens / spread) for tile in each] for each in tiles]
    samples = [
        sample_tiles(each, mask, SAMPLED / len(views), random)
        for each, (_, mask) in zip(tiles, views, strict=True)
    ]
    pixels = torch.cat([mask[mask != IGNORE] for _, mask in views]).bincount(minlength=classes)
    logits, labels = [], []
    for fold in range(FOLDS):
        others = [each for number, each in enumerate(samples) if number % FOLDS != fold]
        probe = Probe.fit(joined(others), classes, RATE, DROPOUT, steps=STEPS)
        offsets = PRIOR * probe.offsets(pixels / pixels.sum())
        for number in range(fold, len(views), FOLDS):
            for tile in tiles[number]:
                given = stepped(views[number][1])[tile.region]
                logits.append(probe.logits(tile)[given != IGNORE][::SPACING] + offsets)
                labels.append(given[given != IGNORE][::SPACING])
    chances, truth = torch.cat(logits).log_softmax(1), torch.cat(labels)
    return fmean(_average_precision(chances[:, label], truth == label) for label in truth.unique().tolist())


def _average_precision(scores: Tensor, hits: Tensor) -> float:
    ranks = hits[scores.argsort(descending=True, stable=True)].nonzero()[:, 0] + 1
    return float((torch.arange(1, len(ranks) + 1) / ranks).mean())
