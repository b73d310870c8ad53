"""Fixes the channel count, the depth and the normalisation from the scanned images."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.io.bands import convertible, to_channels
from segcli.data.io.facts import ImageFacts
from segcli.data.io.images import check_range, check_scaling, fits_eight_bits
from segcli.data.notes import Notes, named
from segcli.data.samples import Sample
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


def _check_images(samples: Sequence[Sample], channels: int, notes: Notes) -> None:
    for name, image in ((sample.name, sample.image) for sample in samples):
        if not convertible(image.bands, channels):
            notes.problems.append(
                f"{name}: has {counted(image.bands, 'channel')}, where {channels} are needed. "
                "Give every image the same bands, or choose those that all have with data.bands."
            )
    if which := _named(samples, lambda i: i.bands != channels and convertible(i.bands, channels)):
        notes.guess(f"Converted to {'grey' if channels == 1 else 'RGB'}: {which} (data.channels).")
    if which := _named(samples, lambda image: image.orientation > 1):
        notes.guess(f"Turned upright by EXIF orientation: {which} (data.exif).")
    if which := _named(samples, lambda image: image.dropped_band):
        bands = next(sample.image.bands for sample in samples if sample.image.dropped_band) + 1
        notes.guess(
            f"The last of {bands} bands is dropped as transparency in {which}. If it holds data, such as "
            f"infrared, set data.channels={bands}."
        )
    if which := _named(samples, lambda image: image.missing):
        notes.guess(f"Pixels that are transparent, NaN or marked as no data are ignored in {which}.")


def check_for_model(samples: Sequence[Sample], model: DataSpec, notes: Notes) -> None:
    _check_images(samples, model.channels, notes)
    for name, image in ((sample.name, sample.image) for sample in samples):
        check_scaling(image.scaling, model, name)
        check_range(image.dtype, image.largest, sum(image.mean) / image.bands, model, name)


def check_for_training(samples: Sequence[Sample], channels: int, config: DataConfig, notes: Notes) -> None:
    """Stops where the images of a new model disagree."""
    _check_images(samples, channels, notes)
    images = [sample.image for sample in samples]
    if which := _named(samples, lambda image: image.scaling != images[0].scaling):
        notes.problems.append(
            f"{samples[0].name} states {images[0].scaling or 'no scale or offset'} for its values, unlike "
            f"{which}. Apply each file's own, with gdal_translate -unscale -ot Float32."
        )
    which = _named(samples, lambda image: image.bands - image.opaque in (2, 4) and image.bands != channels)
    if which and config.channels is None and channels in (1, 3):
        notes.problems.append(
            f"The other images lack the last band of {which}. Choose the bands that all have with "
            f"data.bands, or drop that band with data.channels={channels}."
        )
    if len({image.dtype for image in images}) == 1:
        return
    if is_eight_bit(images):
        misfits = _named(samples, lambda image: not fits_eight_bits(image.dtype, image.largest))
        if which := _named(samples, lambda image: image.largest > 255):
            notes.guess(f"Reduced from 16 bits to the 8 bits of the other images: {which}.")
    else:  # Values are used as stored, so those of each type must reach about as far.
        tops = {kind: max(i.largest for i in images if i.dtype == kind) for kind in {i.dtype for i in images}}
        reference = tops[Counter(image.dtype for image in images).most_common(1)[0][0]]
        misfits = _named(samples, lambda image: not reference / 3 <= tops[image.dtype] <= reference * 3)
    if misfits:
        notes.problems.append(
            f"The values of {misfits} have another depth and range than the rest, and the files do not say "
            "which is white. Save all images at one depth, or leave some out with data.exclude."
        )


def check_turns(samples: Sequence[Sample], notes: Notes) -> None:
    """Labels drawn without the EXIF turn show in their size, unless no turn changes an image's size."""
    if _named(samples, lambda image: image.orientation >= 5 and image.height != image.width):
        return
    if which := _named(samples, lambda image: image.orientation > 1):
        notes.doubt(
            f"EXIF turns {which}, and nothing shows whether the labels were drawn with that turn.",
            {
                "if the labelling tool showed them upright": "data.exif=true",
                "if it showed them as stored": "data.exif=false",
            },
        )


def _named(samples: Sequence[Sample], wanted: Callable[[ImageFacts], bool]) -> str:
    chosen = [sample.name for sample in samples if wanted(sample.image)]
    return named(chosen) if chosen else ""


def is_eight_bit(images: Sequence[ImageFacts]) -> bool:
    types = {image.dtype for image in images}
    return "uint8" in types and types <= {"uint8", "uint16"}


def normalisation(
    images: Sequence[ImageFacts], channels: int, eight_bit: bool
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and standard deviation per channel, over all pixels."""
    images = [image for image in images if convertible(image.bands, channels)]
    if not images:
        return (0.0,) * channels, (1.0,) * channels
    unit = np.array([[257.0 if eight_bit and image.largest > 255 else 1.0] for image in images])
    moments = (np.array([[image.mean, image.variance, image.present]]) for image in images)
    means, variances, weights = np.vstack([to_channels(each, channels) for each in moments]).swapaxes(0, 1)
    means, variances = means / unit, variances / unit**2
    weights *= [[image.height * image.width] for image in images]
    weights /= weights.sum(0).clip(1e-9)
    mean = (weights * means).sum(0)
    deviation = np.sqrt((weights * (variances + (means - mean) ** 2)).sum(0))
    # A constant channel must not be divided by zero.
    deviation[deviation <= 1e-6 * np.abs(mean)] = 1
    return tuple(mean.tolist()), tuple(deviation.tolist())
