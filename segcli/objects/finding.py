"""From a class mask to one map of numbered objects, on which every table, outline and picture is built."""

from typing import NamedTuple

import numpy as np

from segcli.data import DataSpec, background_of
from segcli.objects.flows import ObjectMaps, decode
from segcli.objects.rules import Finder, pixels_of
from segcli.objects.runs import connected_parts

# A speck is smaller than this fraction of its class's typical object, within these limits in pixels.
SPECK_FRACTION, SPECK_LIMITS = 0.1, (4, 64)


class Objects(NamedTuple):
    mask: np.ndarray
    """The class mask that agrees with `numbers`. Values past the classes are no data."""
    numbers: np.ndarray
    """H×W: each object's pixels hold its number, from 1 without gaps, and all others 0."""
    classes: np.ndarray
    """The class of object 1, 2 and so on."""


def find_objects(mask: np.ndarray, spec: DataSpec, finder: Finder, maps: ObjectMaps | None = None) -> Objects:
    """The objects in the `maps`, or else each class's connected parts, split and sifted as `finder` says."""
    if maps is not None:
        numbers = decode(foreground_of(mask, spec), maps)
        if finder.split_touching:
            from segcli.objects.splitting import split_touching

            split_touching(numbers, finder.pixel)
        found = Objects(mask, numbers, commonest_classes(mask, numbers))
        return _sifted(found, spec, finder)
    numbers, labels = connected_parts((mask.astype(np.uint16) + 1) * foreground_of(mask, spec))
    found = Objects(mask, numbers, (labels - 1).astype(mask.dtype))
    if finder.split_touching:
        found = _split(found, finder)
    changes_mask = finder.split_touching or finder.drop_specks or finder.fewest_pixels > 1
    return _sifted(found, spec, finder) if changes_mask and len(labels) else found


def _split(found: Objects, finder: Finder) -> Objects:
    numbers, classes = np.zeros_like(found.numbers), list[int]()
    for index in np.unique(found.classes):
        _draw_dividing_lines(parts := finder.parts(found.mask == index))
        np.add(parts, len(classes), out=numbers, where=parts > 0)
        classes += [index] * int(parts.max())
    return Objects(found.mask, numbers, np.array(classes, found.mask.dtype))


def foreground_of(mask: np.ndarray, spec: DataSpec) -> np.ndarray:
    return (mask != background_of(spec)) & (mask < len(spec.classes))


def commonest_classes(mask: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """The class that covers most of object 1, 2 and so on."""
    inside, count = numbers > 0, int(numbers.max())
    owners, labels = numbers[inside], mask[inside]
    classes, most = np.zeros(count, mask.dtype), np.zeros(count, int)
    for index in np.flatnonzero(np.bincount(labels)):
        pixels = np.bincount(owners[labels == index], minlength=count + 1)[1:]
        classes[pixels > most], most = index, np.maximum(pixels, most)
    return classes


def _draw_dividing_lines(numbers: np.ndarray) -> None:
    """In place. A class mask can show that two objects are apart only by a gap between them."""
    from scipy import ndimage

    numbers[ndimage.maximum_filter(numbers, 3) > numbers] = 0
    # A line may cut a few pixels off, which would pass for another object.
    pieces, count = ndimage.label(numbers, np.ones((3, 3)))
    inside, owners = pieces > 0, np.zeros(count + 1, np.int32)
    owners[pieces[inside]] = numbers[inside]
    largest = np.zeros(owners.max() + 1, np.int32)
    by_size = pixels_of(pieces).argsort() + 1
    largest[owners[by_size]] = by_size
    numbers[largest[numbers] != pieces] = 0


def _sifted(found: Objects, spec: DataSpec, finder: Finder) -> Objects:
    """Without the small objects, whose pixels go to the background, or else to the nearest object."""
    pixels = np.bincount(found.numbers[found.numbers > 0], minlength=len(found.classes) + 1)[1:]
    kept = pixels >= max(finder.fewest_pixels, 1)
    for index in np.unique(found.classes) if finder.drop_specks else ():
        # The typical object holds the median pixel. The median object may well be a speck.
        sizes = np.sort(pixels[found.classes == index])
        typical = sizes[sizes.cumsum().searchsorted(sizes.sum() / 2)]
        kept &= (found.classes != index) | (pixels >= np.clip(SPECK_FRACTION * typical, *SPECK_LIMITS))
    numbers = np.append(np.int32(0), kept.cumsum(dtype=np.int32) * kept)[found.numbers]
    classes, background = found.classes[kept], background_of(spec)
    mask = np.where(numbers > 0, np.append(found.mask.dtype.type(0), classes)[numbers], found.mask)
    vacant = (numbers == 0) & (mask < len(spec.classes))
    if background is not None:
        mask[vacant] = background
    elif kept.any():
        from scipy import ndimage

        nearest = ndimage.distance_transform_edt(numbers == 0, return_distances=False, return_indices=True)
        numbers[vacant] = numbers[*nearest[:, vacant]]
        mask[vacant] = classes[numbers[vacant] - 1]
    return Objects(mask, numbers, classes)
