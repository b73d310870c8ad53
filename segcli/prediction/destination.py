"""The output folder: where each result goes, which files in it are results, and whose turn it is."""

import filecmp
import hashlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import PngImagePlugin

from segcli import console
from segcli.data import SOFTWARE, seals, world_file
from segcli.errors import UserError
from segcli.files import remove_partials
from segcli.prediction.collected import STARTS, is_collected

# An image's extra files, by the sub-folder that each goes in.
EXTRA_SUFFIXES = {
    **{"overlays": ".png", "confidence": ".png", "probabilities": ".npy", "geotiff": ".tif"},
    **{"labelme": ".json", "geojson": ".geojson"},
}
# These lie in the folder itself, since a world file works only beside its picture.
MAIN_SUFFIXES = {"mask": ".png", "world": ".pgw"}
KINDS = (*MAIN_SUFFIXES, *EXTRA_SUFFIXES)
# These hold no signature of their own, so their mask holds a fingerprint of each.
UNSIGNED = ("probabilities", "geotiff", "world", "labelme", "geojson")
FINGERPRINT_BYTES = 1 << 16


@dataclass(frozen=True)
class Destination:
    """The output folder, and which of its sub-folders are wanted."""

    folder: Path
    extras: frozenset[str] = frozenset()

    @property
    def collected(self) -> list[str]:
        """The wanted files that hold all images."""
        return [name for name in STARTS if name.partition("/")[0] in self.extras]

    @property
    def needs_objects(self) -> bool:
        return not self.extras.isdisjoint(("objects", "labelme", "coco", "geojson"))

    def path(self, kind: str, name: str) -> Path:
        if kind in MAIN_SUFFIXES:
            return self.folder / (name + MAIN_SUFFIXES[kind])
        return self.folder / kind / (name + EXTRA_SUFFIXES[kind])

    def paths(self, source: Path, name: str) -> dict[str, Path]:
        wanted = {"mask", *self.extras, *(["world"] if world_file(str(source)) else [])}
        return {kind: self.path(kind, name) for kind in KINDS if kind in wanted}

    def holds(self, path: Path) -> bool:
        """Whether a search for inputs should pass over `path`, as part of an earlier prediction."""
        parent, folder = path.parent.resolve(), self.folder.resolve()
        if parent.parent == folder and parent.name in EXTRA_SUFFIXES:
            return is_predicted_mask(folder / f"{path.stem}.png")
        return parent == folder and is_predicted_mask(path)

    def is_result(self, kind: str, name: str) -> bool:
        """Whether this file is there, and segcli wrote it."""
        path = self.path(kind, name)
        if kind not in UNSIGNED:
            return is_predicted_mask(path)
        text, fingerprint = _png_text(self.path("mask", name)), _fingerprint(path)
        if fingerprint is None or text.get("Software") != SOFTWARE:
            return False
        if "Extras" not in text:
            # Masks of earlier releases list no fingerprints, and stand for the extras that there were then.
            return kind in ("probabilities", "geotiff")
        return fingerprint in text["Extras"].split()

    def results_besides(self, written: set[Path]) -> dict[str, list[Path]]:
        """The other files here that segcli wrote, by kind."""
        found = {}
        for kind in KINDS:
            pattern = self.path(kind, "[!.]*")
            others = sorted(set(pattern.parent.glob(pattern.name)) - written)
            found[kind] = [path for path in others if self.is_result(kind, path.stem)]
        for name in STARTS:
            if self.folder / name not in written and is_collected(self.folder, name):
                found[name] = [self.folder / name]
        return {kind: paths for kind, paths in found.items() if paths}

    def signature(self, source: Path, name: str, fresh: Mapping[str, Path]) -> dict[str, str]:
        """The PNG text that marks an image's results. `fresh` has its new extra files, by kind."""
        kept = {kind: self.path(kind, name) for kind in UNSIGNED if self.is_result(kind, name)}
        fingerprints = (_fingerprint(path) for path in {**kept, **fresh}.values())
        return {
            "Software": SOFTWARE,
            "Source": _source_key(source, self.folder),
            "Extras": " ".join(filter(None, fingerprints)),
        }

    def refuse_to_overwrite(self, sources: Sequence[Path], names: Sequence[str]) -> None:
        """Only an image's own earlier results may be replaced: never an input, and never other files."""
        inputs = {_identity(source): source for source in sources}
        for source, name in zip(sources, names, strict=True):
            for path in self.paths(source, name).values():
                if (identity := _identity(path)) is not None and identity in inputs:
                    raise UserError(
                        f"{path} would overwrite the input {inputs[identity]}. Choose another --out."
                    )
            self.refuse_edits(source, name)
            mask = self.path("mask", name)
            if _identity(mask) and _png_text(mask).get("Source") != _source_key(source, self.folder):
                raise UserError(
                    f"{mask} was predicted from another file than {source}. Choose another --out, or delete "
                    "the earlier results. Images that share a stem get their own names within one call."
                )
        self.refuse_edited_tables()

    def refuse_edits(self, source: Path, name: str) -> None:
        for kind, path in self.paths(source, name).items():
            if _identity(path) is None:
                continue
            is_copy = kind == "world" and filecmp.cmp(path, world_file(str(source)) or "", shallow=False)
            is_painted_on = kind in ("mask", "geotiff") and _is_painted_on(path)
            if is_painted_on or not (is_copy or self.is_result(kind, name)):
                raise _not_a_result(path)

    def refuse_edited_tables(self) -> None:
        for name in self.collected:
            if _identity(self.folder / name) and not is_collected(self.folder, name):
                raise _not_a_result(self.folder / name)

    def remove_partials(self, names: Sequence[str]) -> None:
        remove_partials(self.path(kind, name) for kind in KINDS for name in names)


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Wait until no other process predicts into `folder`. The turn ends however the process does."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            try:
                # The folder itself is locked, since programs take each file in it for a mask.
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    console.note(
                        f"Waiting for another process that is predicting into {folder}. "
                        "To run both at once, give each its own --out."
                    )
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            except OSError as error:
                console.warn(
                    f"Cannot lock {folder} ({error.strerror}), so run one prediction at a time there."
                )
        yield


def is_predicted_mask(path: Path) -> bool:
    return _png_text(path).get("Software") == SOFTWARE


def _is_painted_on(path: Path) -> bool:
    """Some editors keep a picture's text, so only its pixels can tell."""
    try:
        if path.suffix == ".tif":
            with tifffile.TiffFile(path) as tiff:
                seal = tiff.pages.first.description
                return bool(seal) and seals.pixels_digest(tiff.asarray()) not in seal
        with PngImagePlugin.PngImageFile(path) as picture:
            seal = str(picture.info.get(seals.KEY, ""))
            return bool(seal) and seals.pixels_digest(np.asarray(picture)) not in seal
    except (OSError, SyntaxError, ValueError, RuntimeError):  # Nothing that can be read is lost.
        return False


def _not_a_result(path: Path) -> UserError:
    return UserError(
        f"{path} exists and is not an earlier prediction, or has been edited. "
        "Move it, or choose another --out."
    )


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every link to a file and every spelling of its path; None if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _source_key(source: Path, folder: Path) -> str:
    # Relative, so that a project can move as a whole; hashed, since masks get passed on.
    route = str(source.parent.resolve() / source.name)
    with suppress(ValueError):  # Windows has no relative path from one drive to another.
        route = os.path.relpath(route, folder.resolve())
    return hashlib.sha256(os.fsencode(route)).hexdigest()[:16]


def _fingerprint(path: Path) -> str | None:
    """A hash of all of a file that users edit. Of others, which may be gigabytes, of its length and ends."""
    try:
        with path.open("rb") as file:
            if path.suffix.endswith("json"):
                return hashlib.file_digest(file, "sha256").hexdigest()[:16]
            start, length = file.read(FINGERPRINT_BYTES), file.seek(0, os.SEEK_END)
            file.seek(max(0, length - FINGERPRINT_BYTES))
            return hashlib.sha256(b"%d" % length + start + file.read()).hexdigest()[:16]
    except OSError:
        return None


def _png_text(path: Path) -> dict[Any, Any]:
    try:
        # Opened directly, since only the header is read and Pillow's size limit is beside the point.
        with PngImagePlugin.PngImageFile(path) as picture:
            return picture.info
    except (OSError, SyntaxError, ValueError):
        return {}
