"""Finds and reads the images that the user means, and gives each its own output name."""

import glob
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from segcli import console
from segcli.config.data import DataConfig
from segcli.data import (
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    DataSpec,
    Decoding,
    Picture,
    Tree,
    as_picture,
    bands_of,
    decode,
    decoding_for,
    find_pairs,
    frames,
    model_input,
    transparent_pixels,
)
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.prediction.destination import is_predicted_mask
from segcli.wording import counted

if TYPE_CHECKING:
    from torch import Tensor

FOLDER_SEPARATOR = "__"
SAMPLED_MASKS, MIN_MASK_FLATNESS = 4, 0.75


@dataclass(frozen=True)
class Input:
    array: np.ndarray
    """C×H×W, in the model's units."""
    bands: np.ndarray
    """H×W×C: all of the file's, in its own values."""
    no_data: np.ndarray | None = None
    """H×W, true where the file holds no data or is transparent."""
    transparent: np.ndarray | None = None
    turned: bool = False
    frame: int | None = None
    """From 1, in a stack or a video."""

    @property
    def pixels(self) -> "Tensor":
        import torch

        return torch.from_numpy(self.array)


def read_input(source: Any, spec: DataSpec) -> Input:
    """A path, a PIL image or an array."""
    if isinstance(source, Path):
        return _input(decode(source, decoding_for(spec)), spec, source)
    return _input(as_picture(source, spec), spec, "The image")


def read_frames(path: Path, spec: DataSpec) -> Iterator[tuple[Input, float]]:
    """Each frame, and the share of the file that it makes up."""
    number = 0
    for picture, count in frames(path, decoding_for(spec)):
        image, number = _input(picture, spec, path), number + 1
        yield (image, 1) if count is None else (replace(image, frame=number), 1 / (count or math.inf))
    if not number:
        raise UserError(f"{path} holds no frames. Replace or remove it.")


def _input(picture: Picture, spec: DataSpec, source: object) -> Input:
    array, valid = model_input(picture, spec, source)
    no_data = None if valid is None else ~valid
    transparent = None if valid is None else transparent_pixels(picture)
    return Input(array, bands_of(replace(picture, lut=None)), no_data, transparent, picture.orientation != 1)


def find_images(inputs: Sequence[str], is_output: Callable[[Path], bool]) -> tuple[list[Path], list[str]]:
    """The files that `inputs` name, each once, and a message for each input that names none.

    Searches leave out earlier results and a data folder's masks. A file that is named is always taken.
    """
    found: dict[Path, Path] = {}
    problems = []
    for text in inputs:
        try:
            for image in _expand(text, is_output):
                found.setdefault(image.parent.resolve() / image.name, image)
        except UserError as error:
            problems.append(str(error))
        except OSError as error:
            problems.append(f"Cannot read {text}: {error.strerror}.")
    return list(found.values()), problems


def _expand(text: str, is_output: Callable[[Path], bool]) -> list[Path]:
    # Unlike their pathlib twins, these two take any name and any absolute pattern.
    path = expand_home(text)
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not matches:
        cure = "Settings are flags here, such as --device cpu" if "=" in text else "Check the spelling"
        raise UserError(f"No file or folder matches {text}. {cure}.")
    files = (file for match in matches for file in (_without_masks(match) if match.is_dir() else [match]))
    # A stray video among photos would be thousands of frames, so videos have to be asked for.
    asks_for_videos = path.suffix.lower() in VIDEO_SUFFIXES
    images = [file for file in files if (asks_for_videos or _is_image(file)) and not is_output(file)]
    if not images:
        raise UserError(
            f"{text} holds no images to predict. Give files such as .jpg, .png or .tif, "
            "or videos by their own names or as '*.mp4'."
        )
    return images


def _without_masks(folder: Path) -> list[Path]:
    images, config = images_in(folder), DataConfig(root=str(folder.absolute()))
    try:
        pairs = find_pairs(Tree(config), config, strict=False).pairs
    except UserError:  # Most folders hold no labels.
        return images
    photo_folders = {Path(file).parent for pair in pairs for file in pair.images}
    labels = {Path(file) for pair in pairs for file in pair.labels.files}
    candidates = defaultdict(list)
    for image in images:
        if image.absolute() in labels:
            candidates[image.parent].append(image)
    confirmed = {parent for parent, files in candidates.items() if _look_like_masks(files)}
    # A mask without an image lies among those that have one.
    masks = {
        image
        for image in images
        if image.parent in confirmed
        and (image.absolute() in labels or image.absolute().parent not in photo_folders)
    }
    if named := sorted(mask for mask in masks if not is_predicted_mask(mask)):
        console.note(
            f"Passing over {counted(len(named), 'mask')} in {folder}, such as {named[0]}. "
            "If they are images, give them by a glob."
        )
    return [image for image in images if image not in masks]


def _look_like_masks(files: list[Path]) -> bool:
    """Names alone would also pair two folders of photos. In a mask, most pixels equal their neighbours."""
    flatness = []
    for file in files[:: len(files) // SAMPLED_MASKS + 1]:
        with suppress(UserError):  # A stack is judged by its first frame.
            for picture, _ in islice(frames(file, Decoding()), 1):
                flatness.append((picture.pixels == np.roll(picture.pixels, 1, 1)).mean())
    return bool(flatness) and bool(np.mean(flatness) > MIN_MASK_FLATNESS)


def images_in(root: Path) -> list[Path]:
    """The images in a folder and in those below it, in a stable order."""

    def refuse(error: OSError) -> None:
        raise UserError(f"Cannot list {error.filename}: {error.strerror}. Give folders that you can read.")

    images: list[Path] = []
    visited = set()
    for folder, folders, files in os.walk(root, onerror=refuse, followlinks=True):
        if (real := Path(folder).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        images += filter(_is_image, (Path(folder, name) for name in sorted(files)))
    return images


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".")


def output_names(images: Sequence[Path]) -> list[str]:
    """Each image's stem, lengthened where it is shared. No two differ only in letter case."""
    sharing = defaultdict(list)
    for image in images:
        sharing[image.stem.casefold()].append(image)
    names = {group[0]: group[0].stem for group in sharing.values() if len(group) == 1}
    taken = {name.casefold() for name in names.values()}
    for group in (group for group in sharing.values() if len(group) > 1):
        for image, wanted in zip(group, _told_apart(group), strict=True):
            name, copy = wanted, 1
            while name.casefold() in taken:
                copy += 1
                name = f"{wanted}_{copy}"
            names[image] = name
            taken.add(name.casefold())
    return [names[image] for image in images]


def _told_apart(images: list[Path]) -> Iterator[str]:
    """Names with the folders in which the paths differ, and with the suffix if the folder is the same."""
    folders = [image.parent.resolve().parts[1:] for image in images]
    levels = zip(*folders, strict=False)
    shared = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    in_folder = Counter(folders)
    for image, folder in zip(images, folders, strict=True):
        stem = image.stem if in_folder[folder] == 1 else f"{image.stem}_{image.suffix[1:]}"
        yield FOLDER_SEPARATOR.join([*folder[shared:], stem])
