"""Decodes every pair once, in parallel, and keeps the few facts that the checks need."""

import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import sha1
from typing import NamedTuple

import numpy as np

from segcli.console import progress
from segcli.data.decoding import Decoding, Picture
from segcli.data.images import bands_of, valid_pixels
from segcli.data.labels.mask_census import MaskFacts
from segcli.data.limits import MAX_CLASSES
from segcli.data.lookalikes import thumbnail
from segcli.data.masks import MaskFiles, RawMask, runs
from segcli.data.scan_cache import ScanCache
from segcli.data.sources import FilePair
from segcli.data.split import Example
from segcli.errors import UserError
from segcli.machine import decoding_threads

_SAMPLED_PIXELS = 4096
_LOSSY_COLORS = 256


class ImageFacts(NamedTuple):
    height: int
    width: int
    bands: int
    dtype: str
    digest: str
    orientation: int
    opaque: bool
    """Whether the last of two or four bands is at its maximum throughout, as idle transparency is."""
    missing: bool
    """Whether there is any NaN."""
    largest: float
    mean: list[float]
    variance: list[float]
    present: list[float]
    """Per band, the share of pixels that hold a number."""
    dropped_band: bool
    """Whether a last band that varies was dropped as transparency."""
    thumbnail: str


Facts = tuple[ImageFacts, MaskFacts]


@dataclass
class Scanned:
    name: str
    label_file: str
    split: str | None
    example: Example
    image: ImageFacts
    mask: MaskFacts
    whole: str = ""
    """The stack or scene that this is a page or a block of."""


def image_facts(picture: Picture, channels: int | None = None) -> ImageFacts:
    pixels = np.ascontiguousarray(bands_of(picture, channels))
    height, width, bands = pixels.shape
    # An odd step does not fall in with patterns such as a sensor's mosaic.
    step = int((height * width / _SAMPLED_PIXELS) ** 0.5) | 1
    sample = pixels[::step, ::step].transpose(2, 0, 1).astype(np.float64, order="C").reshape(bands, -1)
    missing, largest, counts = False, 255.0, np.full(bands, sample.shape[1])
    if pixels.dtype.kind == "f":
        finite = np.isfinite(pixels)
        missing, largest = not finite.all(), float(pixels.max(where=finite, initial=0))
        counts = np.isfinite(sample).sum(1)
        sample[~np.isfinite(sample)] = 0
    elif pixels.dtype != np.uint8:
        largest = float(pixels.max())
    elif (valid := valid_pixels(picture)) is not None:
        sample *= valid[::step, ::step].ravel()
        counts[:] = valid[::step, ::step].sum()
    dropped = picture.alpha and bands < picture.pixels.shape[2] and np.ptp(picture.pixels[..., -1]) > 0
    mean = sample.sum(1) / counts.clip(1)
    variance = np.einsum("ij,ij->i", sample, sample) / counts.clip(1) - mean * mean
    opaque = (
        bands in (2, 4) and pixels.dtype.kind == "u" and pixels[..., -1].min() == np.iinfo(pixels.dtype).max
    )
    digest = f"{sha1(pixels.data).hexdigest()[:16]}{width:x}"
    return ImageFacts(
        height, width, bands, pixels.dtype.name, digest, picture.orientation, bool(opaque), missing, largest,
        mean.tolist(), variance.clip(0).tolist(), (counts / sample.shape[1]).tolist(), bool(dropped),
        thumbnail(sample.sum(0).reshape(-(-height // step), -1)),
    )  # fmt: skip


def mask_facts(mask: RawMask) -> MaskFacts:
    codes = np.ascontiguousarray(mask.codes)
    distinct, places, lengths = runs(codes)
    most_colors = _LOSSY_COLORS if mask.lossy else 2 * MAX_CLASSES
    if mask.packed and len(distinct) > most_colors:
        codes = _fold_rare_colors(codes, distinct, places, lengths, most_colors)
        distinct, places, lengths = runs(codes)
    counts = solid = np.bincount(places, lengths).astype(np.int64)
    could_be_blurred = len(distinct) > 2 and (mask.packed or mask.palette is not None or distinct[-2] >= 32)
    if mask.names is None and (mask.lossy or could_be_blurred):
        solid = _solid_counts(codes, lengths, places, len(distinct))
    if mask.valid is not None:
        counts = np.bincount(np.repeat(places, lengths)[mask.valid.ravel()], minlength=len(distinct))
        kept = counts > 0
        distinct, solid, counts = distinct[kept], np.minimum(solid, counts)[kept], counts[kept]
    values = distinct.tolist()
    palette = mask.palette
    return MaskFacts(
        [mask.label(code) for code in values],
        counts.tolist(),
        solid.tolist(),
        None if palette is None else [mask.label(code, "color") for code in values],
        0 if palette is None else zlib.crc32(palette.tobytes()),
        mask.names is not None,
        mask.lossy,
        mask.one_bit,
        zlib.crc32(lengths.astype("<i8").tobytes(), zlib.crc32(places.astype("<i8").tobytes())),
        mask.remarks,
        mask.objects,
        mask.bands,
        mask.no_data,
        codes.size - int(counts.sum()),
        dict(mask.strokes),
        list(mask.seal.classes) if mask.seal else [],
        mask.seal is not None and mask.seal.untouched,
    )


def _fold_rare_colors(
    codes: np.ndarray, distinct: np.ndarray, places: np.ndarray, lengths: np.ndarray, keep: int
) -> np.ndarray:
    """Turns all but the commonest colours into greys as bright, so that a photo cannot flood the cache."""
    folded = np.maximum(np.maximum(distinct >> 16, distinct >> 8 & 255), distinct & 255) * 0x010101
    common = np.argsort(-np.bincount(places, lengths), kind="stable")[:keep]
    folded[common] = distinct[common]
    return np.repeat(folded[places], lengths).reshape(codes.shape)


def _solid_counts(codes: np.ndarray, lengths: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    corner = codes[:-1, :-1]
    solid = np.zeros(codes.shape, bool)
    solid[:-1, :-1] = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])
    per_run = np.add.reduceat(solid.ravel(), np.cumsum(lengths) - lengths, dtype=np.int32)
    return np.bincount(places, per_run, size).astype(np.int64)


def _scan_pair(pair: FilePair, how: Decoding) -> Facts | list[str]:
    try:
        picture = pair.picture(how)
    except UserError as error:
        problems = [str(error)]
        if isinstance(pair.labels, MaskFiles) and pair.page is None:
            try:
                pair.labels.read((1, 1), how)
            except UserError as mask_error:
                problems.append(str(mask_error))
        return problems
    try:
        return image_facts(picture, how.pages), mask_facts(pair.mask(picture, how))
    except UserError as error:
        return [str(error)]


def scan(root: str, pairs: list[FilePair], how: Decoding) -> list[Facts | list[str]]:
    """For each pair, the facts or else the problems."""
    cache = ScanCache(root, repr(how))
    keys = [cache.key(f"{p.labels.signature}:{p.page}", *p.files) for p in pairs]
    results: dict[int, Facts | list[str]] = {}
    for index, key in enumerate(keys):
        if stored := cache.get(key, len(ImageFacts._fields), len(MaskFacts._fields)):
            results[index] = ImageFacts._make(stored[0]), MaskFacts._make(stored[1])
    pending = [index for index in range(len(pairs)) if index not in results]
    if pending:
        pool = ThreadPoolExecutor(decoding_threads())
        try:
            with progress("Checking the data", len(pending)) as bar:
                scanned = pool.map(lambda index: _scan_pair(pairs[index], how), pending)
                for index, result in zip(pending, scanned, strict=True):
                    results[index] = result
                    bar.advance()
        finally:  # After Ctrl-C too, so that the next scan goes on from here.
            pool.shutdown(cancel_futures=True)
            cache.save({keys[index]: facts for index, facts in results.items() if isinstance(facts, tuple)})
    return [results[index] for index in range(len(pairs))]
