"""Which of a file's bands the model sees, and which of its pixels hold data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from segcli.data.io.decoding import Decoding, Picture
from segcli.errors import UserError
from segcli.wording import counted

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


def is_transparency(band: np.ndarray) -> bool:
    """Writers also call infrared alpha, but only transparency is mostly opaque where it is not clear."""
    opaque = np.iinfo(band.dtype).max if band.dtype.kind in "iu" else 1
    return bool(2 * np.count_nonzero(band == opaque) >= np.count_nonzero(band))


def transparent_pixels(picture: Picture) -> np.ndarray | None:
    """H×W, true where an image is wholly transparent. None if it is so nowhere."""
    pixels, clear = picture.pixels, picture.transparent
    # Some programs leave alpha at 0 throughout, under a picture that is meant to be seen.
    if clear is None or not clear.any() or (clear.all() and np.ptp(pixels, (0, 1)).any()):
        return None
    return clear if pixels.shape[2:] not in ((2,), (4,)) or is_transparency(pixels[..., -1]) else None


def valid_pixels(picture: Picture) -> np.ndarray | None:
    """H×W, false where an image is transparent or no band holds data. None if every pixel does."""
    pixels, valid = np.atleast_3d(picture.pixels), picture.valid
    if (clear := transparent_pixels(picture)) is not None:
        valid = ~clear if valid is None else valid & ~clear
    if pixels.dtype.kind == "f" or picture.no_data is not None:
        held = np.isfinite(pixels)
        if picture.no_data is not None:
            held &= pixels != picture.no_data
        valid = held.any(2) if valid is None else valid & held.any(2)
    return None if valid is None or valid.all() else valid


def bands_of(picture: Picture, channels: int | None = None) -> np.ndarray:
    """H×W×C, with the file's table applied. Transparency is dropped, unless `channels` counts it."""
    pixels, table = picture.pixels, picture.lut if picture.palette is None else picture.palette
    if table is not None:
        pixels = table[pixels]
    elif pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    pixels = np.atleast_3d(pixels)
    stated = picture.no_data is not None or picture.valid is not None
    # 8-bit images keep their type, in which no value can lie far from the others.
    if stated and pixels.dtype != np.uint8 and (valid := valid_pixels(picture)) is not None:
        pixels = np.where(valid[:, :, None], pixels, np.float32("nan"))
    return pixels[:, :, :-1] if picture.alpha and pixels.shape[2] != channels else pixels


def select_bands(picture: Picture, how: Decoding, source: object) -> Picture:
    """Applies `data.bands`. An alpha band that it or `data.channels` counts is data, not transparency."""
    stored = np.atleast_3d(picture.pixels).shape[2]
    if stored in (2, 4) and stored in (how.pages, *how.bands):
        picture = replace(picture, alpha=False, transparent=None)
    if not how.bands:
        return picture
    pixels = bands_of(picture, stored)
    if max(how.bands) > pixels.shape[2]:
        raise UserError(
            f"{source}: has {counted(pixels.shape[2], 'band')}, but data.bands asks for band "
            f"{max(how.bands)}. Give a file with that band, or correct data.bands, which counts from 1."
        )
    chosen = pixels[:, :, np.subtract(how.bands, 1)]
    return Picture(
        chosen, orientation=picture.orientation, valid=valid_pixels(picture), scaling=picture.scaling
    )


def join_bands(pictures: Sequence[Picture], paths: Sequence[str], how: Decoding) -> Picture:
    """One image from a file for each band."""
    if len(pictures) == 1:
        return pictures[0]
    bands = [bands_of(picture) for picture in pictures]
    for path, band in zip(paths, bands, strict=True):
        if band.shape[:2] != bands[0].shape[:2]:
            raise UserError(
                f"{path} and {paths[0]} are bands of one image, but differ in size. Save both at one size."
            )
    if sum(band.shape[2] for band in bands) != how.pages:
        bands = [band[:, :, :1] if _is_grey(band) else band for band in bands]
    held = [valid_pixels(picture) for picture in pictures]
    valid = None if any(part is None for part in held) else np.any(np.array(held), 0)
    scaling = ", ".join(dict.fromkeys(picture.scaling for picture in pictures if picture.scaling))
    return Picture(np.concatenate(bands, 2), valid=valid, composite=True, scaling=scaling)


def _is_grey(pixels: np.ndarray) -> bool:
    return bool((pixels == pixels[:, :, :1]).all())


def convertible(bands: int, channels: int) -> bool:
    """Grey and RGB, with or without transparency, convert to each other. Nothing else does."""
    return bands == channels or (channels in (1, 3) and bands <= 4)


def loses_channels(pixels: np.ndarray, channels: int, composite: bool) -> bool:
    """Whether converting would drop or blend bands that each show something of their own."""
    if pixels.shape[2] in (1, channels):
        return False
    if pixels.shape[2] != 3 and pixels[..., -1].any() and is_transparency(pixels[..., -1]):
        return loses_channels(pixels[..., :-1], channels, composite=False)
    return not _is_grey(pixels) and (composite or pixels.shape[2] != 3 or not _is_photo(pixels))


def _is_photo(pixels: np.ndarray) -> bool:
    """A composite has a mostly dark channel, and its channels do not share their edges as colours do."""
    rows = np.nan_to_num(pixels[:: len(pixels) // 64 + 1].astype(np.float64))
    edges = np.diff(rows, axis=1).reshape(-1, 3)
    products = edges.T @ edges
    sizes = np.sqrt(products.diagonal())
    return bool(
        (products > np.outer(sizes, sizes) / 2).all() or np.median(rows, (0, 1)).min() > rows.max() / 4
    )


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
