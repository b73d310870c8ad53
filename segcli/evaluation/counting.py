"""One pass over a split that counts pixels at the masks' own size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from segcli.data import IGNORE, DataSpec, Split
from segcli.evaluation.confidence import Confidence
from segcli.evaluation.scores import Counts, Evaluation, ImageCounts
from segcli.models.base import SegNet
from segcli.models.loss import Criterion
from segcli.prediction import Network, Segmenter, evaluating

PIXELS_COUNTED_AT_ONCE = 1 << 22

Comparison = Callable[[int], tuple[Tensor, Tensor, float]]
"""Gives an image's true mask, its predicted mask and its summed loss."""
Observer = Callable[[int, Tensor, Tensor], object]
"""Is shown each image's index, its true mask and its predicted mask."""


def evaluate(
    model: SegNet,
    split: Split,
    spec: DataSpec,
    criterion: Criterion | None,
    *,
    device: torch.device,
    boundary: bool = True,
    indices: Sequence[int] | None = None,
    advance: Callable[[], object] | None = None,
    observe: Observer | None = None,
) -> Evaluation:
    """Score a model that is on `device`, and leave it in the mode in which it was.

    `indices` picks a shard of the split; `advance` is called after each image.
    """
    with evaluating(model):
        segmenter = Segmenter(Network.from_model(model, device), spec)
        return evaluate_segmenter(
            segmenter, split, criterion, boundary=boundary, indices=indices, advance=advance, observe=observe
        )


def evaluate_segmenter(
    segmenter: Segmenter,
    split: Split,
    criterion: Criterion | None,
    *,
    boundary: bool = True,
    indices: Sequence[int] | None = None,
    advance: Callable[[], object] | None = None,
    observe: Observer | None = None,
) -> Evaluation:
    confidence = Confidence.none()

    def compare(index: int) -> tuple[Tensor, Tensor, float]:
        nonlocal confidence
        image, truth = split.load(index)
        prediction = segmenter.empty_mask(image)
        loss_sum = math.nan if criterion is None else 0.0
        for block in segmenter.blocks(image):
            prediction[block.region] = block.labels()
            if segmenter.network.mask_file is None:
                confidence += Confidence.of(block.logits, truth[block.region])
            if criterion is not None:
                target = truth[block.region].to(block.logits.device).long()
                loss_sum += float(criterion.pixel_sum(block.logits[None], target[None]))
        return truth, prediction, loss_sum

    counted = count(
        compare, split, segmenter.spec, boundary=boundary, indices=indices, advance=advance, observe=observe
    )
    return replace(counted, confidence=confidence)


def count(
    compare: Comparison,
    split: Split,
    spec: DataSpec,
    *,
    boundary: bool = True,
    indices: Sequence[int] | None = None,
    advance: Callable[[], object] | None = None,
    observe: Observer | None = None,
) -> Evaluation:
    classes = len(spec.classes)
    total = np.zeros((classes, classes), dtype=np.int64)
    images = []
    for index in range(len(split)) if indices is None else indices:
        truth, prediction, loss_sum = compare(index)
        confusion = confusion_matrix(truth, prediction, classes)
        total += confusion
        images.append(
            ImageCounts(
                index,
                split.names[index],
                truth=confusion.sum(1),
                predicted=confusion.sum(0),
                correct=confusion.diagonal().copy(),
                loss_sum=loss_sum,
                boundary_f1=_boundary_f1(truth, prediction) if boundary and not spec.partial else math.nan,
            )
        )
        if observe is not None:
            observe(index, truth, prediction)
        if advance is not None:
            advance()
    return Evaluation(tuple(spec.classes), total, tuple(images))


def confusion_matrix(truth: Tensor, prediction: Tensor, classes: int) -> Counts:
    """Pixels by true class (rows) and predicted class, without the ignored ones."""
    counts = torch.zeros((classes + 1) * classes, dtype=torch.int64)
    parts = (mask.flatten().split(PIXELS_COUNTED_AT_ONCE) for mask in (truth, prediction))
    for true, predicted in zip(*parts, strict=True):
        # Ignored pixels fall in an extra first row, which is quicker than selecting the others.
        cells = (true.int() - IGNORE) * classes + predicted
        counts += torch.bincount(cells, minlength=len(counts))
    return counts.view(classes + 1, classes)[1:].numpy()


def _boundary_f1(truth: Tensor, prediction: Tensor) -> float:
    # Imported here so that training does not wait for SciPy to load.
    from segcli.evaluation.boundary import boundary_f1

    return boundary_f1(truth.numpy(), prediction.numpy())
