"""Offsets to the classifier's biases that give each class its true area.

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
MIN_CROPS, MIN_PIXELS = 4, 50  # with less of a class, its offset would fit accidents
ROUNDS = 8
MAX_OFFSET = 1.6  # A class that was not learnt would otherwise get its area in the wrong places.
MARGIN, MAX_MARGIN = 400.0, 6.0
# A weight adds its logarithm to a class's logit. Taking all of that off draws small objects too small,
# and taking it off in the first steps would hide the classes that are still being learnt.
INFLATION, UNWEIGHTED_FROM = 0.75, 100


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
    """The offsets with which each class is predicted on as many pixels as it has."""
    logits, labels = torch.cat([s.logits for s in samples]), torch.cat([s.labels for s in samples])
    classes = logits.shape[1]
    offsets, areas = torch.zeros(classes), torch.bincount(labels, minlength=classes)
    known = (sum(s.crops for s in samples) >= MIN_CROPS) & (areas >= MIN_PIXELS)
    for _ in range(ROUNDS):
        moved = logits + offsets
        top = moved.topk(min(classes, 2)).values
        for label in known.nonzero().flatten().tolist():
            own = moved[:, label]
            needed_to_win = torch.where(own == top[:, 0], top[:, -1], top[:, 0]) - own
            # Half of it, since the class on the other side of an edge moves too.
            offsets[label] += needed_to_win.kthvalue(int(areas[label])).values / 2
        offsets.clamp_(-MAX_OFFSET, MAX_OFFSET)
    return offsets


def margins(split: Split) -> Tensor:
    """Offsets towards the classes with few examples, which fade as the examples grow in number.

    A model learns a few examples by heart and then misses others, which training crops cannot show.
    """
    pixels = torch.from_numpy(split.class_pixels) * split.spec.scale**2
    evidence = (pixels.sum(0) * (pixels > 0).sum(0)).sqrt()
    return torch.where(evidence > 0, (MARGIN / evidence).clamp(max=MAX_MARGIN), 0).float()


@torch.no_grad()
def shift(model: SegNet, offsets: Tensor) -> None:
    bias = model.classifier.get_parameter("bias")
    bias[: len(offsets)].add_(offsets.to(bias))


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
