"""One pass over a split that counts pixels at the masks' own size."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segcli.data import IGNORE, DataSpec, Split
from segcli.evaluation.boundary import boundary_f1
from segcli.evaluation.confidence import Confidence
from segcli.evaluation.scores import Counts, Evaluation, ImageCounts
from segcli.models.base import SegNet
from segcli.models.loss import Criterion
from segcli.objects import ObjectMaps
from segcli.prediction import Network, Segmenter, evaluating
from segcli.prediction.segmenter import Block, Parts

PIXELS_COUNTED_AT_ONCE = 1 << 22

Comparison = Callable[[int], tuple[Tensor, Tensor, float, ObjectMaps | None]]
"""Gives an image's true mask, its predicted mask, its summed loss and any object maps."""
Observer = Callable[[int, Tensor, Tensor, ObjectMaps | None], Tensor]
"""Is shown each image's index, its true mask and the prediction, and gives the mask to count."""


def evaluate(
    model: SegNet,
    split: Split,
    spec: DataSpec,
    criterion: Criterion | None,
    *,
    device: torch.device,
    **options: Any,
) -> Evaluation:
    """Score a model that is on `device`, and leave its mode as it was. `options` are `count`'s."""
    with evaluating(model):
        segmenter = Segmenter(Network.from_model(model, device), spec)
        return evaluate_segmenter(segmenter, split, criterion, **options)


@torch.no_grad()
def evaluate_segmenter(
    segmenter: Segmenter,
    split: Split,
    criterion: Criterion | None,
    *,
    indices: Sequence[int] | None = None,
    **options: Any,
) -> Evaluation:
    confidence = Confidence.none()
    batches = deque(_batches(segmenter, split, range(len(split)) if indices is None else indices))
    order = [index for batch in batches for index in batch]
    waiting: deque[tuple[Tensor, Tensor, Parts]] = deque()

    def compare(_: int) -> tuple[Tensor, Tensor, float, ObjectMaps | None]:
        if not waiting:
            waiting.extend(_predicted(segmenter, split, batches.popleft()))
        image, truth, parts = waiting.popleft()
        loss_sum = math.nan if criterion is None else 0.0

        def look(block: Block) -> None:
            nonlocal confidence, loss_sum
            logits = segmenter.calibrated(block.logits)
            if segmenter.network.mask_file is None:
                confidence += Confidence.of(logits, truth[block.region])
            if criterion is not None:
                target = truth[block.region].to(logits.device).long()
                loss_sum += float(criterion.pixel_sum(logits[None], target[None]))

        prediction, maps = segmenter.gather(image, look, parts)
        return truth, prediction, loss_sum, maps

    counted = count(compare, split, segmenter.spec, indices=order, **options)
    images = sorted(counted.images, key=lambda image: image.index)
    return replace(counted, images=tuple(images), confidence=confidence)


def _batches(segmenter: Segmenter, split: Split, indices: Sequence[int]) -> list[list[int]]:
    """Images of one size that can pass through the network together."""
    batches: list[list[int]] = []
    filling: dict[tuple[int, int], list[int]] = {}
    most = {size: segmenter.batch_size(size) for size in set(split.sizes)}
    for index in indices:
        size = split.sizes[index]
        if size not in filling or len(filling[size]) == most[size]:
            filling[size] = []
            batches.append(filling[size])
        filling[size].append(index)
    return batches


def _predicted(
    segmenter: Segmenter, split: Split, batch: list[int]
) -> Iterator[tuple[Tensor, Tensor, Parts]]:
    """Each image with its mask and its logits."""
    images, masks = zip(*map(split.load, batch), strict=True)
    return zip(images, masks, segmenter.maps_of_each(images), strict=True)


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
    """`indices` picks a shard of the split; `advance` is called after each image."""
    classes = len(spec.classes)
    total = np.zeros((classes, classes), dtype=np.int64)
    images, strokes = [], any(sample.is_strokes for sample in split.samples)
    boundary = boundary and not strokes
    for index in range(len(split)) if indices is None else indices:
        truth, prediction, loss_sum, maps = compare(index)
        if observe is not None:
            prediction = observe(index, truth, prediction, maps)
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
                boundary_f1=boundary_f1(truth.numpy(), prediction.numpy()) if boundary else math.nan,
            )
        )
        if advance is not None:
            advance()
    return Evaluation(tuple(spec.classes), total, tuple(images), strokes=strokes)


def confusion_matrix(truth: Tensor, prediction: Tensor, classes: int) -> Counts:
    """Pixels by true class (rows) and predicted class, without the ignored ones."""
    counts = torch.zeros((classes + 1) * classes, dtype=torch.int64)
    parts = (mask.flatten().split(PIXELS_COUNTED_AT_ONCE) for mask in (truth, prediction))
    for true, predicted in zip(*parts, strict=True):
        # Ignored pixels fall in an extra first row, which is quicker than selecting the others.
        cells = (true.int() - IGNORE) * classes + predicted
        counts += torch.bincount(cells, minlength=len(counts))
    return counts.view(classes + 1, classes)[1:].numpy()
