"""Loss weights that keep rare classes from being drowned out."""

import numpy as np
from numpy.typing import NDArray

from segcli.config import LossConfig
from segcli.data import Split
from segcli.errors import UserError

# A class of a few stray pixels would otherwise dominate every batch that it turns up in.
LARGEST_SQRT_WEIGHT = 10.0


def median_frequency(class_pixels: NDArray[np.int64], image_pixels: NDArray[np.int64]) -> NDArray[np.float64]:
    """The paper's weights, from counts per image and class. A class without pixels gets 1."""
    pixels = class_pixels.sum(0)
    present = pixels > 0
    frequency = pixels[present] / (image_pixels @ (class_pixels > 0))[present]
    weights = np.ones(len(pixels))
    weights[present] = np.median(frequency) / frequency
    return weights


def class_weights(config: LossConfig, split: Split) -> list[float] | None:
    choice, classes = config.class_weights, split.class_pixels.shape[1]
    if isinstance(choice, list):
        if len(choice) != classes:
            raise UserError(
                f"loss.class_weights has {len(choice)} entries, but the data has {classes} classes. "
                "Give one per class, in the order that `segcli check` lists them."
            )
        return choice
    if choice == "none":
        return None
    image_pixels = split.class_pixels.sum(1) if split.spec.partial else np.prod(split.sizes, axis=1)
    weights = median_frequency(split.class_pixels, image_pixels)
    if choice == "sqrt":
        weights = np.minimum(np.sqrt(weights), LARGEST_SQRT_WEIGHT)
    return [float(weight) for weight in weights]
