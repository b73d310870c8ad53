"""Label sources, and the step from their raw labels to class indices."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from segcli.data.io.decoding import Decoding, Picture, decode
from segcli.data.io.seals import Seal, pixels_digest
from segcli.data.painted import Painted, read_header
from segcli.data.spec import IGNORE, DataSpec, Label, LabelRules, color_label
from segcli.errors import UserError

UNCOVERED = ""
"""The label of pixels that no shape covers."""
STRAY_SHARE = 0.001
"""Labels that the class table lacks are ignored below this share of the pixels."""
RIM = 2
"""Where only some objects are labelled, this many pixels around each are background."""
_TRACKING_CHALLENGE = re.compile(r"man_seg_?\d+")


@dataclass(kw_only=True)
class Stated:
    """What a file says about its labels, beside their pixels. The scan keeps all of it."""

    lossy: bool = False
    one_bit: bool = False
    remarks: dict[str, int] = field(default_factory=dict)
    """Warnings, worded so that the files they apply to can follow, with the objects that each concerns."""
    objects: int = 0
    """The number of shapes that were drawn."""
    strokes: dict[str, int] = field(default_factory=dict)
    """Of those, the lines and points, by class."""
    bands: int = 0
    """If the file has a band for each class, their number. That code stands for no band."""
    no_data: int | None = None
    """The value that the file itself calls no data."""
    complete: bool | None = None
    """Whether it is a whole label rather than strokes, if the file itself says."""
    numbered: bool = False
    """Whether the format says that the file numbers its objects."""


@dataclass
class RawMask(Stated):
    codes: np.ndarray
    """H×W integers: values, packed colours, or indices into `palette` or `names`."""
    packed: bool = False
    palette: np.ndarray | None = None
    names: list[str] | None = None
    valid: np.ndarray | None = None
    """H×W, false where the image or the mask holds no data. Such pixels are ignored."""
    layered: bool = False
    """Whether these are strokes on a transparent layer, where black is a colour like any other."""
    undrawn: int | None = None
    """In partial labels, the code of what nobody drew."""
    seal: Seal | None = None
    numbers: np.ndarray | None = None
    """H×W, a number for each object and 0 for none, where the files hold objects."""

    def label(self, code: int, palette: str = "index") -> Label:
        if self.names is not None:
            return self.names[code]
        if self.bands and code == self.bands:
            return UNCOVERED
        if self.packed:
            return color_label((code >> 16, code >> 8 & 255, code & 255))
        if self.palette is not None and palette == "color":
            return color_label(self.palette[code].tolist())
        return code

    def keep(self, valid: np.ndarray) -> None:
        """Ignores the other pixels."""
        self.valid = valid if self.valid is None else valid & self.valid

    def leave_undrawn(self, partial: bool) -> None:
        """With `partial`, what nobody drew is unknown. A file that says what it is needs no setting."""
        if partial and self.complete is None:
            self.undrawn = self._blank_code()

    def known(self) -> np.ndarray | None:
        """H×W, true where a pixel has data and a label. None if all do."""
        if self.undrawn is None:
            return self.valid
        drawn = self.codes != self.undrawn
        return drawn if self.valid is None else drawn & self.valid

    def rim(self) -> np.ndarray | None:
        """H×W, the undrawn pixels beside drawn values. An outline says where its object ends."""
        if self.undrawn is None or (self.names is not None and (self.numbers is None or self.strokes)):
            return None
        from scipy.ndimage import maximum_filter

        drawn = self.codes != self.undrawn
        rim = maximum_filter(drawn, 2 * RIM + 1) & ~drawn
        return rim if self.valid is None else rim & self.valid

    def _blank_code(self) -> int | None:
        if self.names is not None:
            return self.names.index(UNCOVERED) if UNCOVERED in self.names else None
        if self.bands or self.layered or self.seal:
            return self.bands or None
        if self.palette is not None and self.palette[0].any():
            # A program that made the palette itself may have put black anywhere in it.
            commonest = int(np.bincount(self.codes.ravel()).argmax())
            return 0 if self.palette[commonest].any() else commonest
        return 0


@dataclass(frozen=True)
class MaskFiles:
    """A mask file, several that each hold one object, or none for pure background."""

    files: tuple[str, ...]
    signature: str = "mask"
    """Whatever `read` depends on besides the files. Part of the scan cache's key."""
    names: tuple[str, ...] | None = None
    """Those of this mask's values alone. The second file lists them."""
    image, file_classes = "", ()  # as `Shapes` has them

    def read(self, size: tuple[int, int], how: Decoding) -> RawMask:
        if not self.files:
            return RawMask(np.zeros(size, np.uint8), names=[UNCOVERED])
        if self.names is not None:
            codes = load_mask(self.files[0], how).codes
            if codes.min() < 0 or codes.max() >= len(self.names):
                raise UserError(f"{self.files[0]}: holds values that {self.files[1]} lacks. Export it again.")
            return RawMask(codes, names=list(self.names))
        if len(self.files) > 1 or self.signature == "objects":
            return _from_object_files(self.files, how)
        mask = _load_labels(self.files[0], how)
        mask.numbered |= _TRACKING_CHALLENGE.fullmatch(Path(self.files[0]).stem) is not None
        return mask


def _pack(colors: np.ndarray) -> np.ndarray:
    return colors[..., 0].astype(np.int32) << 16 | colors[..., 1].astype(np.int32) << 8 | colors[..., 2]


def _as_colors(mask: RawMask) -> RawMask:
    if mask.packed:
        return mask
    codes = mask.codes
    codes = codes.astype(np.int32) * 0x010101 if mask.palette is None else _pack(mask.palette)[codes]
    return RawMask(codes, packed=True, lossy=mask.lossy)


def _from_object_files(files: tuple[str, ...], how: Decoding) -> RawMask:
    union = load_mask(files[0], how)
    numbers = (union.codes > 127 * union.lossy).astype(np.int32)
    for number, path in enumerate(files[1:], 2):
        part = load_mask(path, how)
        if part.codes.shape != union.codes.shape:
            raise UserError(f"{path} and {files[0]} label one image, but differ in size.")
        if part.packed != union.packed or not np.array_equal(part.palette, union.palette):  # type: ignore[arg-type]
            union, part = _as_colors(union), _as_colors(part)
        numbers[part.codes > 127 * part.lossy] = number
        union.codes = np.maximum(union.codes, part.codes)
        union.lossy |= part.lossy
    return replace(union, numbers=numbers)


def load_mask(path: str | os.PathLike[str], how: Decoding) -> RawMask:
    return _as_mask(decode(path, how), path, how)


def _load_labels(path: str | os.PathLike[str], how: Decoding, sealed: bool = True) -> RawMask:
    """A file that holds all of an image's labels, which may be strokes."""
    picture = decode(path, how)
    holds_indices = picture.palette is not None or picture.pixels.itemsize == 2
    if holds_indices and Path(path).suffix == ".png" and read_header(path):
        painted = Painted.decode(path)
        mask = RawMask(painted.classes, names=[UNCOVERED, *painted.names], complete=painted.complete)
        mask.undrawn, mask.numbered = 0, bool(painted.objects.any())
        mask.numbers = painted.objects.astype(np.int32) if mask.numbered else None
        return mask
    picture.seal = picture.seal if sealed else None
    clear = picture.transparent if how.partial and picture.seal is None else None
    if clear is None or not clear.any():
        return _as_mask(picture, path, how)
    colors = picture.pixels[..., :-1] if picture.alpha else picture.pixels
    mask = _as_mask(replace(picture, pixels=colors, alpha=False), path, how)
    mask.layered = True
    mask.keep(~clear)
    return mask


def _as_mask(picture: Picture, path: object, how: Decoding) -> RawMask:
    if picture.scaling:
        raise UserError(f"{path}: a mask that states {picture.scaling}. Apply it: gdal_translate -unscale.")
    mask = _from_picture(picture, path)
    mask.valid = picture.valid
    if picture.no_data is not None and picture.no_data >= 0 and picture.no_data.is_integer():
        mask.no_data = int(picture.no_data)
    if picture.seal is None:
        return mask
    # `own_values` says whether its indices are the values of the masks that the model saw.
    mask.seal, own_values = Seal((), untouched=True), True
    try:
        if picture.seal:
            stored = json.loads(picture.seal)
            mask.seal, own_values = Seal.read(stored, pixels_digest(picture.pixels)), stored["own_values"]
    except (ValueError, KeyError, TypeError):
        cure = "Save it without metadata."
        raise UserError(f"{path}: the note that segcli left in it is damaged. {cure}") from None
    holds_indices = mask.palette is not None or mask.codes.itemsize == 2
    if mask.seal.classes and holds_indices and (how.partial or not own_values):
        others = map(str, range(len(mask.seal.classes), int(mask.codes.max()) + 1))
        return RawMask(mask.codes, names=[*mask.seal.classes, *others], valid=mask.valid, seal=mask.seal)
    return mask


def _from_bands(pixels: np.ndarray) -> RawMask:
    """One-hot bands. Where they overlap, the smaller wins, as among shapes."""
    bands = pixels.shape[2]
    codes, areas = np.full(pixels.shape[:2], bands, np.int16), np.count_nonzero(pixels, (0, 1))
    for band in np.argsort(-areas, kind="stable"):
        codes[pixels[..., band] != 0] = band
    overlap = areas.sum() > np.count_nonzero(codes < bands)
    remarks = {"The mask's bands overlap, and the smaller class wins": 0} if overlap else {}
    return RawMask(codes, bands=bands, remarks=remarks)


def _from_picture(picture: Picture, path: object) -> RawMask:
    pixels = picture.pixels
    if pixels.ndim == 3:
        if pixels.shape[2] in (2, 4) and (picture.alpha or (pixels[..., -1] == 255).all()):
            pixels = _without_alpha(pixels)
        could_be_bands = pixels.shape[2] > 1 and (pixels.shape[2] != 3 or pixels.dtype != np.uint8)
        if could_be_bands and not pixels.any():
            return RawMask(np.zeros(pixels.shape[:2], np.uint8), names=[UNCOVERED])
        if all(np.array_equal(pixels[..., 0], pixels[..., band]) for band in range(1, pixels.shape[2])):
            pixels = pixels[..., 0]
        elif pixels.shape[2] == 3 and pixels.dtype == np.uint8:
            return RawMask(_pack(pixels), packed=True, lossy=picture.lossy)
        elif ((pixels == 0) | (pixels == pixels.max())).all():
            return _from_bands(pixels)
        else:
            raise UserError(
                f"{path}: a mask with {pixels.shape[2]} different bands of {pixels.dtype}. "
                "Save it as one band of class values, as 8-bit RGB, or with a band of 0 and 1 for each class."
            )
    if pixels.dtype == bool:
        return RawMask(pixels * np.uint8(255), one_bit=True)
    if pixels.dtype.kind == "f":
        return _from_floats(pixels, path)
    return RawMask(pixels, palette=picture.palette, lossy=picture.lossy)


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    colors, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() > 0:
        return colors
    if colors.min() == colors.max() and colors.min() in (0, 255):
        return alpha  # Black or white throughout: it was drawn in the transparency alone.
    return np.where(alpha == 0, 0, colors).astype(pixels.dtype) if alpha.any() else colors


def _from_floats(pixels: np.ndarray, path: object) -> RawMask:
    pixels = np.where(np.isfinite(pixels) & (pixels >= 0), pixels, IGNORE)
    rounded = pixels.round()
    if np.array_equal(rounded, pixels) and pixels.max() < 2**31:
        return RawMask(rounded.astype(np.int32))
    if pixels.max() <= 1:
        return RawMask(rounded.astype(np.int32), remarks={"Fractions from 0 to 1 are cut at 0.5": 0})
    raise UserError(f"{path}: the mask holds fractions, not class values. Is it a mask? See data.masks.")


class Runs:
    """The runs of equal pixels. Masks are mostly long runs, so this is far quicker than sorting pixels."""

    def __init__(self, codes: np.ndarray) -> None:
        self.codes, flat = codes, codes.ravel()
        edges = np.concatenate(([0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [flat.size]))
        self.starts, self.lengths, values = edges[:-1], edges[1:] - edges[:-1], flat.take(edges[:-1])
        # `distinct` are the codes that occur, and `places` says which of them each run has.
        if values.dtype == np.uint8:
            occurs = np.bincount(values) > 0
            self.distinct, self.places = np.flatnonzero(occurs), (np.cumsum(occurs) - 1).take(values)
        else:
            self.distinct, self.places = np.unique(values, return_inverse=True)

    def total(self, per_run: np.ndarray) -> np.ndarray:
        """For each distinct code, the sum over its runs."""
        return np.bincount(self.places, per_run)

    def count(self, chosen: np.ndarray | None) -> np.ndarray:
        """For each distinct code, its pixels among the chosen ones, or all of them."""
        lengths = (
            self.lengths if chosen is None else np.add.reduceat(chosen.ravel(), self.starts, dtype=np.int32)
        )
        return self.total(lengths).astype(np.int64)

    def paint(self, per_code: np.ndarray) -> np.ndarray:
        """H×W, with each distinct code replaced."""
        return np.repeat(per_code[self.places], self.lengths).reshape(self.codes.shape)


def to_classes(mask: RawMask, rules: LabelRules, strict_for: object = None) -> np.ndarray:
    """Unknown labels are ignored. With `strict_for`, a file, more than a few are an error."""
    runs = Runs(mask.codes)
    labels = [mask.label(code, rules.palette) for code in runs.distinct.tolist()]
    classes, known = [rules.class_of(label) for label in labels], mask.known()
    if strict_for is not None and None in classes:
        strays = runs.count(known) * [index is None for index in classes]
        if strays.sum() >= STRAY_SHARE * mask.codes.size:
            raise UserError(
                f"{strict_for}: holds the label {labels[strays.argmax()]}, which the model's class table "
                "lacks. Save the mask with the labels that the model was trained on."
            )
    indices = runs.paint(np.array([IGNORE if index is None else index for index in classes], np.int16))
    if known is not None:
        indices[~known] = IGNORE
    if rules.rim_class is not None and (rim := mask.rim()) is not None:
        indices[rim] = rules.rim_class
    return indices


def object_numbers(mask: RawMask, rules: LabelRules) -> np.ndarray | None:
    """H×W, a number for each object and 0 for none. None where the labels hold only classes."""
    # `data.remap` may send all the rest, or ranges, to one class, whose values then part its objects.
    merged = len({rules.rest, *(index for *_, index in rules.ranges)} - {None}) == 1
    if mask.numbers is not None or mask.lossy or rules.threshold is not None:
        return mask.numbers
    if rules.numbered and mask.names is None:
        runs = Runs(mask.codes)
        classes = [rules.class_of(mask.label(code, rules.palette)) for code in runs.distinct.tolist()]
        is_object = np.array([index not in (None, IGNORE, rules.table[0]) for index in classes])
        codes = runs.paint(np.cumsum(is_object, dtype=np.int32) * is_object)
        if is_object.sum() != 1:  # One value may mark many objects.
            return codes
    elif merged:
        codes = mask.codes
    else:
        return None
    from skimage.measure import label

    return label(codes)


def read_mask(path: str | os.PathLike[str], spec: DataSpec) -> np.ndarray:
    """A mask file as int16 class indices, by the rules that the training masks were read by."""
    # The rules know values, not the names that a seal gives them.
    mask = _load_labels(path, Decoding(spec.exif, spec.max_pixels, partial=spec.partial), sealed=False)
    mask.leave_undrawn(spec.partial)
    return to_classes(mask, spec.labels, strict_for=path)
