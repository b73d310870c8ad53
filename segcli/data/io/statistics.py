"""Fixes the channel count, the depth and the normalisation from the scanned images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.io.bands import LUMA, convertible
from segcli.data.io.facts import ImageFacts
from segcli.data.io.images import check_range, check_scaling, fits_eight_bits
from segcli.data.notes import Notes, named
from segcli.data.spec import DataSpec
from segcli.wording import counted


def choose_channels(images: Sequence[ImageFacts]) -> int:
    bands = Counter(image.bands - image.opaque for image in images)
    stored = Counter(image.bands for image in images)
    # A saturated fourth band in a few files does not make them RGB.
    if len(stored) == 1 and len(bands) > 1:
        return next(iter(stored))
    commonest = bands.most_common(1)[0][0]
    if commonest > 4 or (commonest in (2, 4) and bands[commonest] > 0.9 * len(images)):
        return commonest
    return 3 if max(bands) >= 3 else 1


def _check_images(names: Sequence[str], images: Sequence[ImageFacts], channels: int, notes: Notes) -> None:
    for name, image in zip(names, images, strict=True):
        if not convertible(image.bands, channels):
            notes.problems.append(
                f"{name}: has {counted(image.bands, 'channel')}, where {channels} are needed. "
                "Give every image the same bands, or choose those that all have with data.bands."
            )
    if which := _named(names, (i.bands != channels and convertible(i.bands, channels) for i in images)):
        notes.guesses.append(f"Converted to {'grey' if channels == 1 else 'RGB'}: {which} (data.channels).")
    if which := _named(names, (image.orientation > 1 for image in images)):
        notes.guesses.append(f"Turned upright by EXIF orientation: {which} (data.exif).")
    if which := _named(names, (image.dropped_band for image in images)):
        bands = next(image.bands for image in images if image.dropped_band) + 1
        notes.guesses.append(
            f"The last of {bands} bands is dropped as transparency in {which}. If it holds data, such as "
            f"infrared, set data.channels={bands}."
        )
    if which := _named(names, (image.missing for image in images)):
        notes.guesses.append(f"Pixels that are transparent, NaN or marked as no data are ignored in {which}.")


def check_for_model(
    names: Sequence[str], images: Sequence[ImageFacts], model: DataSpec, notes: Notes
) -> None:
    _check_images(names, images, model.channels, notes)
    for name, image in zip(names, images, strict=True):
        check_scaling(image.scaling, model, name)
        check_range(image.dtype, image.largest, sum(image.mean) / image.bands, model, name)


def check_for_training(
    names: Sequence[str], images: Sequence[ImageFacts], channels: int, config: DataConfig, notes: Notes
) -> None:
    """Stops where the images of a new model disagree."""
    _check_images(names, images, channels, notes)
    if which := _named(names, (image.scaling != images[0].scaling for image in images)):
        notes.problems.append(
            f"{names[0]} states {images[0].scaling or 'no scale or offset'} for its values, unlike {which}. "
            "Apply each file's own, with gdal_translate -unscale -ot Float32."
        )
    extra = (i.bands - i.opaque in (2, 4) and i.bands != channels and channels in (1, 3) for i in images)
    if config.channels is None and (which := _named(names, extra)):
        notes.problems.append(
            f"The other images lack the last band of {which}. Choose the bands that all have with "
            f"data.bands, or drop that band with data.channels={channels}."
        )
    if len({image.dtype for image in images}) == 1:
        return
    if is_eight_bit(images):
        misfits = [not fits_eight_bits(image.dtype, image.largest) for image in images]
        if which := _named(names, (image.largest > 255 for image in images)):
            notes.guesses.append(f"Reduced from 16 bits to the 8 bits of the other images: {which}.")
    else:  # Values are used as stored, so those of each type must reach about as far.
        tops = {kind: max(i.largest for i in images if i.dtype == kind) for kind in {i.dtype for i in images}}
        reference = tops[Counter(image.dtype for image in images).most_common(1)[0][0]]
        misfits = [not reference / 3 <= tops[image.dtype] <= reference * 3 for image in images]
    if which := _named(names, misfits):
        notes.problems.append(
            f"The values of {which} have another depth and range than the rest, and the files do not say "
            "which is white. Save all images at one depth, or leave some out with data.exclude."
        )


def check_turns(names: Sequence[str], images: Sequence[ImageFacts], notes: Notes) -> None:
    """Labels drawn without the EXIF turn show in their size, unless no turn changes an image's size."""
    if any(image.orientation >= 5 and image.height != image.width for image in images):
        return
    if which := _named(names, (image.orientation > 1 for image in images)):
        notes.doubt(
            f"EXIF turns {which}, and nothing shows whether the labels were drawn with that turn.",
            {
                "if the labelling tool showed them upright": "data.exif=true",
                "if it showed them as stored": "data.exif=false",
            },
        )


def _named(names: Sequence[str], flags: Iterable[bool]) -> str:
    chosen = list(compress(names, flags))
    return named(chosen) if chosen else ""


def is_eight_bit(images: Sequence[ImageFacts]) -> bool:
    types = {image.dtype for image in images}
    return "uint8" in types and types <= {"uint8", "uint16"}


def _converted(values: list[float], channels: int) -> list[float]:
    if len(values) == channels:
        return values
    if len(values) < 3:
        return values[:1] * channels
    return [float(LUMA @ values[:3])] if channels == 1 else values[:channels]


def normalisation(
    images: Sequence[ImageFacts], channels: int, eight_bit: bool
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation per channel, over all pixels."""
    images = [image for image in images if convertible(image.bands, channels)]
    if not images:
        return (0.0,) * channels, (1.0,) * channels
    unit = np.array([[257.0 if eight_bit and image.largest > 255 else 1.0] for image in images])
    means = np.array([_converted(image.mean, channels) for image in images]) / unit
    variances = np.array([_converted(image.variance, channels) for image in images]) / unit**2
    weights = np.array([_converted(image.present, channels) for image in images])
    weights *= [[image.height * image.width] for image in images]
    weights /= weights.sum(0).clip(1e-9)
    mean = (weights * means).sum(0)
    deviation = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))
    # A constant channel must not be divided by zero.
    deviation[deviation <= 1e-6 * np.abs(mean)] = 1
    return tuple(mean.tolist()), tuple(deviation.tolist())
