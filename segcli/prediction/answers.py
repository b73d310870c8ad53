"""What the network says of an image, gathered from its blocks. No data stays no data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from segcli.data import DataSpec
from segcli.objects import ObjectMaps
from segcli.prediction.arrays import softmax
from segcli.prediction.inputs import Input
from segcli.prediction.regions import Region
from segcli.prediction.segmenter import Block, Segmenter


class Answer(NamedTuple):
    mask: np.ndarray
    confidence: np.ndarray | None
    """The probability of the mask's class, from 0 to 255."""
    object_maps: ObjectMaps | None


def no_data_value(spec: DataSpec) -> int:
    """What a mask holds there. Training ignores both values."""
    return 255 if len(spec.classes) <= 255 else 65535


def answer(
    segmenter: Segmenter,
    image: Input,
    with_confidence: bool = False,
    take_probabilities: Callable[[Region, np.ndarray], object] | None = None,
) -> Answer:
    """Probabilities are handed on region by region, since all of them may not fit in memory."""
    size, no_data = image.array.shape[1:], no_data_value(segmenter.spec)
    confidence = np.empty(size, np.uint8) if with_confidence and not segmenter.network.mask_file else None

    def look(block: Block) -> None:
        logits = segmenter.calibrated(block.logits)
        if confidence is not None:
            # A tuned threshold may choose a class that is not the likeliest.
            tuned = segmenter.network.offsets
            chosen = np.take_along_axis(logits, block.labels()[None], 0)[0] if tuned else logits.max(0)
            # Class by class, which stays in the cache and takes a third of a softmax's time.
            confidence[block.region] = np.fmax(
                np.rint(255 / sum(np.exp(each - chosen) for each in logits)), 0
            )
        if take_probabilities is not None:
            probabilities = softmax(logits)
            if image.no_data is not None:
                probabilities[:, image.no_data[block.region]] = np.nan
            take_probabilities(block.region, probabilities)

    looks = confidence is not None or take_probabilities is not None
    mask, object_maps = segmenter.gather(image.array, look if looks else None)
    if mask.itemsize > 1 or (no_data > 255 and image.no_data is not None):
        mask = mask.astype(np.uint16)
    if image.no_data is not None:
        mask[image.no_data] = no_data
        if confidence is not None:
            confidence[image.no_data] = 0
    return Answer(mask, confidence, object_maps)
