"""What the scan keeps of a mask."""

# ruff: noqa: RUF012

import zlib
from typing import NamedTuple

import numpy as np

from segcli.data.classes.masks import RawMask, runs
from segcli.data.limits import MAX_CLASSES
from segcli.data.spec import Label

_LOSSY_COLORS = 256
_MAX_DESCRIBED = 12


class MaskFacts(NamedTuple):
    """What the scan keeps of one mask."""

    labels: list[Label] = []
    counts: list[int] = []
    solid: list[int] = []
    """Of each label's pixels, those in a 2×2 block of it. Blurred edges have almost none."""
    colors: list[Label] | None = None
    """For a palette file, the colour of each label."""
    palette_id: int = 0
    named: bool = False
    lossy: bool = False
    one_bit: bool = False
    digest: int = 0
    remarks: dict[str, int] = {}
    objects: int = 0
    bands: int = 0
    no_data: int | None = None
    without_data: int = 0
    """Pixels that hold no data, or that partial labels leave open. `counts` leaves them out."""
    strokes: dict[str, int] = {}
    """The number of lines and points of each class."""
    model_classes: list[str] = []
    """If the file began as a prediction, the classes of that model."""
    untouched: bool = False
    """Whether it is a prediction that nobody has corrected or approved."""
    pieces: list[int] = []
    """For each value, its connected pieces less their holes. Empty for shapes."""
    outline: int = 0
    """The number of neighbouring pixels whose labels differ."""
    traits: list[list[float]] = []
    """For the first few values, if most are one piece: its row, its column, and the image under it."""
    shapes: list[list[int]] = []
    """For each label, the separate objects that the file holds, and those that touch another of them."""
    numbered: bool = False
    rim: int = 0
    complete: bool | None = None
    own_classes: list[str] = []
    """The classes that the file lists for itself, in order."""

    @property
    def partial(self) -> bool:
        """Whether the file says that it holds strokes."""
        return self.complete is False

    def read_by(self, palette: str) -> list[Label]:
        return self.colors if palette == "color" and self.colors is not None else self.labels


def mask_facts(mask: RawMask, image: np.ndarray | None = None) -> MaskFacts:
    codes = np.ascontiguousarray(mask.codes)
    distinct, places, lengths = runs(codes)
    max_colors = _LOSSY_COLORS if mask.lossy else 2 * MAX_CLASSES
    if mask.packed and len(distinct) > max_colors:
        codes = _fold_rare_colors(codes, distinct, places, lengths, max_colors)
        distinct, places, lengths = runs(codes)
    counts = solid = np.bincount(places, lengths).astype(np.int64)
    could_be_blurred = len(distinct) > 2 and (mask.packed or mask.palette is not None or distinct[-2] >= 32)
    if mask.names is None and (mask.lossy or could_be_blurred):
        solid = _solid_counts(codes, lengths, places, len(distinct))
    if (known := mask.known()) is not None:
        counts = np.bincount(np.repeat(places, lengths)[known.ravel()], minlength=len(distinct))
    kept, palette, rim = counts > 0, mask.palette, mask.rim()
    values, pieces, traits = distinct[kept].tolist(), [], []
    if mask.names is None:
        pieces = _euler_numbers(codes, distinct, places, lengths)[kept].tolist()
        if len(pieces) > 1 and 2 * pieces.count(1) >= len(pieces):
            traits = _traits(codes, places, lengths, image)[kept][:_MAX_DESCRIBED].round(3).tolist()
    return MaskFacts(
        labels=[mask.label(code) for code in values],
        counts=counts[kept].tolist(),
        solid=np.minimum(solid, counts)[kept].tolist(),
        colors=None if palette is None else [mask.label(code, "color") for code in values],
        palette_id=0 if palette is None else zlib.crc32(palette.tobytes()),
        named=mask.names is not None,
        lossy=mask.lossy,
        one_bit=mask.one_bit,
        digest=zlib.crc32(np.asarray(lengths, "<i8").data, zlib.crc32(np.asarray(places, "<i8").data)),
        remarks=mask.remarks,
        objects=mask.objects,
        bands=mask.bands,
        no_data=mask.no_data,
        without_data=codes.size - int(counts.sum()),
        strokes=dict(mask.strokes),
        model_classes=list(mask.seal.classes) if mask.seal else [],
        untouched=mask.seal is not None and mask.seal.untouched,
        pieces=pieces,
        outline=len(lengths) - 1 + int(np.count_nonzero(codes[1:] != codes[:-1])),
        traits=traits,
        shapes=[] if mask.numbers is None else _count_objects(mask.numbers, codes, distinct)[kept].tolist(),
        numbered=mask.numbered,
        rim=0 if rim is None else int(rim.sum()),
        complete=mask.complete,
        own_classes=[] if mask.complete is None else (mask.names or [])[1:],
    )


def _euler_numbers(
    codes: np.ndarray, distinct: np.ndarray, places: np.ndarray, lengths: np.ndarray
) -> np.ndarray:
    """A value's runs within rows, less the pairs of them that touch: far quicker than labelling pieces."""
    flat, width = codes.ravel(), codes.shape[1]
    starts = np.cumsum(lengths) - lengths
    inner = starts // width * width < starts
    starts = starts[inner]
    values = flat.take(starts)
    up, up_left, down_left = (
        flat.take(starts + step, mode="clip") == values for step in (-width, -width - 1, width - 1)
    )
    joins = ((up | up_left) & (starts > width)).astype(int) + (down_left & (starts < flat.size - width))
    # Down the first column, a run joins none before it but the one above.
    edge_places, edge_runs, _ = runs(codes[:, 0])
    at_edge = np.bincount(np.searchsorted(distinct, edge_places[edge_runs]), minlength=len(distinct))
    return at_edge + np.bincount(places[inner], 1 - joins, len(distinct)).astype(int)


def _traits(
    codes: np.ndarray, places: np.ndarray, lengths: np.ndarray, image: np.ndarray | None
) -> np.ndarray:
    """Each value's means, taken at the middles of its runs."""
    rows, columns = np.divmod(np.cumsum(lengths) - (lengths + 1) // 2, codes.shape[1])
    traits = [rows / codes.shape[0], columns / codes.shape[1]]
    if image is not None:
        bands = np.nan_to_num(np.atleast_3d(image)[rows, columns].astype(float), posinf=0, neginf=0)
        traits += [bands[:, band % bands.shape[1]] for band in range(3)]
    return np.transpose(
        [np.bincount(places, trait * lengths) / np.bincount(places, lengths) for trait in traits]
    )


def _count_objects(numbers: np.ndarray, codes: np.ndarray, distinct: np.ndarray) -> np.ndarray:
    flat, width, flat_codes = numbers.ravel(), numbers.shape[1], codes.ravel()
    beside = np.flatnonzero(flat[:-1] != flat[1:])
    starts = np.append(0, beside + 1)
    touching, below = [], np.flatnonzero(flat[:-width] != flat[width:])
    for step, first in ((1, beside[(beside + 1) % width > 0]), (width, below)):
        second = first + step
        touch = (flat[first] > 0) & (flat[second] > 0) & (flat_codes[first] == flat_codes[second])
        touching += [first[touch], second[touch]]
    counts = []
    for pixels in (starts[flat[starts] > 0], np.concatenate(touching)):
        one_each = pixels[np.unique(flat[pixels], return_index=True)[1]]
        counts.append(np.bincount(np.searchsorted(distinct, flat_codes[one_each]), minlength=len(distinct)))
    return np.transpose(counts)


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
