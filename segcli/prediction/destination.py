"""The output folder: where each result goes, and which files there may be replaced."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tifffile

from segcli.data import SOFTWARE, world_file
from segcli.errors import UserError
from segcli.files import PARTIAL_PREFIX
from segcli.prediction import released
from segcli.prediction.manifest import Manifest, file_hash, source_key

# An image's extra files, by the sub-folder that each goes in.
EXTRA_SUFFIXES = {
    **{"overlays": ".png", "confidence": ".png", "probabilities": ".npy", "geotiff": ".tif"},
    **{"objects": ".tif", "labelme": ".json", "geojson": ".geojson", "imagej": ".zip"},
}
# These lie in the folder itself, since a world file works only beside its picture.
MAIN_SUFFIXES = {"mask": ".png", "world": ".pgw"}
KINDS = (*MAIN_SUFFIXES, *EXTRA_SUFFIXES)


@dataclass(frozen=True)
class Destination:
    """The output folder, and which of its sub-folders are wanted."""

    folder: Path
    extras: frozenset[str] = frozenset()

    @property
    def needs_objects(self) -> bool:
        return not self.extras.isdisjoint(("objects", "labelme", "coco", "geojson", "imagej"))

    @cached_property
    def manifest(self) -> Manifest:
        """Read on first use, which must be within this process's turn."""
        manifest = Manifest(self.folder)
        for mask in () if manifest.sources else self.folder.glob("*.png"):
            for path, source in released.intact_files({kind: self.path(kind, mask.stem) for kind in KINDS}):
                manifest.add(self.key(path), file_hash(path) or "", source)
        return manifest

    def key(self, path: Path) -> str:
        return path.relative_to(self.folder).as_posix()

    def path(self, kind: str, name: str) -> Path:
        if kind in MAIN_SUFFIXES:
            return self.folder / (name + MAIN_SUFFIXES[kind])
        return self.folder / kind / (name + EXTRA_SUFFIXES[kind])

    def paths(self, source: Path, name: str) -> dict[str, Path]:
        wanted = {"mask", *self.extras, *(["world"] if world_file(str(source)) else [])}
        return {kind: self.path(kind, name) for kind in KINDS if kind in wanted}

    def results_besides(self, written: set[Path]) -> list[list[Path]]:
        """The other files here that segcli wrote, folder by folder."""
        found = defaultdict(list)
        for path in sorted({self.folder / key.partition("\n")[0] for key in self.manifest.sources} - written):
            if path.exists():
                found[path.parent].append(path)
        return list(found.values())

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
            if _identity(mask) and self.manifest.sources[self.key(mask)] != source_key(source, self.folder):
                raise UserError(
                    f"{mask} was predicted from another file than {source}. Choose another --out, or delete "
                    "the earlier results. Images that share a stem get their own names within one call."
                )

    def refuse_edits(self, source: Path, name: str) -> None:
        for kind, path in self.paths(source, name).items():
            if _identity(path) and not self.manifest.has(self.key(path), found := file_hash(path)):
                is_copy = kind == "world" and found == file_hash(Path(world_file(str(source)) or ""))
                if not is_copy:
                    raise not_a_result(path)

    def remove_partials(self) -> None:
        """Delete what killed runs have left. Within this process's turn, no other is under way."""
        for folder in ("", "areas", "coco", *EXTRA_SUFFIXES):
            for partial in (self.folder / folder).glob(f"{PARTIAL_PREFIX}{'?' * 8}-{'?' * 12}.*"):
                if partial.suffix not in (".safetensors", ".onnx", ".pt2"):  # `export` takes no turns.
                    partial.unlink()


def is_predicted_mask(path: Path) -> bool:
    """Whether a picture bears segcli's mark, as each does that `predict` writes."""
    if path.suffix == ".tif":
        with suppress(Exception), tifffile.TiffFile(path) as tiff:  # Whoever reads it reports its damage.
            return tiff.pages.first.software == SOFTWARE
    return path.suffix == ".png" and released.png_text(path).get("Software") == SOFTWARE


def not_a_result(path: Path) -> UserError:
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
