"""What the scan keeps of an image."""

# ruff: noqa: RUF012

from hashlib import sha1
from typing import NamedTuple

import numpy as np

from segcli.data.io.bands import bands_of, transparent_pixels, valid_pixels
from segcli.data.io.decoding import Picture
from segcli.data.lookalikes import thumbnail

_SAMPLED_PIXELS = 4096


class ImageFacts(NamedTuple):
    height: int = 0
    width: int = 0
    bands: int = 0
    dtype: str = ""
    digest: str = ""
    orientation: int = 0
    opaque: bool = False
    """Whether the last of two or four bands is transparency, in use or idle."""
    missing: bool = False
    """Whether any pixel is NaN, transparent or marked as no data."""
    largest: float = 0.0
    mean: list[float] = []
    variance: list[float] = []
    present: list[float] = []
    """Per band, the share of pixels that hold a number."""
    dropped_band: bool = False
    """Whether a last band that varies was dropped as transparency."""
    thumbnail: str = ""
    scaling: str = ""


def image_facts(picture: Picture, channels: int | None = None) -> ImageFacts:
    pixels = np.ascontiguousarray(bands_of(picture, channels))
    height, width, bands = pixels.shape
    # An odd step does not fall in with patterns such as a sensor's mosaic.
    step = int((height * width / _SAMPLED_PIXELS) ** 0.5) | 1
    sample = pixels[::step, ::step].transpose(2, 0, 1).astype(np.float64, order="C").reshape(bands, -1)
    valid, largest = valid_pixels(picture), 255.0
    missing = valid is not None
    if valid is not None:
        sample[:, ~valid[::step, ::step].ravel()] = np.nan
    counts = np.isfinite(sample).sum(1)
    sample[~np.isfinite(sample)] = 0
    if pixels.dtype.kind == "f":
        finite = np.isfinite(pixels)
        missing, largest = missing or not finite.all(), float(pixels.max(where=finite, initial=0))
    elif pixels.dtype != np.uint8:
        largest = float(pixels.max())
    dropped = picture.alpha and bands < picture.pixels.shape[2] and np.ptp(picture.pixels[..., -1]) > 0
    mean = sample.sum(1) / counts.clip(1)
    variance = np.einsum("ij,ij->i", sample, sample) / counts.clip(1) - mean * mean
    opaque = bands in (2, 4) and pixels.dtype.kind == "u"
    opaque = opaque and (
        transparent_pixels(picture) is not None or pixels[..., -1].min() == np.iinfo(pixels.dtype).max
    )
    digest = f"{sha1(pixels.data).hexdigest()[:16]}{width:x}"
    return ImageFacts(
        height, width, bands, pixels.dtype.name, digest, picture.orientation, bool(opaque), missing, largest,
        mean.tolist(), variance.clip(0).tolist(), (counts / sample.shape[1]).tolist(), bool(dropped),
        thumbnail(pixels), picture.scaling,
    )  # fmt: skip
