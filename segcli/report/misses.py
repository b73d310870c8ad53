"""The largest objects that were missed, each with its surroundings."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from PIL import Image
from torch import Tensor

from segcli.display import to_display
from segcli.evaluation.objects import ImageObjects, Miss, ObjectScores
from segcli.report.examples import ERROR_COLOR, data_uri

SIDE, MIN_SHOWN = 192, 32
PREDICTED_COLOR = (0, 200, 255)


@dataclass(frozen=True)
class MissPicture:
    miss: Miss
    image_name: str
    source: str


def render_misses(scores: ObjectScores, predict: Callable[[int, Tensor], Tensor]) -> list[MissPicture]:
    from scipy.ndimage import grey_dilation  # Here, so that training does not wait for SciPy to load.

    pictures, split = [], scores.split
    for number, misses in groupby(
        sorted(scores.largest_misses, key=lambda miss: miss.image), lambda miss: miss.image
    ):
        image, truth = split.load(number)
        objects = ImageObjects(split, number, scores.rules)
        prediction, predicted = objects.predicted(predict(number, image).numpy())
        for miss in misses:
            window = _window(miss, prediction.shape)
            photo = to_display(image[:, *window], split.spec)
            size = (
                round(photo.width * SIDE / max(photo.size)) or 1,
                round(photo.height * SIDE / max(photo.size)) or 1,
            )
            shown = np.array(photo.resize(size, Image.Resampling.BILINEAR))
            (true,) = objects.truths(truth.numpy(), [miss.class_index])
            of_class = predicted[window] * (prediction[window] == miss.class_index)
            for numbers, color in ((of_class, PREDICTED_COLOR), (true.numbers[window], ERROR_COLOR)):
                enlarged = np.asarray(Image.fromarray(numbers).resize(size, Image.Resampling.NEAREST))
                shown[grey_dilation(enlarged, 3) != enlarged] = color
            source = data_uri(Image.fromarray(shown), "jpeg", quality=85, subsampling=0)
            pictures.append(MissPicture(miss, split.names[number], source))
    return sorted(pictures, key=lambda picture: picture.miss, reverse=True)


def _window(miss: Miss, size: tuple[int, ...]) -> tuple[slice, ...]:
    """A square of twice the object's size, moved to lie within the image."""
    top, left, bottom, right = miss.box
    side = max(MIN_SHOWN, 2 * (bottom - top), 2 * (right - left))
    starts = (
        max(0, min((ends - side) // 2, whole - side))
        for ends, whole in zip((top + bottom, left + right), size, strict=True)
    )
    return tuple(slice(start, start + side) for start in starts)
