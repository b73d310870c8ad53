"""What the scan keeps of a mask."""

import zlib
from typing import NamedTuple

import numpy as np

from segcli.data.classes.masks import RawMask, runs
from segcli.data.limits import MAX_CLASSES
from segcli.data.spec import Label

_LOSSY_COLORS = 256


class MaskFacts(NamedTuple):
    """What the scan keeps of one mask."""

    labels: list[Label] = []  # noqa: RUF012
    counts: list[int] = []  # noqa: RUF012
    solid: list[int] = []  # noqa: RUF012
    """Of each label's pixels, those in a 2×2 block of it. Blurred edges have almost none."""
    colors: list[Label] | None = None
    """For a palette file, the colour of each label."""
    palette_id: int = 0
    named: bool = False
    lossy: bool = False
    one_bit: bool = False
    digest: int = 0
    remarks: dict[str, int] = {}  # noqa: RUF012
    objects: int = 0
    bands: int = 0
    no_data: int | None = None
    without_data: int = 0
    """Pixels that hold no data, or that partial labels leave open. `counts` leaves them out."""
    strokes: dict[str, int] = {}  # noqa: RUF012
    """The number of lines and points of each class."""
    model_classes: list[str] = []  # noqa: RUF012
    """If the file began as a prediction, the classes of that model."""
    untouched: bool = False
    """Whether it is a prediction that nobody has corrected or approved."""

    def read_by(self, palette: str) -> list[Label]:
        return self.colors if palette == "color" and self.colors is not None else self.labels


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
