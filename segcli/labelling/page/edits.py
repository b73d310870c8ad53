"""What the brush, the outline tool and Accept do to an image's labels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from skimage.draw import disk

from segcli.data import MAX_OBJECTS, Painted
from segcli.errors import UserError

SPECK_PIXELS = 16
MAX_COVERED, MAX_MENDED = 0.7, 0.25  # of an object's area
FRINGE_WIDTH = 5  # A predicted rim this thin around an outlined object is no object of its own.


class Proposal(NamedTuple):
    """A prediction for one image, in the values of `Painted`. It may be smaller than the image."""

    classes: np.ndarray
    objects: np.ndarray


def stroke(labels: Painted, points: Sequence[tuple[float, float]], radius: float, value: int) -> None:
    """0 erases. A stroke that starts on an object of its own class adds to that object."""
    (height, width), path = labels.classes.shape, np.array(points) - 0.5
    start = tuple(path[0, ::-1].round().clip(0, (height - 1, width - 1)).astype(int))
    number = labels.objects[start] if labels.classes[start] == value else 0
    distances = np.append(0, np.hypot(*np.diff(path, axis=0).T).cumsum())
    dabs = np.append(np.arange(0, distances[-1], max(radius / 4, 0.5)), distances[-1])
    for x, y in zip(*(np.interp(dabs, distances, axis) for axis in path.T), strict=True):
        covered = disk((y, x), max(radius, 0.71), shape=(height, width))
        labels.classes[covered], labels.objects[covered] = value, number


def add_object(labels: Painted, region: tuple[slice, slice], covered: np.ndarray, value: int) -> None:
    """It replaces each object that it nearly covers, whose rim would otherwise count as one more."""
    areas = np.bincount(labels.objects.ravel())
    replaced = np.bincount(labels.objects[region][covered], minlength=len(areas)) > MAX_COVERED * areas
    replaced[0] = False
    rims = replaced[labels.objects]
    labels.classes[rims] = labels.objects[rims] = 0
    labels.classes[region][covered] = value
    labels.objects[region][covered] = _checked(int(labels.objects.max()) + 1)


def accept(labels: Painted, proposal: Proposal, background: int | None) -> None:
    """Fills all that is unlabelled. In a class that has objects, each connected part becomes one."""
    from skimage.measure import label

    drawn, size = labels.classes > 0, labels.classes.shape
    with_objects = np.union1d(labels.classes[labels.objects > 0], proposal.classes[proposal.objects > 0])
    with_objects = with_objects[with_objects != background]
    filled = _enlarged(_cleaned(proposal, labels), size)
    labels.classes, labels.complete = np.where(drawn, labels.classes, filled), True
    if len(with_objects):
        kept = (resized(proposal.classes, size) == labels.classes) & (labels.objects == 0)
        numbers = np.where(kept, resized(proposal.objects, size), 0).astype(np.int32)
        numbers = np.where(numbers > 0, numbers + MAX_OBJECTS, labels.objects)
        rest = label(labels.classes * (np.isin(labels.classes, with_objects) & (numbers == 0)))
        labels.objects = renumbered(numbers + _numbers_for(rest, numbers, labels.classes)[rest])


def _numbers_for(parts: np.ndarray, numbers: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A new one for each part, unless it is a filled speck or a mended edge of an object that it touches."""
    from scipy import ndimage

    part_areas, areas = np.bincount(parts.ravel()), np.bincount(numbers.ravel())
    owners = np.zeros(len(areas), np.uint8)
    owners[numbers] = classes
    beside = ndimage.maximum_filter(numbers, 3)
    touching = (parts > 0) & (beside > 0) & (owners[beside] == classes)
    parts, beside = parts[touching], beside[touching]
    joins = part_areas[parts] < np.maximum(SPECK_PIXELS, MAX_MENDED * areas[beside])
    result = np.append(0, len(areas) + np.arange(1, len(part_areas)))
    result[parts[joins]] = beside[joins]
    return result


def _cleaned(proposal: Proposal, labels: Painted) -> np.ndarray:
    """Specks, and the fringes of outlined objects, take the class of what lies nearest."""
    from scipy import ndimage
    from skimage.measure import label

    drawn, outlined = (resized(each, proposal.classes.shape) for each in (labels.classes, labels.objects))
    classes, outlined = np.where(drawn > 0, drawn, proposal.classes), outlined > 0
    unwanted = classes == 0
    if outlined.any():
        loose = np.isin(classes, np.unique(drawn[outlined])) & ~outlined
        near = ndimage.maximum_filter(outlined, 2 * FRINGE_WIDTH + 1)
        unwanted |= loose & near & ~ndimage.grey_opening(loose, FRINGE_WIDTH + 1)
    parts = label(classes * ~(unwanted | outlined))
    is_speck = np.bincount(parts.ravel()) < SPECK_PIXELS
    is_speck[parts[drawn > 0]] = False
    unwanted |= is_speck[parts] | outlined
    if unwanted.all() or not unwanted.any():
        return classes
    return classes[
        tuple(ndimage.distance_transform_edt(unwanted, return_distances=False, return_indices=True))
    ]


def _enlarged(classes: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """With smooth edges."""
    if classes.shape == size:
        return classes
    result, highest = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    for value in np.unique(classes):
        picture = Image.fromarray((classes == value) * np.uint8(255))
        weight = np.asarray(picture.resize((size[1], size[0]), Image.Resampling.BICUBIC))
        result[weight > highest] = value
        np.maximum(highest, weight, out=highest)
    return result


def resized(values: np.ndarray, size: Sequence[int], box: Sequence[float] = (0, 0, 1, 1)) -> np.ndarray:
    """The nearest values. `box` is the left, top, right and bottom of a part, as fractions."""
    rows, columns = (
        ((start + (np.arange(new) + 0.5) / new * (stop - start)) * old).astype(int).clip(0, old - 1)
        for start, stop, new, old in zip(box[1::-1], box[:1:-1], size, values.shape, strict=False)
    )
    return values[rows][:, columns]


def renumbered(numbers: np.ndarray) -> np.ndarray:
    """From 1, without gaps."""
    distinct = np.union1d(numbers, 0)
    _checked(len(distinct) - 1)
    return np.searchsorted(distinct, numbers).astype(np.uint16)


def _checked(objects: int) -> int:
    if objects > MAX_OBJECTS:
        raise UserError(f"An image can hold at most {MAX_OBJECTS:,} objects. Cut it into parts.")
    return objects
