"""An image's mask, confidence and probabilities, in which no data stays no data."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segcli.data import DataSpec
from segcli.prediction.inputs import Input
from segcli.prediction.regions import Region
from segcli.prediction.segmenter import Segmenter


def no_data_value(spec: DataSpec) -> int:
    """What a mask holds there. Training ignores both values."""
    return 255 if len(spec.classes) <= 255 else 65535


def answer(
    segmenter: Segmenter,
    image: Input,
    with_confidence: bool = False,
    take_probabilities: Callable[[Region, Tensor], object] | None = None,
) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
    """The mask, and the highest probability from 0 to 255. Probabilities are handed on region by region."""
    mask = segmenter.empty_mask(image.pixels)
    with_confidence = with_confidence and not segmenter.network.mask_file
    confidence = torch.empty(mask.shape, dtype=torch.uint8) if with_confidence else None
    no_data = None if image.no_data is None else torch.from_numpy(np.ascontiguousarray(image.no_data))
    for block in segmenter.blocks(image.pixels):
        mask[block.region] = block.labels()
        if confidence is None and take_probabilities is None:
            continue
        probabilities = block.logits.softmax(0).cpu()
        if no_data is not None:
            probabilities.masked_fill_(no_data[block.region], torch.nan)
        if confidence is not None:
            confidence[block.region] = probabilities.amax(0).mul_(255).round_().nan_to_num_(0)
        if take_probabilities is not None:
            take_probabilities(block.region, probabilities)
    if no_data is not None:
        value = no_data_value(segmenter.spec)
        mask = (mask if value == 255 else mask.int()).masked_fill_(no_data, value)
    return mask.numpy(), None if confidence is None else confidence.numpy()
