"""Separates round objects that touch, by a watershed from the centres of the discs that fit into them."""

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree
from skimage.segmentation import watershed

from segcli.data import PixelSize

# In pixels. Anything less is the raggedness of an outline.
MIN_RADIUS, MIN_NECK = 2.0, 0.75
NECK_FRACTION = 0.1  # of the smaller disc's radius
MIN_PIXELS = 18  # two discs of the least radius


def split_touching(numbers: np.ndarray, pixel: PixelSize) -> None:
    """In place. The parts after an object's first take new numbers at the end."""
    boxes = ndimage.find_objects(numbers)
    spacing, last = np.array([pixel.height, pixel.width]) / max(pixel.height, pixel.width), len(boxes)
    for number, box in enumerate(boxes, 1):
        inside = numbers[box] == number
        if np.count_nonzero(inside) < MIN_PIXELS:
            continue
        depth = ndimage.distance_transform_edt(np.pad(inside, 1), spacing)[1:-1, 1:-1]
        if len(centres := _centres(depth, spacing)) > 1:
            markers = np.zeros(inside.shape, np.int32)
            markers[tuple(centres.T)] = [number, *range(last + 1, last + len(centres))]
            numbers[box][inside] = watershed(-depth, markers, connectivity=2, mask=inside)[inside]
            last += len(centres) - 1


def _centres(depth: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """A disc is an object of its own if it overlaps no larger one, or only across a neck."""
    peaks = np.argwhere((depth == ndimage.maximum_filter(depth, 3)) & (depth >= MIN_RADIUS))
    if len(peaks) < 2:
        return peaks
    radii = depth[tuple(peaks.T)]
    # Among equal discs the outermost come first, which leaves room for the most.
    order = np.lexsort((-np.hypot(*(peaks - peaks.mean(0)).T), -radii))
    points, steps = peaks * spacing, np.linspace(0, 1, 32)[:, None, None]
    tree, undecided, chosen = KDTree(points), np.ones(len(peaks), bool), []
    for peak in order:
        if not undecided[peak]:
            continue
        chosen.append(peak)
        undecided[peak] = False
        # The undecided discs are no larger, so those that overlap this one lie within two of its radii.
        near = np.array(tree.query_ball_point(points[peak], 2 * radii[peak]))
        near = near[undecided[near]]
        near = near[np.hypot(*((peaks[peak] - peaks[near]) * spacing).T) < radii[near] + radii[peak]]
        rows, columns = np.rint(peaks[near] + steps * (peaks[peak] - peaks[near])).astype(int).T
        necks = radii[near] - np.maximum(MIN_NECK, NECK_FRACTION * radii[near])
        undecided[near] = depth[rows, columns].min(1) <= necks
    return peaks[chosen]
