"""Finds and reads the images that the user means, and gives each its own output name."""

import glob
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import Tensor

from segcli.data import IMAGE_SUFFIXES, DataSpec, conform, read_image
from segcli.errors import UserError
from segcli.files import expand_home

FOLDER_SEPARATOR = "__"


def read_input(source: Any, spec: DataSpec) -> Tensor:
    """A path, a PIL image or an array, as C×H×W pixel values in the model's units."""
    is_file = isinstance(source, Path)
    pixels = read_image(source, spec) if is_file else conform(source, spec)
    if spec.eight_bit and pixels.is_floating_point() and 0 < pixels.max() <= 1:
        raise UserError(
            f"{source if is_file else 'The image'} has values from 0 to 1, but the model takes 0 to 255. "
            "Multiply by 255."
        )
    return pixels


def find_images(inputs: Sequence[str], is_output: Callable[[Path], bool]) -> tuple[list[Path], list[str]]:
    """The files that `inputs` name, each once, and a message for each input that names none.

    Searches leave out earlier results; a file that is named outright is always taken.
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
    files = (file for match in matches for file in (images_in(match) if match.is_dir() else [match]))
    images = [file for file in files if _is_image(file) and not is_output(file)]
    if not images:
        raise UserError(f"{text} holds no images to predict. Give files such as .jpg, .png or .tif.")
    return images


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
