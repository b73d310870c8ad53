"""The baseline for counting: blur, Otsu's threshold and a watershed, tuned on training images."""

from itertools import product

import numpy as np
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.morphology import local_maxima, reconstruction
from skimage.segmentation import watershed

from segcli.data import PixelSize, Split
from segcli.objects import Finder
from segcli.objects.matching import Truth
from segcli.objects.rules import pixels_of

TUNING_IMAGES = 12
POLARITIES, BLURS, TOLERANCES, MIN_AREAS = ("bright", "dark", "rarer"), (1, 2, 4), (0.5, 2), (10, 30, 100)


def separate(grey: np.ndarray, polarity: str, blur: float, tolerance: float) -> np.ndarray:
    """As in ImageJ, whose watershed starts from the peaks of the distance that stand out by `tolerance`."""
    smooth = ndimage.gaussian_filter(grey, blur)
    covered = smooth > threshold_otsu(smooth)
    if polarity == "dark" or (polarity == "rarer" and covered.mean() > 0.5):
        covered = ~covered
    depth = ndimage.distance_transform_edt(ndimage.binary_fill_holes(covered))
    peaks = local_maxima(reconstruction(depth - tolerance, depth)) & (depth > 0)
    return watershed(-depth, ndimage.label(peaks, np.ones((3, 3)))[0], mask=depth > 0)


def _counts(split: Split, index: int, settings: tuple[str, float, float]) -> np.ndarray:
    """For each least area, the true, found and false objects."""
    counts = np.zeros((len(MIN_AREAS), 3), int)
    for sample in split.samples:
        image, mask = sample.arrays(split.spec)
        truth = Truth(mask, index, sample.objects(split.spec), Finder(PixelSize()))
        numbers = separate(image.mean(2), *settings)
        for row, area in zip(counts, MIN_AREAS, strict=True):
            row += truth.match(numbers * (np.append(0, pixels_of(numbers)) >= area)[numbers], 0.5).objects
    return counts


def score_watershed(train: Split, test: Split, index: int) -> tuple[float, float]:
    """The F1 of that class's objects, and the error of their total count."""
    few, grid = train.subset(range(0, len(train), -(-len(train) // TUNING_IMAGES))), []
    for settings in product(POLARITIES, BLURS, TOLERANCES):
        counts = _counts(few, index, settings)
        grid += [(row[1] / row.sum(), settings, place) for place, row in enumerate(counts)]
    _, settings, place = max(grid)
    true, found, false = _counts(test, index, settings)[place].tolist()
    return 2 * found / (true + found + false), (found + false) / true - 1
