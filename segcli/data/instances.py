"""Which pixels form one object, where the labels say so."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from segcli.data.images import decoding_for
from segcli.data.masks import MaskFiles, load_mask
from segcli.data.painting import Shapes, Size
from segcli.data.scenes import Block
from segcli.data.sources import FilePair
from segcli.data.spec import DataSpec
from segcli.data.split import Example


def image_file(example: Example) -> Path | None:
    pair = example.scene.pair if isinstance(example, Block) else example
    return Path(pair.images[0]) if isinstance(pair, FilePair) else None


def instances(example: Example, spec: DataSpec, size: Size) -> np.ndarray | None:
    """H×W numbers that tell objects apart. None where the labels hold only classes."""
    from skimage.measure import label

    if isinstance(example, Block):
        whole = instances(example.scene.pair, spec, example.scene.arrays(spec)[1].shape)
        return None if whole is None else whole[example.window]
    if not isinstance(example, FilePair):
        return None
    labels, how = example.labels, replace(decoding_for(spec), page=example.page)
    if isinstance(labels, Shapes):
        return labels.numbers(size, how)
    if not isinstance(labels, MaskFiles) or not labels.files:
        return None
    if len(labels.files) > 1:
        numbers = np.zeros(size, np.int32)
        for number, file in enumerate(labels.files, 1):
            numbers[load_mask(file, how).codes > (spec.labels.threshold or 1) - 1] = number
        return label(numbers)
    # Values are object numbers where `data.remap` sends all the rest, or ranges, to one class.
    rules = spec.labels
    if rules.threshold is not None or len({rules.rest, *(index for *_, index in rules.ranges)} - {None}) != 1:
        return None
    mask = labels.read(size, how)
    return None if mask.lossy else label(mask.codes)
