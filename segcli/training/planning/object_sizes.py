"""Fits the scale and the decoder to the sizes of the labelled objects."""

from collections.abc import Collection

import numpy as np

from segcli.config import Config, amend, flatten
from segcli.config.values import as_typed
from segcli.data import Split

OPEN_KEYS = (
    "data.scale",
    "model.output_stride",
    "model.encoder_addition",
    "augment.scale_range",
    "augment.vflip",
)
SAMPLED_IMAGES, SPECK_PIXELS = 100, 8
# The outputs that must fit across a small object, and the pixels that are plenty for the smallest.
MIN_OUTPUTS, AMPLE_PIXELS = 4, 24
MIN_SCALE = 1 / 8
# Crowds of small objects are the hardest, so training shrinks the typical object to this width.
SHRUNK_PIXELS, MIN_ZOOM = 12, 0.35


def object_widths(split: Split) -> list[float]:
    """Of the smallest objects, the small ones and the typical one: the percentiles 1, 10 and 50."""
    samples = split.samples[:: -(-len(split) // SAMPLED_IMAGES)]
    found = (sample.objects(split.spec) for sample in samples)
    widths = np.concatenate([[], *(_widths(numbers) for numbers in found if numbers is not None)])
    return np.percentile(widths if len(widths) else AMPLE_PIXELS, (1, 10, 50)).tolist()


def _widths(numbers: np.ndarray) -> np.ndarray:
    """From area over outline, which is a disc's diameter, and stays small for a fibre. Specks have none."""
    areas = np.bincount(numbers.ravel())
    outlines = np.zeros_like(areas)
    for one, other in (numbers[1:], numbers[:-1]), (numbers[:, 1:], numbers[:, :-1]):
        outlines += np.bincount(np.append(one[one != other], other[one != other]), minlength=len(areas))
    return (16 / np.pi * areas / np.maximum(outlines, 1))[1:][areas[1:] > SPECK_PIXELS]


def fit_to_objects(config: Config, split: Split, open_keys: Collection[str]) -> tuple[Config, list[str]]:
    """With the settings among `open_keys` chosen, and a note of those that changed."""
    (smallest, small, typical), (low, high) = object_widths(split), config.augment.scale_range
    fitting = max(2.0 ** -int(np.log2(max(smallest / AMPLE_PIXELS, 1))), MIN_SCALE)
    scale = fitting if "data.scale" in open_keys else config.data.scale
    stride = 2 ** int(np.log2(max(small * scale / MIN_OUTPUTS, 1)))
    wanted = {
        "data.scale": scale,
        "model.output_stride": min(stride, config.model.output_stride or 1),
        "model.encoder_addition": True,  # Unpooling alone does not place the line between two objects.
        "augment.scale_range": [min(max(round(SHRUNK_PIXELS / (typical * scale), 2), MIN_ZOOM), low), high],
        "augment.vflip": True,
    }
    now = flatten(config)
    changes = [f"{key}={as_typed(wanted[key])}" for key in open_keys if wanted[key] != now[key]]
    note = f"objects typically {typical:.0f} pixels wide, and small ones {small:.0f}: {' '.join(changes)}"
    return amend(config, changes), [note] * bool(changes)
