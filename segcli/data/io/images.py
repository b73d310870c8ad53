"""Brings images to the channel count, depth and scale that a model was trained on."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from segcli.data.io.decoding import Decoding, Picture, decode, from_pillow
from segcli.data.spec import DataSpec
from segcli.errors import UserError

if TYPE_CHECKING:  # torch is imported on use, so that `segcli check` starts at once.
    from torch import Tensor

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def decoding_for(spec: DataSpec) -> Decoding:
    pages = spec.channels if spec.pages_are_bands else None
    return Decoding(
        spec.exif,
        spec.max_pixels,
        pages,
        line_width=spec.line_width,
        revision=spec.revision,
        partial=spec.partial,
    )


def valid_pixels(picture: Picture) -> np.ndarray | None:
    """H×W, false where no band holds data. None if every pixel does."""
    pixels, valid = np.atleast_3d(picture.pixels), picture.valid
    if pixels.dtype.kind == "f" or picture.no_data is not None:
        held = np.isfinite(pixels)
        if picture.no_data is not None:
            held &= pixels != picture.no_data
        valid = held.any(2) if valid is None else valid & held.any(2)
    return None if valid is None or valid.all() else valid


def bands_of(picture: Picture, channels: int | None = None) -> np.ndarray:
    """H×W×C, with the palette applied. Transparency is dropped, unless `channels` counts it."""
    pixels = picture.pixels
    if picture.palette is not None:
        pixels = picture.palette[pixels]
    elif pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    pixels = np.atleast_3d(pixels)
    stated = picture.no_data is not None or picture.valid is not None
    # 8-bit images keep their type, in which no value can lie far from the others.
    if stated and pixels.dtype != np.uint8 and (valid := valid_pixels(picture)) is not None:
        pixels = np.where(valid[:, :, None], pixels, np.float32("nan"))
    return pixels[:, :, :-1] if picture.alpha and pixels.shape[2] != channels else pixels


def convertible(bands: int, channels: int) -> bool:
    """Grey and RGB, with or without transparency, convert to each other. Nothing else does."""
    return bands == channels or (channels in (1, 3) and bands <= 4)


def to_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    bands = pixels.shape[2]
    if bands == channels:
        return pixels
    if bands <= 2:
        return np.repeat(pixels[:, :, :1], channels, axis=2)
    if channels == 3:
        return pixels[:, :, :3]
    grey = (pixels[:, :, :3] @ LUMA)[:, :, None]
    return grey if pixels.dtype.kind == "f" else grey.round().astype(pixels.dtype)


def conform_bands(pixels: np.ndarray, spec: DataSpec, source: object) -> np.ndarray:
    """H×W×C as the model takes it: uint8 or float32, with no NaN."""
    bands = pixels.shape[2]
    if not convertible(bands, spec.channels) or (spec.band_files and bands != spec.channels):
        cure = "Use images with the same bands as the training images."
        if spec.band_files:
            cure = f"Save the bands in one TIFF, in the order {', '.join(spec.band_files)}."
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


def check_depth(dtype: str, spec: DataSpec, source: object) -> None:
    """How an 8-bit copy was made from a deeper image is unknown, so it cannot be scaled back."""
    out_of_reach = max(spec.mean) > 255 or spec.pixel_max <= 1
    if dtype == "uint8" and out_of_reach and not (spec.eight_bit or spec.mixed_depths):
        raise UserError(
            f"{source}: an 8-bit image, but the model was trained on values up to {spec.pixel_max:g}. "
            "Use the image at its original depth, or train on 8-bit images."
        )


def for_model(picture: Picture, spec: DataSpec, source: object) -> Tensor:
    pixels = bands_of(picture, spec.channels)
    conformed = conform_bands(pixels, spec, source)
    check_depth(pixels.dtype.name, spec, source)
    return to_tensor(conformed)


def to_tensor(pixels: np.ndarray) -> Tensor:
    import torch

    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())


def read_image(path: str | os.PathLike[str], spec: DataSpec) -> Tensor:
    """The file as a C×H×W tensor at its own size, read as the training images were."""
    return for_model(decode(path, decoding_for(spec)), spec, path)


def conform(image: Any, spec: DataSpec) -> Tensor:
    """As `read_image`, for a Pillow image, an H×W or H×W×C array, or a C×H×W tensor."""
    return for_model(as_picture(image, spec), spec, "The image")


def as_picture(image: Any, spec: DataSpec) -> Picture:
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
        if first and (is_tensor or not last):
            pixels = pixels.transpose(1, 2, 0)
    return Picture(pixels)


def scaled_size(height: int, width: int, scale: float) -> tuple[int, int]:
    return max(1, round(height * scale)), max(1, round(width * scale))


def rescale(image: Tensor, spec: DataSpec) -> Tensor:
    """A C×H×W image at the model's scale, in the same type."""
    if spec.scale == 1:
        return image
    from torch.nn.functional import interpolate

    size = scaled_size(image.shape[-2], image.shape[-1], spec.scale)
    direct = image.is_floating_point() or (image.device.type == "cpu" and size[1] > 1)
    scaled = image[None] if direct else image[None].float()
    resize = partial(interpolate, mode="bilinear", antialias=True)
    if size[1] == 1:
        # torch shrinks a single column wrongly, so it goes through as a row.
        scaled = resize(resize(scaled, (image.shape[-2], 1)).mT, (1, size[0])).mT
    else:
        scaled = resize(scaled, size)
    return (scaled[0] if direct else scaled[0].round().to(image.dtype)).contiguous()


def rescale_mask(mask: np.ndarray, scale: float) -> np.ndarray:
    """Takes the label at the centre of each new pixel."""
    if scale == 1:
        return mask
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new)
        for old, new in zip(mask.shape, scaled_size(mask.shape[0], mask.shape[1], scale), strict=True)
    )
    return mask[np.ix_(rows, columns)]
