"""Fixes the channel count, the depth and the normalisation from the scanned images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.io.images import LUMA, convertible
from segcli.data.notes import Notes
from segcli.data.scan import ImageFacts
from segcli.wording import counted, some


def choose_channels(images: Sequence[ImageFacts], config: DataConfig) -> int:
    if config.channels is not None:
        return config.channels
    bands = Counter(image.bands - image.opaque for image in images)
    stored = Counter(image.bands for image in images)
    # A saturated fourth band in a few files does not make them RGB.
    if len(stored) == 1 and len(bands) > 1:
        return next(iter(stored))
    usual = bands.most_common(1)[0][0]
    if usual > 4 or (usual in (2, 4) and bands[usual] > 0.9 * len(images)):
        return usual
    return 3 if max(bands) >= 3 else 1


def check_images(names: Sequence[str], images: Sequence[ImageFacts], channels: int, notes: Notes) -> None:
    def named(flags: list[bool]) -> str:
        chosen = [name for name, flag in zip(names, flags, strict=True) if flag]
        return f"{counted(len(chosen), 'image')} ({some(chosen, 3)})" if chosen else ""

    for name, image in zip(names, images, strict=True):
        if not convertible(image.bands, channels):
            notes.problems.append(
                f"{name}: has {counted(image.bands, 'channel')}, where {channels} are needed. "
                "Give every image the same bands, or correct data.channels."
            )
    if which := named([image.bands != channels and convertible(image.bands, channels) for image in images]):
        notes.guesses.append(f"Converted to {'grey' if channels == 1 else 'RGB'}: {which} (data.channels).")
    if which := named([image.orientation > 1 for image in images]):
        notes.guesses.append(f"Turned upright by EXIF orientation: {which} (data.exif).")
    if which := named([i.orientation > 1 and (i.orientation < 5 or i.height == i.width) for i in images]):
        notes.warnings.append(
            f"The EXIF turn keeps the size of {which}, so nothing shows whether the labels were drawn on the "
            "turned image. If they miss their objects in --preview, set data.exif=false."
        )
    if which := named([image.dropped_band for image in images]):
        bands = next(image.bands for image in images if image.dropped_band) + 1
        notes.warnings.append(
            f"The last of {bands} bands is dropped as transparency in {which}. If it holds data, such as "
            f"infrared, set data.channels={bands}."
        )
    if which := named([image.missing for image in images]):
        notes.warnings.append(f"No data, NaN or infinity is replaced by the channel's mean in {which}.")
    if any(image.dtype == "uint8" for image in images):
        if is_eight_bit(images) and (which := named([image.largest > 255 for image in images])):
            notes.warnings.append(f"Reduced from 16 bits to the 8 bits of the other images: {which}.")
        elif not is_eight_bit(images):
            which = named([image.dtype == "uint8" for image in images])
            notes.warnings.append(
                f"8-bit among deeper images, and used as stored: {which}. Save all at one depth."
            )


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
