"""Offsets to the classifier's biases that give the best mIoU on training crops.

Class weights make a model learn the rare classes, but also guess them too often. The offsets undo that.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from segcli import ops
from segcli.data import IGNORE, Split
from segcli.models.base import SegNet

LOGITS_KEPT = 1 << 22  # over all batches
FEWEST_CROPS, FEWEST_PIXELS = 4, 50  # with less of a class, its offset would fit accidents
MARGIN, LARGEST_MARGIN = 400.0, 4.0
MOVES = ((-1.2, -0.8, -0.4, 0.4, 0.8, 1.2), (-0.4, -0.2, 0.2, 0.4))  # tried for each class, in two rounds


class Sample(NamedTuple):
    logits: Tensor  # pixels × classes
    labels: Tensor
    crops: Tensor  # how many hold each class


def sample(logits: Tensor, target: Tensor, stride: int, batches: int) -> Sample:
    """Evenly spaced labelled pixels of one batch out of `batches`."""
    classes = logits.shape[1]
    labels = ops.adjust_target(target, logits.shape[2:], Fraction(1, stride))
    crops = sum(torch.bincount(crop[crop != IGNORE], minlength=classes) > 0 for crop in labels)
    spacing = (logits.numel() * batches // LOGITS_KEPT + 1) | 1  # odd, or it would keep to a few columns
    labels, logits = labels.flatten()[::spacing], logits.movedim(1, -1).flatten(0, 2)[::spacing].cpu()
    return Sample(logits[labels != IGNORE], labels[labels != IGNORE], torch.as_tensor(crops))


def fit(samples: Sequence[Sample]) -> Tensor:
    """Moves one class at a time, and only where that raises the mIoU."""
    logits, labels = torch.cat([s.logits for s in samples]), torch.cat([s.labels for s in samples])
    classes = logits.shape[1]
    offsets, truth = torch.zeros(classes), torch.bincount(labels, minlength=classes)
    known = (sum(s.crops for s in samples) >= FEWEST_CROPS) & (truth >= FEWEST_PIXELS)

    def tally(predicted: Tensor, right: Tensor) -> Tensor:
        """Each class's hits and guesses."""
        hits = right[predicted == right]
        return torch.stack([torch.bincount(chosen, minlength=classes) for chosen in (hits, predicted)])

    def mean_iou(counts: Tensor) -> float:
        hits, guesses = counts
        return float((hits / (truth + guesses - hits))[truth > 0].mean())

    top, predicted = logits.max(1)
    counts = tally(predicted, labels)
    for moves in MOVES:
        for label in known.nonzero().flatten().tolist():
            # Only these pixels can change. Looking at all would take seconds when there are many classes.
            near = (logits[:, label] + max(moves) > top).nonzero().flatten()
            own, others, right = logits[near, label], logits[near], labels[near]
            others[:, label] = -torch.inf
            rival, rival_label = others.max(1)
            rest = counts - tally(predicted[near], right)
            outcomes = {move: torch.where(own + move > rival, label, rival_label) for move in (0, *moves)}
            tallies = {move: rest + tally(outcome, right) for move, outcome in outcomes.items()}
            best = max(tallies, key=lambda move: mean_iou(tallies[move]))
            top[near], predicted[near], counts = rival.maximum(own + best), outcomes[best], tallies[best]
            logits[:, label] += best
            offsets[label] += best
    return offsets


def margins(split: Split) -> Tensor:
    """Offsets towards the classes with few examples, which fade as the examples grow in number.

    A model learns a few examples by heart and then misses others, which training crops cannot show.
    """
    pixels = torch.from_numpy(split.class_pixels) * split.spec.scale**2
    evidence = (pixels.sum(0) * (pixels > 0).sum(0)).sqrt()
    return torch.where(evidence > 0, (MARGIN / evidence).clamp(max=LARGEST_MARGIN), 0).float()


@torch.no_grad()
def shift(model: SegNet, offsets: Tensor) -> None:
    bias = model.classifier.get_parameter("bias")
    bias.add_(offsets.to(bias))


@contextmanager
def shifted(model: SegNet, offsets: Tensor) -> Iterator[None]:
    """For a validation, which may be stopped and then done again from the weights as they were."""
    bias = model.classifier.get_parameter("bias").detach()
    kept = bias.clone()
    shift(model, offsets)
    try:
        yield
    finally:
        bias.copy_(kept)
