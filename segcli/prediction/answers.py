"""What the network says of an image, gathered from its blocks. No data stays no data."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from segcli.data import DataSpec
from segcli.prediction.arrays import softmax
from segcli.prediction.inputs import Input
from segcli.prediction.regions import Region
from segcli.prediction.segmenter import Block, Segmenter


class Answer(NamedTuple):
    mask: np.ndarray
    confidence: np.ndarray | None
    """The probability of the mask's class, from 0 to 255."""
    extra_maps: np.ndarray | None
    """M×H×W: what the network gives beyond the classes."""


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
    size, classes, no_data = image.array.shape[1:], len(segmenter.spec.classes), no_data_value(segmenter.spec)
    is_wide = classes > 256 or (no_data > 255 and image.no_data is not None)
    mask, extra_maps = np.empty(size, np.uint16 if is_wide else np.uint8), None
    confidence = np.empty(size, np.uint8) if with_confidence and not segmenter.network.mask_file else None
    for region, maps in segmenter.maps(image.array):
        mask[region] = labels = Block(region, maps[:classes]).labels()
        if len(maps) > classes:
            if extra_maps is None:
                extra_maps = np.empty((len(maps) - classes, *size), np.float32)
            extra_maps[:, *region] = maps[classes:]
        if confidence is None and take_probabilities is None:
            continue
        probabilities = softmax(segmenter.calibrated(maps[:classes]))
        if image.no_data is not None:
            probabilities[:, image.no_data[region]] = np.nan
        if confidence is not None:
            # A tuned threshold may choose a class that is not the likeliest.
            tuned = segmenter.network.offsets
            chosen = np.take_along_axis(probabilities, labels[None], 0)[0] if tuned else probabilities.max(0)
            confidence[region] = np.fmax(np.rint(chosen * 255), 0)
        if take_probabilities is not None:
            take_probabilities(region, probabilities)
    if image.no_data is not None:
        mask[image.no_data] = no_data
    return Answer(mask, confidence, extra_maps)
