"""What the scan keeps of a mask."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from segcli.data.classes.masks import RawMask, Runs, Stated
from segcli.data.limits import MAX_CLASSES
from segcli.data.spec import Label

_LOSSY_COLORS = 256
_MAX_DESCRIBED = 12


@dataclass
class MaskFacts(Stated):
    labels: Sequence[Label] = ()
    counts: Sequence[int] = ()
    solid: Sequence[int] = ()
    """Of each label's pixels, those in a 2×2 block of it. Blurred edges have almost none."""
    colors: list[Label] | None = None
    """For a palette file, the colour of each label."""
    palette_id: int = 0
    named: bool = False
    digest: int = 0
    without_data: int = 0
    """Pixels that hold no data, or that partial labels leave open. `counts` leaves them out."""
    model_classes: Sequence[str] = ()
    """If the file began as a prediction, the classes of that model."""
    untouched: bool = False
    """Whether it is a prediction that nobody has corrected or approved."""
    pieces: Sequence[int] = ()
    """For each value, its connected pieces less their holes. Empty for shapes."""
    outline: int = 0
    """The number of neighbouring pixels whose labels differ."""
    traits: Sequence[list[float]] = ()
    """For the first few values, if most are one piece: its row, its column, and the image under it."""
    shapes: Sequence[list[int]] = ()
    """For each label, the separate objects that the file holds, and those that touch another of them."""
    rim: int = 0
    own_classes: Sequence[str] = ()
    """The classes that the file lists for itself, in order."""

    def read_by(self, palette: str) -> Sequence[Label]:
        return self.colors if palette == "color" and self.colors is not None else self.labels


def mask_facts(mask: RawMask, image: np.ndarray | None = None) -> MaskFacts:
    runs = Runs(np.ascontiguousarray(mask.codes))
    max_colors = _LOSSY_COLORS if mask.lossy else 2 * MAX_CLASSES
    if mask.packed and len(runs.distinct) > max_colors:
        runs = Runs(_fold_rare_colors(runs, max_colors))
    codes, distinct = runs.codes, runs.distinct
    counts = solid = runs.count(mask.known())
    could_be_blurred = len(distinct) > 2 and (mask.packed or mask.palette is not None or distinct[-2] >= 32)
    if mask.names is None and (mask.lossy or could_be_blurred):
        solid = np.minimum(runs.count(_solid(codes)), counts)
    kept, palette, rim = counts > 0, mask.palette, mask.rim()
    values, traits = distinct[kept].tolist(), []
    pieces = _euler_numbers(runs)[kept].tolist() if mask.names is None else []
    if len(pieces) > 1 and 2 * pieces.count(1) >= len(pieces):
        traits = _traits(runs, image)[kept][:_MAX_DESCRIBED].round(3).tolist()
    lengths, places = (np.asarray(each, "<i8").data for each in (runs.lengths, runs.places))
    return MaskFacts(
        **{stated.name: getattr(mask, stated.name) for stated in fields(Stated)},
        labels=[mask.label(code) for code in values],
        counts=counts[kept].tolist(),
        solid=solid[kept].tolist(),
        colors=None if palette is None else [mask.label(code, "color") for code in values],
        palette_id=0 if palette is None else zlib.crc32(palette.tobytes()),
        named=mask.names is not None,
        digest=zlib.crc32(lengths, zlib.crc32(places)),
        without_data=codes.size - int(counts.sum()),
        model_classes=list(mask.seal.classes) if mask.seal else [],
        untouched=mask.seal is not None and mask.seal.untouched,
        pieces=pieces,
        outline=len(lengths) - 1 + int(np.count_nonzero(codes[1:] != codes[:-1])),
        traits=traits,
        shapes=[] if mask.numbers is None else _count_objects(mask.numbers, codes, distinct)[kept].tolist(),
        rim=0 if rim is None else int(rim.sum()),
        own_classes=[] if mask.complete is None else (mask.names or [])[1:],
    )


def _euler_numbers(runs: Runs) -> np.ndarray:
    """A value's runs within rows, less the pairs of them that touch: far quicker than labelling pieces."""
    flat, width, starts = runs.codes.ravel(), runs.codes.shape[1], runs.starts
    steps = np.array([[-width], [-width - 1], [width - 1]])
    up, up_left, down_left = flat.take(starts + steps, mode="clip") == flat.take(starts)
    unjoined = 1 - ((up | up_left) & (starts > width)) - (down_left & (starts < flat.size - width))
    # Down the first column, a run joins none before it but the one above.
    column = runs.codes[:, 0]
    tops = np.searchsorted(runs.distinct, column[np.append(True, column[1:] != column[:-1])])
    at_edge = np.bincount(tops, minlength=len(runs.distinct))
    return at_edge + runs.total(unjoined * (starts % width > 0)).astype(int)


def _traits(runs: Runs, image: np.ndarray | None) -> np.ndarray:
    """Each value's means, taken at the middles of its runs."""
    height, width = runs.codes.shape
    rows, columns = np.divmod(runs.starts + runs.lengths // 2, width)
    traits = [rows / height, columns / width]
    if image is not None:
        bands = np.nan_to_num(np.atleast_3d(image)[rows, columns].astype(float), posinf=0, neginf=0)
        traits += [bands[:, band % bands.shape[1]] for band in range(3)]
    return np.transpose([runs.total(trait * runs.lengths) for trait in traits] / runs.total(runs.lengths))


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


def _fold_rare_colors(runs: Runs, keep: int) -> np.ndarray:
    """Turns all but the commonest colours into greys as bright, so that a photo cannot flood the cache."""
    colors, common = runs.distinct, np.argsort(-runs.count(None), kind="stable")[:keep]
    folded = np.maximum(np.maximum(colors >> 16, colors >> 8 & 255), colors & 255) * 0x010101
    folded[common] = colors[common]
    return runs.paint(folded)


def _solid(codes: np.ndarray) -> np.ndarray:
    corner, solid = codes[:-1, :-1], np.zeros(codes.shape, bool)
    solid[:-1, :-1] = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:]) & (corner == codes[1:, 1:])
    return solid
