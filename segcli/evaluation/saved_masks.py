"""A folder of masks that any tool predicted, paired with the images of a split."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

from segcli import console
from segcli.data import IGNORE, DataSpec, Decoding, LabelRules, Split, color_label, decode, read_mask
from segcli.errors import UserError
from segcli.objects import ObjectMaps
from segcli.prediction.destination import Destination, is_predicted_mask
from segcli.prediction.geotiff import numbers_belong_to
from segcli.prediction.inputs import FOLDER_SEPARATOR, images_in


def _as_indices(path: Path, spec: DataSpec) -> np.ndarray:
    pixels = decode(path, Decoding(spec.exif, spec.max_pixels)).pixels
    if pixels.ndim == 3:
        grey = pixels.shape[2] < 3 or (pixels[..., :3] == pixels[..., :1]).all()
        pixels = pixels[..., 0] if grey else np.full(pixels.shape[:2], IGNORE)
    known = np.isin(pixels, np.arange(len(spec.classes)))
    return np.where(known, pixels, np.int16(IGNORE)).astype(np.int16)


def _as_colors(path: Path, spec: DataSpec) -> np.ndarray:
    table = {color_label(color): index for index, color in enumerate(spec.colors)}
    return read_mask(path, replace(spec, labels=LabelRules(table, palette="color")))


READINGS: dict[str, Callable[[Path, DataSpec], np.ndarray]] = {
    "indices": _as_indices,
    "colors": _as_colors,
    "labels": read_mask,
}
MEANINGS = {"indices": "class indices", "colors": "class colours", "labels": "the data's own label values"}


class SavedMasks:
    """`values` is what the files hold: a key of READINGS, or "auto" for the only one that fits them all."""

    def __init__(self, folder: Path, split: Split, spec: DataSpec, values: str = "auto") -> None:
        self._split, self._spec = split, replace(spec, partial=False)  # Predictions cover every pixel.
        self._files = pair_files(folder, split.names)
        self.values = self._guess_values(folder) if values == "auto" else values

    def mask(self, index: int) -> Tensor:
        return self.compare(index)[1]

    def exact_predictions(self) -> Iterator[int]:
        """The masks that segcli predicted and that equal their labels to the pixel."""
        for index in (index for index, file in enumerate(self._files) if is_predicted_mask(file)):
            truth, mask, *_ = self.compare(index)
            if ((mask == truth) | (truth == IGNORE)).all():
                yield index

    def compare(self, index: int) -> tuple[Tensor, Tensor, float, ObjectMaps | None]:
        truth = self._split.load(index)[1]
        if is_predicted_mask(path := self._files[index]):
            valid = decode(path, Decoding(max_pixels=self._spec.max_pixels)).valid
            if valid is not None and valid.shape == truth.shape:  # The image is transparent there.
                truth = truth.masked_fill(torch.from_numpy(~valid), IGNORE)
        return truth, self._read(index, truth, self.values), float("nan"), self._objects(path, truth)

    def _objects(self, path: Path, truth: Tensor) -> ObjectMaps | None:
        """The numbers that `predict --objects` saved beside a mask, or that another tool's mask holds."""
        if not self._spec.instances:
            return None
        decoding = Decoding(self._spec.exif, self._spec.max_pixels)
        if is_predicted_mask(path) and path.suffix == ".png":
            mask, path = path, Destination(path.parent).path("objects", path.stem)
            if not path.exists():
                return None
            if not numbers_belong_to(path, decode(mask, decoding).pixels):
                raise UserError(
                    f"{path} was not saved with {mask} as it is now, so it may hold other objects. "
                    f"Predict again with --objects, or delete {path.parent} to score the masks alone."
                )
        elif self.values != "labels" or not self._spec.labels.numbered:
            return None
        numbers = decode(path, decoding).pixels
        # One value may mark many objects.
        is_numbered = numbers.shape == truth.shape and len(np.union1d(0, numbers)) > 2
        return ObjectMaps(numbers, None) if is_numbered else None

    def _read(self, index: int, truth: Tensor, values: str) -> Tensor:
        path = self._files[index]
        mask = torch.from_numpy(READINGS[values](path, self._spec))
        if mask.shape != truth.shape:
            raise UserError(
                f"{path} is {mask.shape[1]}×{mask.shape[0]}, but {self._split.names[index]} is "
                f"{truth.shape[1]}×{truth.shape[0]}. Save predictions at the image's size."
            )
        # Leaving such pixels out would reward a tool for not answering.
        if blank := int(((mask == IGNORE) & (truth != IGNORE)).sum()):
            raise UserError(
                f"{path} gives {blank:,} labelled pixels no class, when read as {MEANINGS[values]}. "
                f"Give each pixel one of the {len(self._spec.classes)} classes that `segcli check` lists."
            )
        return mask.clamp(min=0)

    def _guess_values(self, folder: Path) -> str:
        if all(is_predicted_mask(file) and file.parent.name != "objects" for file in self._files):
            return "indices"
        fitting, differing = list(READINGS), set()
        for index in range(len(self._files)):
            truth, masks, failures = self._split.load(index)[1], {}, []
            for values in fitting:
                try:
                    masks[values] = self._read(index, truth, values)[truth != IGNORE]
                except UserError as error:
                    failures.append(error)
            if not masks:
                raise failures[0]
            fitting = list(masks)
            differing |= {(a, b) for a, b in combinations(fitting, 2) if not torch.equal(masks[a], masks[b])}
        if differing & set(combinations(fitting, 2)):
            raise UserError(
                f"The masks in {folder} could hold {' or '.join(map(MEANINGS.__getitem__, fitting))}, and "
                f"the scores would differ. Say which with --mask-values {' or '.join(fitting)}."
            )
        values = fitting[0]
        console.note(f"Reading the masks in {folder} as {MEANINGS[values]} (--mask-values {values}).")
        return values


def pair_files(folder: Path, names: Sequence[str]) -> list[Path]:
    """Each image's mask: the file with its stem and, among several, with most of its folders."""
    files, images = images_in(folder), [PurePosixPath(name) for name in names]
    ending = ""
    if not {image.stem for image in images} & {file.stem for file in files}:
        ending = _added_ending([file.stem for file in files], images)
    by_stem: dict[str, list[tuple[Path, set[str]]]] = defaultdict(list)
    for file in files:
        stem, folders = file.stem.removesuffix(ending), set(file.parent.relative_to(folder).parts)
        by_stem[stem].append((file, folders))
        *prefixes, bare = stem.split(FOLDER_SEPARATOR)
        if prefixes:
            by_stem[bare].append((file, folders | set(prefixes)))

    missing = [str(image) for image in images if not by_stem[image.stem]]
    if missing:
        raise UserError(
            f"{folder} has no mask for {len(missing)} of the {len(images)} images, such as {missing[0]}. "
            "Name each mask as its image, or choose another --split."
        )
    paired: dict[Path, PurePosixPath] = {}
    for image in images:
        own = set(image.parent.parts)
        ranked = sorted(
            ((-len(folders & own), len(file.parts), len(folders - own)), file)
            for file, folders in by_stem[image.stem]
        )
        (rank, file), others = ranked[0], ranked[1:]
        if others and others[0][0] == rank:
            raise UserError(f"Both {file} and {others[0][1]} could be the mask of {image}. Remove one.")
        if file in paired:
            raise UserError(
                f"{file} fits both {paired[file]} and {image}. Put masks in their images' folders."
            )
        paired[file] = image
    if ending:
        console.note(f"Pairing masks with images by their names without '{ending}'.")
    return list(paired)


def _added_ending(stems: Sequence[str], images: Sequence[PurePosixPath]) -> str:
    """What a tool put after every image's stem, such as `_pred`, if that is one thing."""
    first, known = images[0].stem, set(stems)
    endings = {stem.removeprefix(first) for stem in stems if stem.startswith(first)}
    fitting = [
        ending
        for ending in endings
        if ending.startswith(("_", "-", ".")) and all(image.stem + ending in known for image in images)
    ]
    return fitting[0] if len(fitting) == 1 else ""
