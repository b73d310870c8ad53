"""The largest objects that were missed, each with its surroundings."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
from PIL import Image

from segcli.display import to_display
from segcli.evaluation.objects import Miss, ObjectScores
from segcli.report.examples import ERROR_COLOR, data_uri

SIDE = 192
PREDICTED_COLOR = (0, 200, 255)


@dataclass(frozen=True)
class MissPicture:
    miss: Miss
    image_name: str
    source: str


def render_misses(scores: ObjectScores) -> list[MissPicture]:
    from scipy.ndimage import grey_dilation  # Here, so that training does not wait for SciPy to load.

    pictures, split = [], scores.split
    for number, misses in groupby(
        sorted(scores.largest_misses, key=lambda miss: miss.image), lambda miss: miss.image
    ):
        image = split.load(number)[0]
        for miss in misses:
            photo = to_display(image[:, *miss.window(image.shape[1:])], split.spec)
            size = (
                round(photo.width * SIDE / max(photo.size)) or 1,
                round(photo.height * SIDE / max(photo.size)) or 1,
            )
            shown = np.array(photo.resize(size, Image.Resampling.BILINEAR))
            for numbers, color in zip(
                scores.largest_misses[miss], (PREDICTED_COLOR, ERROR_COLOR), strict=True
            ):
                enlarged = np.asarray(Image.fromarray(numbers).resize(size, Image.Resampling.NEAREST))
                shown[grey_dilation(enlarged, 3) != enlarged] = color
            source = data_uri(Image.fromarray(shown), "jpeg", quality=85, subsampling=0)
            pictures.append(MissPicture(miss, split.names[number], source))
    return sorted(pictures, key=lambda picture: picture.miss, reverse=True)
