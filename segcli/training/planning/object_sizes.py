"""Fits the scale and the decoder to the sizes of the labelled objects."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from segcli.config import Config
from segcli.data import Split

OPEN_KEYS = ("data.scale", "model.output_stride", "model.encoder_addition")
SAMPLED_IMAGES, SPECK_PIXELS = 24, 8
# Of a small object's diameter: the outputs that must fit across it, and the pixels that are plenty.
MIN_OUTPUTS, AMPLE_PIXELS = 4, 24
MIN_SCALE = 1 / 8


def small_diameter(split: Split) -> float:
    """That which nine in ten objects exceed."""
    samples = split.samples[:: -(-len(split) // SAMPLED_IMAGES)]
    found = (sample.objects(split.spec) for sample in samples)
    widths = np.concatenate([[], *(_widths(numbers) for numbers in found if numbers is not None)])
    return float(np.percentile(widths, 10)) if len(widths) else AMPLE_PIXELS


def _widths(numbers: np.ndarray) -> np.ndarray:
    """From area over outline, which is a disc's diameter, and stays small for a fibre. Specks have none."""
    areas = np.bincount(numbers.ravel())
    outlines = np.zeros_like(areas)
    for one, other in (numbers[1:], numbers[:-1]), (numbers[:, 1:], numbers[:, :-1]):
        outlines += np.bincount(np.append(one[one != other], other[one != other]), minlength=len(areas))
    return (16 / np.pi * areas / np.maximum(outlines, 1))[1:][areas[1:] > SPECK_PIXELS]


def fit_to_objects(config: Config, split: Split, open_keys: Collection[str]) -> tuple[Config, list[str]]:
    """With the settings among `open_keys` chosen, and a note of those that changed."""
    diameter, data, model, changes = small_diameter(split), config.data, config.model, []
    scale = max(2.0 ** -int(np.log2(max(diameter / AMPLE_PIXELS, 1))), MIN_SCALE)
    if "data.scale" in open_keys and scale != data.scale:
        data = replace(data, scale=scale)
        changes.append(f"data.scale={scale:g}")
    stride = 2 ** int(np.log2(max(diameter * data.scale / MIN_OUTPUTS, 1)))
    if "model.output_stride" in open_keys and stride < (model.output_stride or 1):
        model = replace(model, output_stride=stride)
        changes.append(f"model.output_stride={stride}")
    # Unpooling alone does not place the line between two objects.
    if "model.encoder_addition" in open_keys and not model.encoder_addition:
        model = replace(model, encoder_addition=True)
        changes.append("model.encoder_addition=true")
    note = f"objects the small ones are {diameter:.0f} pixels wide, so {' '.join(changes)}"
    return replace(config, data=data, model=model), [note] * bool(changes)
