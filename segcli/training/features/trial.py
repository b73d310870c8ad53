"""Scores features in seconds, with a linear classifier of pixels on a few held-out training views."""

import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segcli.data import IGNORE
from segcli.features.probe import joined, sample_tiles, stepped, tiles_of
from segcli.models.base import SegNet

MIN_FOLDS, MAX_FOLDS, SAMPLED = 4, 10, 12_000
SHRINKAGE = 1.0  # added to each channel's variance
UNSEEN = -1e3  # the logit of a class that only the held-out views have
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
    """The mean average precision of linear discriminants, each on views that it has not learnt from.

    Unlike IoU, it also sees a gain in rare classes. A fit by gradient steps would be twice as noisy.
    """
    classes, random, folds = model.num_classes, np.random.default_rng(0), min(len(views), MAX_FOLDS)
    groups = math.ceil(len(views[0][0]) / 3)  # Each adds channels, whose cube the fit costs.
    tiles = [
        [t._replace(tokens=t.tokens[..., ::groups]) for t in tiles_of(image, model)] for image, _ in views
    ]
    samples = [
        sample_tiles(each, mask, SAMPLED / len(views), random)
        for each, (_, mask) in zip(tiles, views, strict=True)
    ]
    fold_of = torch.cat([torch.full_like(each.labels, number % folds) for number, each in enumerate(samples)])
    sample = joined(samples)
    rows, members = torch.cat([sample.tokens, sample.colours], 1), F.one_hot(sample.labels, classes).float()
    spread, centre = torch.std_mean(rows, 0, correction=0)
    products = rows.sub_(centre).div_(spread.add_(1e-3)).T @ rows
    pixels = torch.cat([mask[mask != IGNORE] for _, mask in views]).bincount(minlength=classes)
    margins, labels = [], []
    for fold in range(folds):
        own, others = rows[fold_of == fold], members * (fold_of != fold)[:, None]
        weights, biases = _discriminant(products - own.T @ own, others.T @ rows, others.sum(0), pixels)
        weights /= spread[:, None]
        for number in range(fold, len(views), folds):
            for tile in tiles[number]:
                given = stepped(views[number][1])[tile.region]
                from_tokens, from_colours = weights.split([tile.tokens.shape[2], tile.colours.shape[2]])
                logits = tile.enlarged(tile.tokens @ from_tokens) + tile.colours @ from_colours
                logits = logits[given != IGNORE][::SPACING] + biases - centre @ weights
                best, second = logits.topk(2).values.split(1, 1)
                margins.append(logits - torch.where(logits == best, second, best))
                labels.append(given[given != IGNORE][::SPACING])
    scores, truth = torch.cat(margins), torch.cat(labels)
    return fmean(_average_precision(scores[:, label], truth == label) for label in truth.unique().tolist())


def _discriminant(products: Tensor, sums: Tensor, counts: Tensor, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and biases, from the standardised rows' products, and each class's sum and number of rows."""
    means = sums / counts.clamp(min=1)[:, None]
    covariance = (products - sums.T @ means) / counts.sum().clamp(min=1)
    covariance.diagonal().add_(SHRINKAGE)
    weights = torch.cholesky_solve(means.T, torch.linalg.cholesky(covariance))
    priors = torch.where(counts > 0, (pixels / pixels.sum()).log(), UNSEEN)
    return weights, priors - (means.T * weights).sum(0) / 2


def _average_precision(scores: Tensor, hits: Tensor) -> float:
    ranks = hits[scores.argsort(descending=True, stable=True)].nonzero()[:, 0] + 1
    return float((torch.arange(1, len(ranks) + 1) / ranks).mean())
