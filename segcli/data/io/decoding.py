"""Decodes picture files to arrays, at full depth and with every band."""

import io
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from segcli.config.data import MAX_PIXELS
from segcli.data.io import seals
from segcli.data.limits import MAX_BANDS
from segcli.errors import UserError

LOSSY_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif"})
IMAGE_SUFFIXES = LOSSY_SUFFIXES | {
    *(".png", ".tif", ".tiff", ".bmp", ".gif", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".tga"),
}
# Not every format that Pillow knows: EPS, for one, would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "PPM", "JPEG2000", "TIFF", "AVIF", "TGA")
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NUMPY_MAGIC = b"\x93NUMPY"
_ORIENTATION_TAG = 274
_GDAL_TAG, NODATA_TAG = 42112, 42113
SOFTWARE = "segcli"  # signs the pictures that prediction writes
_ALPHA_SAMPLES = ((1,), (2,))
_PILLOW_COLORS = {"P": "PALETTE", "CMYK": "SEPARATED", "YCbCr": "YCBCR", "LAB": "CIELAB", "HSV": "HSV"}


@dataclass(frozen=True)
class Decoding:
    """The settings that change what a file decodes to."""

    exif: bool = True
    max_pixels: int = MAX_PIXELS
    pages: int | None = None
    """A TIFF of exactly this many pages is one image with that many bands."""
    page: int | None = None
    """The page to take from a stack."""
    line_width: int | None = None
    partial: bool = False
    bands: tuple[int, ...] = ()
    """Those that the model sees, from 1. Empty is all."""


@dataclass
class Picture:
    pixels: np.ndarray
    """H×W or H×W×C, in the stored type. Palette files hold their indices."""
    palette: np.ndarray | None = None
    alpha: bool = False
    """Whether the last band is certainly transparency. In a TIFF it may well be infrared."""
    lossy: bool = False
    orientation: int = 1
    """The EXIF orientation that was applied."""
    no_data: float | None = None
    """The value that a GeoTIFF states for missing pixels."""
    valid: np.ndarray | None = None
    """H×W, false where a GeoTIFF's own mask says that there is no data."""
    transparent: np.ndarray | None = None
    """H×W, true where the picture is wholly transparent."""
    seal: str | None = None
    """The seal, as JSON, if segcli wrote the picture. Earlier releases left it empty."""
    lut: np.ndarray | None = None
    """An inverting look-up table. An image is read through it, but a mask's values are its labels."""
    composite: bool = False
    """Whether the file says that its bands are separate channels, not the colours of a photo."""
    scaling: str = ""
    """The scale and offset that a GeoTIFF states for its values, which stay as they are stored."""


class StackError(UserError):
    """The file holds several frames."""


def _allow_in_pillow(pixels: int) -> None:
    """Pillow's limit is lower than ours, and also guards pictures that it did not decode."""
    if Image.MAX_IMAGE_PIXELS is not None:
        Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, pixels)


_allow_in_pillow(MAX_PIXELS)


def decode(path: str | os.PathLike[str], how: Decoding, content: bytes | None = None) -> Picture:
    """Reads the file, or `content` in its place. Any fault is a UserError that names the file."""
    _allow_in_pillow(how.max_pixels)
    with naming_faults(path), Path(path).open("rb") if content is None else io.BytesIO(content) as file:
        head = file.read(26)
        file.seek(0)
        if not head:
            raise UserError("the file is empty. Replace or remove it.")
        if head[:4] in TIFF_MAGIC:
            return _decode_tiff(file, how)
        if head.startswith(_NUMPY_MAGIC) and content is None:
            return _decode_array(path, how)
        return _decode_with_pillow(file, how, head)


@contextmanager
def naming_faults(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise type(error)(f"{path}: {error}") from None
    except UnidentifiedImageError:
        raise UserError(f"{path}: not an image in a known format. Replace or remove it.") from None
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}).") from None
    except MemoryError:
        raise
    except Exception as error:  # Each codec has its own exceptions for damaged input.
        raise UserError(f"{path}: damaged or truncated ({error}). Replace or remove it.") from None


def _with_palette(pixels: np.ndarray, colors: np.ndarray | None) -> Picture:
    if colors is None or pixels.dtype.itemsize > 1:
        return Picture(pixels)
    palette = np.zeros((256, 3), np.uint8)
    palette[: len(colors)] = colors[:256] >> 8 if colors.max(initial=0) > 255 else colors[:256]
    if (np.arange(256)[::-1] == palette.T).all():  # How Fiji saves an inverting table in a PNG.
        return Picture(pixels, lut=palette)
    return Picture(pixels.astype(np.uint8), palette)


def _white_is_zero(pixels: np.ndarray, _: object) -> Picture:
    if pixels.dtype == bool:  # Scanners and editors mean black and white, not 1 and 0.
        return Picture(~pixels)
    invertible = pixels.dtype.kind == "u" and pixels.dtype.itemsize <= 2
    return Picture(pixels, lut=~np.arange(256**pixels.itemsize, dtype=pixels.dtype) if invertible else None)


def _to_rgb(mode: str, pixels: np.ndarray) -> Picture | None:
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (Image.getmodebands(mode),):
        return None
    return Picture(np.asarray(Image.frombytes(mode, pixels.shape[1::-1], pixels.tobytes()).convert("RGB")))


_COLOR_RULES: dict[str, Callable[[np.ndarray, np.ndarray | None], Picture | None]] = {
    **dict.fromkeys(("MINISBLACK", "RGB", "MASK", "CFA", "LINEAR_RAW"), lambda pixels, _: Picture(pixels)),
    "PALETTE": _with_palette,
    "MINISWHITE": _white_is_zero,
    "SEPARATED": lambda pixels, _: _to_rgb("CMYK", pixels),
    "YCBCR": lambda pixels, _: _to_rgb("YCbCr", pixels),
}


def _interpreted(pixels: np.ndarray, meaning: str, colors: np.ndarray | None) -> Picture:
    """Applies what a file of any format says that its values mean. What no rule applies is refused."""
    picture = _COLOR_RULES[meaning](pixels, colors) if meaning in _COLOR_RULES else None
    if picture is None:
        raise UserError(
            f"states that its {pixels.dtype} values are {meaning}, which segcli cannot apply. "
            "Save it as grey, as RGB, or with a plain band for each channel."
        )
    return picture


def from_pillow(image: Image.Image, exif: bool) -> Picture:
    image.load()
    orientation = _orientation(image) if exif else 1
    plain = image.convert("RGBA") if image.mode in ("PA", "RGBa", "RGBX") else image
    pixels = np.asarray(plain.convert("L")) > 0 if plain.mode == "1" else np.asarray(plain)
    colors = np.array(plain.getpalette("RGB"), np.uint8).reshape(-1, 3) if plain.mode == "P" else None
    picture = _interpreted(_upright(pixels, orientation), _PILLOW_COLORS.get(plain.mode, "RGB"), colors)
    picture.alpha, picture.orientation = plain.mode in ("LA", "RGBA"), orientation
    picture.lossy = image.format in ("JPEG", "MPO", "AVIF")
    picture.seal = image.info.get(seals.KEY, "" if image.info.get("Software") == SOFTWARE else None)
    if image.has_transparency_data:
        picture.transparent = _upright(np.asarray(image.convert("RGBA").getchannel("A")) == 0, orientation)
        if image.info.get("Software") == SOFTWARE:
            picture.valid = ~picture.transparent  # In a predicted mask, it stands for no data.
    return picture


def _orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    except (SyntaxError, ValueError, OSError):  # Viewers show such a photo as it is stored.
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def check_size(height: int, width: int, how: Decoding) -> None:
    if height * width > how.max_pixels:
        raise UserError(
            f"{width}×{height} is past the limit of {how.max_pixels:,} pixels. "
            "Cut it into tiles, or raise data.max_pixels."
        )


def _stack_error(pages: int, cure: str = "") -> StackError:
    return StackError(
        f"a stack of {pages} pages, not one image. Save each page as a file. "
        f"In training, you may instead give it a mask with as many pages{cure}."
    )


def _decode_array(path: str | os.PathLike[str], how: Decoding) -> Picture:
    pixels = np.load(path, mmap_mode="r", allow_pickle=False)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "biuf" or not pixels.size:
        raise UserError(f"holds {pixels.dtype} of shape {pixels.shape}. Save an H×W array of class values.")
    if pixels.ndim == 3 and pixels.shape[0] < min(pixels.shape[1:]):
        pixels = np.moveaxis(pixels, 0, -1)
    check_size(pixels.shape[0], pixels.shape[1], how)
    return Picture(np.array(pixels))


def count_pages(path: str, planes: bool = False) -> int:
    """The pages of a TIFF stack. Any other file has one, also a damaged file, which the scan reports."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as tiff:
            if planes and _has_planes(tiff):
                return tiff.series[0].shape[0]
            return 1 if "C" in tiff.series[0].axes else len(full_pages(tiff))
    except Exception:
        return 1


def _has_planes(tiff: Any) -> bool:
    """tifffile, and so napari, saves a stack of three or four pages as the planes of one colour image."""
    return bool(tiff.is_shaped) and tiff.series[0].axes == "SYX"


def shared_pages(image: str, mask: str) -> int:
    """The pages of an image and its mask if they are stacks of one length, and otherwise 1."""
    count = max(count_pages(image), count_pages(mask))
    return count if count > 1 and count_pages(image, True) == count_pages(mask, True) == count else 1


def full_pages(tiff: Any) -> list[int]:
    """The places of a TIFF's pages that are neither thumbnails nor masks."""
    frames = (page.keyframe for page in tiff.pages)
    return [place for place, frame in enumerate(frames) if not (frame.is_reduced or frame.is_mask)]


def open_with_pillow(file: Any, how: Decoding) -> Image.Image:
    # The size is checked below, with a message that names the cure.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    # Loading every plugin takes as long as decoding fifty pictures.
    is_common = file.read(3) in (b"\x89PN", b"\xff\xd8\xff")
    file.seek(0)
    (Image.preinit if is_common else Image.init)()
    try:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UserError(
            f"past the limit of {how.max_pixels:,} pixels. Cut it into tiles, or raise data.max_pixels."
        ) from None
    check_size(image.height, image.width, how)
    return image


def _decode_with_pillow(file: Any, how: Decoding, head: bytes) -> Picture:
    image = open_with_pillow(file, how)
    # A phone's MPO is a JPEG followed by its previews.
    if image.format != "MPO" and getattr(image, "n_frames", 1) > 1:
        raise _stack_error(getattr(image, "n_frames", 1))
    picture = from_pillow(image, how.exif)
    if image.format == "WEBP":
        picture.lossy = head[12:16] == b"VP8 "
    if image.format == "PNG" and head[24] == 16 and head[25] != 0:
        import imagecodecs  # Pillow keeps only the high byte of 16-bit colour.

        file.seek(0)
        orientation = _orientation(image) if how.exif else 1
        picture.pixels = _upright(imagecodecs.png_decode(file.read()), orientation)
    return picture


def _decode_tiff(file: Any, how: Decoding) -> Picture:
    import tifffile

    with tifffile.TiffFile(file) as tiff:
        if not tiff.pages:
            raise ValueError("no image in the file")
        plane = how.page if how.page is not None and _has_planes(tiff) else None
        series: Any = tiff.series[0] if how.page in (None, plane) else tiff.pages[how.page or 0].aspage()
        page = series.keyframe
        shape, band_axis = _tiff_axes(series, how)
        height, width = (size for axis, size in enumerate(shape) if axis != band_axis)
        others = tiff.series[1:] if how.page is None else []
        if stacked := sum(other.shape == series.shape and not other.keyframe.is_mask for other in others):
            raise _stack_error(stacked + 1)
        check_size(height, width, how)
        ends = (sum(part) for part in zip(page.dataoffsets, page.databytecounts, strict=False))
        if max(ends, default=0) > tiff.filehandle.size:
            raise ValueError("the pixel data is cut short")
        pixels = series.asarray(maxworkers=1).reshape(shape)
        if band_axis is not None:
            pixels = np.moveaxis(pixels, band_axis, -1) if plane is None else pixels[plane]
        picture = from_tiff(pixels, page, how)
        for other in others:
            if other.keyframe.is_mask and other.shape == (height, width):
                picture.valid = _upright(other.asarray(maxworkers=1) > 0, picture.orientation)
    return picture


def from_tiff(pixels: np.ndarray, page: Any, how: Decoding) -> Picture:
    """H×W or H×W×C pixels, with all that their page's tags state."""
    if pixels.dtype.kind == "c":
        raise UserError("holds complex numbers. Save their magnitude, or each part as a band.")
    meaning = getattr(page.photometric, "name", str(page.photometric))
    lossy = getattr(page.compression, "name", "") in ("JPEG", "OJPEG")
    if meaning == "YCBCR" and (lossy or "JPEG" in getattr(page.compression, "name", "")):
        meaning = "RGB"  # The codec has converted it.
    elif meaning == "MINISWHITE" and (page.is_shaped or "PhotometricInterpretation" not in page.tags):
        meaning = "MINISBLACK"  # tifffile's default, also for every array of booleans that it writes.
    orientation = int(page.tags.valueof(_ORIENTATION_TAG, 1)) if how.exif else 1
    no_data = float(stated) if (stated := page.tags.valueof(NODATA_TAG)) else None
    if pixels.dtype.kind in "fi":
        pixels = _without_no_data(pixels, np.nan if no_data is None else no_data)
    colors = None if page.colormap is None else page.colormap.T
    picture = _interpreted(_upright(pixels, orientation), meaning, colors)
    picture.lossy, picture.orientation, picture.no_data = lossy, orientation, no_data
    picture.seal = page.description if page.software == SOFTWARE else None
    picture.scaling = _stated_scaling(str(page.tags.valueof(_GDAL_TAG, "")))
    picture.composite = pixels.ndim == 3 and meaning in ("MINISBLACK", "MINISWHITE")
    if picture.pixels.ndim == 3 and tuple(page.extrasamples) in _ALPHA_SAMPLES:
        alpha = picture.pixels[:, :, -1]
        if np.mean((alpha == 0) | (alpha == alpha.max())) > 0.9:
            picture.transparent = alpha == 0
    return picture


def _stated_scaling(metadata: str) -> str:
    items = re.findall(r'role="(scale|offset)"[^>]*>([^<]+)<', metadata)
    stated = (f"{role} {float(text):g}" for role, text in items if float(text) != (role == "scale"))
    return ", ".join(dict.fromkeys(stated))


def _tiff_axes(series: Any, how: Decoding) -> tuple[tuple[int, ...], int | None]:
    """The shape without idle axes, and which of them holds the bands."""
    kept = [
        (axis, size) for axis, size in zip(series.axes, series.shape, strict=True) if size > 1 or axis in "YX"
    ]
    axes, shape = "".join(axis for axis, _ in kept), tuple(size for _, size in kept)
    if len(shape) == 2:
        return shape, None
    pages = int(np.prod([size for axis, size in kept if axis not in "YXS"]))
    if len(shape) != 3:
        raise _stack_error(pages)
    if "S" in axes or "C" in axes:
        band_axis = axes.index("S" if "S" in axes else "C")
    elif shape[0] == how.pages or (how.bands and axes[0] not in "ZT" and shape[0] < shape[2]):
        band_axis = 0
    elif getattr(series, "kind", "") == "shaped" and shape[2] <= 16 and shape[2] < min(shape[:2]):
        band_axis = 2  # An H×W×C array that was saved without naming its axes.
    else:
        raise _stack_error(pages, f", or set data.channels={pages} if the pages are bands")
    if shape[band_axis] > MAX_BANDS:
        raise UserError(f"{shape[band_axis]} bands are past the limit of {MAX_BANDS}.")
    return shape, band_axis


def _without_no_data(pixels: np.ndarray, stated: float) -> np.ndarray:
    """Turns a GeoTIFF's no-data value into NaN. The lowest float32 means that even where none is stated."""
    if pixels.dtype.kind == "i":  # 0 and above are as often real values, or classes.
        missing = (pixels == stated) & (stated < 0)
    else:
        with np.errstate(over="ignore"):
            missing = (pixels == pixels.dtype.type(stated)) | (pixels < pixels.dtype.type(-3e38))
    return np.where(missing, np.float32("nan"), pixels) if missing.any() else pixels
