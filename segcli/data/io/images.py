"""Brings images to the channel count, depth and scale that a model was trained on."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from PIL import Image

from segcli.data.io.bands import (
    bands_of,
    convertible,
    loses_channels,
    select_bands,
    to_channels,
    valid_pixels,
)
from segcli.data.io.decoding import Decoding, Picture, from_pillow
from segcli.data.spec import DataSpec
from segcli.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

Planes = TypeVar("Planes", np.ndarray, "Tensor")
_MAX_14_BITS = 2**14 - 1


def decoding_for(spec: DataSpec) -> Decoding:
    pages = spec.channels if spec.pages_are_bands and not spec.bands else None
    return Decoding(
        spec.exif, spec.max_pixels, pages, line_width=spec.line_width, partial=spec.partial, bands=spec.bands
    )


def conform_bands(pixels: np.ndarray, spec: DataSpec, source: object, composite: bool = False) -> np.ndarray:
    """H×W×C as the model takes it: uint8 or float32, with no NaN."""
    bands = pixels.shape[2]
    fits = bands == spec.channels if spec.band_files else convertible(bands, spec.channels)
    # With data.channels, the user has asked for the conversion.
    if not fits or (not spec.pages_are_bands and loses_channels(pixels, spec.channels, composite)):
        cure = "Use images with the same bands as the training images."
        if spec.band_files:
            cure = f"Save the bands in one TIFF, in the order {', '.join(spec.band_files)}."
        elif bands > spec.channels:
            example = ",".join(map(str, range(1, spec.channels + 1)))
            cure = f"Choose with data.bands, counting from 1, such as data.bands={example}."
        raise UserError(f"{source}: has {bands} channel(s), but the model takes {spec.channels}. {cure}")
    pixels = to_channels(pixels, spec.channels)
    if spec.eight_bit and pixels.dtype.kind in "iu":
        if pixels.dtype != np.uint8 and pixels.max() > 255:
            pixels = (pixels / np.float32(257)).round()
        return pixels if pixels.dtype == np.uint8 else pixels.clip(0, 255).astype(np.uint8)
    with np.errstate(over="ignore"):
        pixels = pixels.astype(np.float32)
    finite = np.isfinite(pixels)
    return pixels if finite.all() else np.where(finite, pixels, np.array(spec.mean, np.float32))


def fits_eight_bits(dtype: str, largest: float) -> bool:
    """Whether the values run to 255, or fill 16 bits. Of 10, 12 or 14 bits, white is unknown."""
    if dtype.startswith("float"):
        return largest == 0 or 1 < largest < 512  # Resampling overshoots.
    return largest <= 255 or _MAX_14_BITS < largest < 2**16


def check_range(dtype: str, largest: float, mean: float, spec: DataSpec, source: object) -> None:
    """How an image was brought to another depth is unknown, so it cannot be scaled back."""
    if spec.eight_bit:
        fits = fits_eight_bits(dtype, largest)
    elif dtype == "uint8":
        fits = spec.mixed_depths or (max(spec.mean) <= 255 and spec.pixel_max > 1)
    else:
        fits = mean <= 4 * spec.pixel_max and not (0 < largest <= 1 and min(spec.mean) > 16)
    if not fits:
        kind = "an 8-bit image" if dtype == "uint8" else f"has {dtype} values from 0 to {largest:g}"
        cure = "Use the image at the depth of the training images, or train on images like this one."
        if spec.eight_bit:
            cure = "Multiply by 255." if largest <= 1 else "Save it in 8 bits, as the training images were."
        raise UserError(
            f"{source}: {kind}, but the model was trained on values up to {spec.pixel_max:g}. {cure}"
        )


def check_scaling(stated: str, spec: DataSpec, source: object) -> None:
    """Normalisation undoes a scale and an offset that all files share, but no other."""
    if stated and spec.value_scaling not in (None, stated):
        raise UserError(
            f"{source}: states {stated} for its values, but the model's images stated "
            f"{spec.value_scaling or 'none'}. Store the values as in those, with gdal_translate -scale."
        )


def model_input(picture: Picture, spec: DataSpec, source: object) -> tuple[np.ndarray, np.ndarray | None]:
    """The C×H×W pixels as the model takes them, and their `valid_pixels`."""
    how = decoding_for(spec)
    if picture.alpha and not spec.bands:
        how = replace(how, pages=spec.channels)
    picture = select_bands(picture, how, source)
    check_scaling(picture.scaling, spec, source)
    pixels = bands_of(picture)
    conformed = conform_bands(pixels, spec, source, picture.composite)
    finite = np.isfinite(pixels) if pixels.dtype.kind == "f" else True
    mean = 0 if spec.eight_bit else conformed.mean()
    check_range(pixels.dtype.name, float(pixels.max(where=finite, initial=0)), mean, spec, source)
    return conformed.transpose(2, 0, 1).copy(), valid_pixels(picture)


def as_picture(image: Any, spec: DataSpec) -> Picture:
    """From a Pillow image, an H×W or H×W×C array, or a C×H×W tensor."""
    if isinstance(image, Image.Image):
        return from_pillow(image, spec.exif)
    is_tensor = hasattr(image, "detach")
    pixels = image.detach().cpu().numpy() if is_tensor else np.asarray(image)
    if pixels.ndim not in (2, 3) or pixels.size == 0 or pixels.dtype.kind not in "biuf":
        raise UserError(
            f"An image must be an H×W or H×W×C array of numbers, not {pixels.dtype} of shape {pixels.shape}."
        )
    if pixels.ndim == 3:
        first, last = (convertible(pixels.shape[axis], spec.channels) for axis in (0, 2))
        if spec.bands or not (first or last):
            first, last = is_tensor or pixels.shape[0] < pixels.shape[2], False
        if first and (is_tensor or not last):
            pixels = pixels.transpose(1, 2, 0)
    return Picture(pixels)


def scaled_size(height: int, width: int, scale: float) -> tuple[int, int]:
    return max(1, round(height * scale)), max(1, round(width * scale))


def rescale(image: Planes, spec: DataSpec) -> Planes:
    """A C×H×W array or tensor at the model's scale, in the same type."""
    if spec.scale == 1:
        return image
    if not isinstance(image, np.ndarray):
        return image.new_tensor(rescale(image.cpu().numpy(), spec))
    size = scaled_size(image.shape[1], image.shape[2], spec.scale)[::-1]
    planes = image if image.dtype == np.uint8 else image.astype(np.float32, copy=False)
    scaled = [Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in planes]
    return np.array(scaled, image.dtype)


def rescale_mask(mask: np.ndarray, scale: float) -> np.ndarray:
    """Takes the label at the centre of each new pixel."""
    if scale == 1:
        return mask
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, scaled_size(mask.shape[0], mask.shape[1], scale), strict=True)
    )
    return mask[np.ix_(rows, columns)]
