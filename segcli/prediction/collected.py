"""The files that hold all of a folder's images. A run replaces its own images' parts, and keeps the rest."""

import csv
import json
import pickle
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from segcli.console import printable
from segcli.data import CLASSES_HEADER, DataSpec, PixelSize, background_of, class_names
from segcli.errors import UserError
from segcli.files import atomic_write
from segcli.objects import annotations
from segcli.objects.measuring import FIELDS
from segcli.prediction import released
from segcli.prediction.coco_file import CocoFile
from segcli.prediction.destination import Destination, not_a_result
from segcli.prediction.manifest import file_hash, source_key
from segcli.prediction.tables import Table, as_text, cell

# Each one's folder has the name of its option.
MERGED = AREAS, OBJECTS, SUMMARY, COCO = (
    "areas/areas.csv",
    "objects/objects.csv",
    "objects/summary.csv",
    "coco/annotations.json",
)
CLASS_LISTS = ("labelme/classes.yaml", "geojson/classes.yaml")


@dataclass(frozen=True)
class ImageResult:
    source: Path
    frame: int | None
    name: str
    pixels: list[int]
    """Of each class."""
    annotated: annotations.Annotated | None
    pixel_size: PixelSize
    files: list[Path]


class Collector(ExitStack):
    """The new parts wait on disk, since a video's would not fit in memory."""

    def __init__(self, destination: Destination, spec: DataSpec) -> None:
        super().__init__()
        self._folder, self._manifest, self._spec = destination.folder, destination.manifest, spec
        self._merged, self._class_lists = (
            [file for file in files if file.partition("/")[0] in destination.extras]
            for files in (MERGED, CLASS_LISTS)
        )
        if not self._manifest.path.exists():
            self._adopt_released_files()
        self._waiting: dict[str, IO[bytes]] = {}
        self._columns: dict[str, dict[str, None]] = defaultdict(dict)
        self._added: list[tuple[Path, str, int | None]] = []
        self._hashes = {file: self._open(file).hashes() for file in self._merged}
        # The same file may have been typed in another way before.
        self._earlier_labels = defaultdict(list)
        for key, source in self._manifest.sources.items():
            file, _, label = key.partition("\n")
            self._earlier_labels[file, source].append(label)
        self._refuse_edited_class_lists()

    def refuse_edits(self, source: Path, name: str, frame: int | None = None) -> None:
        for file in self._merged:
            self._replaced(file, source, name, frame)

    def add(self, image: ImageResult) -> None:
        for file in self._merged:
            part: Any = {AREAS: self._areas, OBJECTS: _objects, SUMMARY: self._summary, COCO: _coco}[file](
                image
            )
            if file != COCO:
                part = {column: [*map(cell, values)] for column, values in part.items()}
                self._columns[file] |= dict.fromkeys(part)
            if file not in self._waiting:
                self._waiting[file] = self.enter_context(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
            pickle.dump((_label(file, image.source, image.name, image.frame), part), self._waiting[file])
        self._added.append((image.source, image.name, image.frame))

    def finish(self) -> list[Path]:
        """Merge the added images into the files as they are by now."""
        if not self._added:
            return []
        self._refuse_edited_class_lists()
        with ExitStack() as stack:
            drafts = {
                file: stack.enter_context(atomic_write(self._folder / file))
                for file in self._merged + self._class_lists
            }
            for file in self._merged:
                self._merge(file, drafts[file])
            for file in self._class_lists:
                names = (json.dumps(printable(name), ensure_ascii=False) for name in class_names(self._spec))
                text = CLASSES_HEADER + "names:\n" + "".join(f"- {name}\n" for name in names)
                drafts[file].write_bytes(text.encode())
                self._manifest.add(file, file_hash(drafts[file]) or "", "")
            self._manifest.save()
        return [self._folder / file for file in drafts]

    def _merge(self, file: str, draft: Path) -> None:
        document = self._open(file)
        self._hashes[file] = document.hashes()
        for added in self._added:
            for label in self._replaced(file, *added):
                document.parts.pop(label, None)
        self._waiting[file].seek(0)
        parts: Iterator[Any] = (pickle.load(self._waiting[file]) for _ in self._added)
        layout: Any = self._spec if file == COCO else list(self._columns[file])
        with draft.open("w", encoding="utf-8", newline="") as text:
            written = document.write(text, layout, parts)
            for (label, part_hash), (source, _, frame) in zip(written, self._added, strict=True):
                self._manifest.add(f"{file}\n{label}", part_hash, self._source(source, frame))

    def _replaced(self, file: str, source: Path, name: str, frame: int | None) -> set[str]:
        """The labels of the image's earlier parts, which must be as segcli wrote them."""
        earlier = self._earlier_labels[file, self._source(source, frame)]
        labels = self._hashes[file].keys() & {_label(file, source, name, frame), *earlier}
        if not all(self._manifest.has(f"{file}\n{label}", self._hashes[file][label]) for label in labels):
            raise UserError(
                f"What {self._folder / file} says of {source} has been edited, and would be replaced. "
                "Predict only new images, move that file, or choose another --out."
            )
        return labels

    def _source(self, source: Path, frame: int | None) -> str:
        return f"{source_key(source, self._folder)}#{frame or ''}"

    def _open(self, file: str) -> Table | CocoFile:
        path = self._folder / file
        try:
            if file == COCO:
                return CocoFile(path)
            return Table(path, ["mask"] if file == AREAS else ["image", "frame"])
        except (OSError, ValueError, KeyError, TypeError, csv.Error):
            raise not_a_result(path) from None

    def _refuse_edited_class_lists(self) -> None:
        for file in self._class_lists:
            if (path := self._folder / file).exists() and not self._manifest.has(file, file_hash(path)):
                raise not_a_result(path)

    def _adopt_released_files(self) -> None:
        for file in (*MERGED, *CLASS_LISTS):
            if (path := self._folder / file).is_file() and released.is_intact_collection(path):
                self._manifest.add(file, file_hash(path) or "", "")
                for label, part_hash in self._open(file).hashes().items() if file in MERGED else ():
                    image, _, frame = label.rpartition("#")
                    source = f"{source_key(Path(image), self._folder)}#{frame}"
                    self._manifest.add(f"{file}\n{label}", part_hash, source)

    def _areas(self, image: ImageResult) -> dict[str, Any]:
        count, shares = len(image.pixels), [_share(pixels, image) for pixels in image.pixels]
        files = {"image": [str(image.source)] * count, "mask": [f"{image.name}.png"] * count}
        return files | {"class": self._spec.classes, "pixels": image.pixels, "share": shares}

    def _summary(self, image: ImageResult) -> dict[str, Any]:
        assert image.annotated is not None
        found, pixel, background = image.annotated.measured, image.pixel_size, background_of(self._spec)
        names = {index: name for index, name in enumerate(self._spec.classes) if index != background}
        sizes = [found.columns["pixels"][found.classes == index].tolist() for index in names]
        return {
            "image": [str(image.source)] * len(names),
            "class": names.values(),
            "count": map(len, sizes),
            "area": [sum(each) * pixel.area for each in sizes],
            "unit": [pixel.unit] * len(names),
            "share": [_share(sum(each), image) for each in sizes],
            "mean_area": [sum(each) / len(each) * pixel.area if each else "" for each in sizes],
            "largest_area": [max(each) * pixel.area if each else "" for each in sizes],
            "frame": [image.frame or ""] * len(names),
        }


def _objects(image: ImageResult) -> dict[str, Any]:
    assert image.annotated is not None
    found = image.annotated.measured
    columns = dict.fromkeys(("image", *FIELDS, "frame")) | {k: v.tolist() for k, v in found.columns.items()}
    return columns | {"image": [str(image.source)] * len(found), "frame": [image.frame or ""] * len(found)}


def _coco(image: ImageResult) -> Any:
    assert image.annotated is not None
    return annotations.coco(image.annotated, _label(COCO, image.source, image.name, image.frame))


def _label(file: str, source: Path, name: str, frame: int | None) -> str:
    """What that file calls the image."""
    if file == COCO:
        return name + (".png" if frame else source.suffix)
    return as_text(f"{name}.png") if file == AREAS else f"{as_text(str(source))}#{frame or ''}"


def _share(pixels: int, image: ImageResult) -> float:
    return pixels / (sum(image.pixels) or float("nan"))
