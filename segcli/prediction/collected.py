"""The files that hold all images of one call. They grow on disk, and take their place at the end."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from segcli.console import printable
from segcli.data import CLASSES_HEADER, DataSpec, PixelSize, background_of, class_names
from segcli.files import atomic_write
from segcli.objects.annotations import Annotated, CocoText
from segcli.objects.measuring import FIELDS
from segcli.prediction.tables import Row, csv_text

AREAS, OBJECTS, SUMMARY = "areas/areas.csv", "objects/objects.csv", "objects/summary.csv"
COCO, LABELME_CLASSES, GEOJSON_CLASSES = (
    "coco/annotations.json",
    "labelme/classes.yaml",
    "geojson/classes.yaml",
)
# How each file starts, which also shows that segcli wrote it. Its folder has the name of its option.
STARTS = {
    AREAS: csv_text([("image", "mask", "class", "pixels", "share")]),
    OBJECTS: csv_text([("image", *FIELDS, "frame")]),
    SUMMARY: csv_text(
        [("image", "class", "count", "area", "unit", "share", "mean_area", "largest_area", "frame")]
    ),
    COCO: CocoText.START,
    LABELME_CLASSES: CLASSES_HEADER,
    GEOJSON_CLASSES: CLASSES_HEADER,
}


@dataclass(frozen=True)
class ImageResult:
    source: Path
    frame: int | None
    mask_name: str
    pixels: list[int]
    """Of each class."""
    annotated: Annotated
    pixel_size: PixelSize
    files: list[Path]


def is_collected(folder: Path, name: str) -> bool:
    start = STARTS[name].encode()
    try:
        with (folder / name).open("rb") as file:
            if name != COCO:
                return file.read(len(start)) == start
            content = file.read()
    except OSError:
        return False
    return content.endswith(_seal(content[: content.rfind(b",")]).encode())


def _seal(content: bytes) -> str:
    """The end of a COCO file, by which an edit shows."""
    return f',\n"sha256": "{hashlib.sha256(content).hexdigest()}"}}\n'


class Collector(ExitStack):
    """Nothing is written if no image is added, or if the block fails."""

    def __init__(self, folder: Path, names: Iterable[str], spec: DataSpec) -> None:
        super().__init__()
        self._folder, self._names, self._spec, self._coco = folder, list(names), spec, CocoText(spec)
        self._files: dict[str, IO[str]] = {}

    def add(self, image: ImageResult) -> None:
        for name in self._names:
            if name not in self._files:
                draft = self.enter_context(atomic_write(self._folder / name))
                self._files[name] = self.enter_context(draft.open("w", encoding="utf-8", newline=""))
                self._files[name].write(STARTS[name])
            if name == COCO:
                self._files[name].writelines(self._coco.add(image.annotated))
            elif rows := {AREAS: self._areas, OBJECTS: self._objects, SUMMARY: self._summary}.get(name):
                self._files[name].write(csv_text(rows(image)))

    def finish(self) -> list[Path]:
        names = map(printable, class_names(self._spec))
        classes = "names:\n" + "".join(f"- {json.dumps(name, ensure_ascii=False)}\n" for name in names)
        ends = {COCO: self._coco.end(), LABELME_CLASSES: classes, GEOJSON_CLASSES: classes}
        for name, file in self._files.items():
            file.write(ends.get(name, ""))
            if name == COCO:
                file.flush()
                file.write(_seal(Path(file.name).read_bytes()))
        return [self._folder / name for name in self._files]

    def _areas(self, image: ImageResult) -> Iterator[Row]:
        for name, count in zip(self._spec.classes, image.pixels, strict=True):
            yield str(image.source), image.mask_name, name, count, _share(count, image)

    def _objects(self, image: ImageResult) -> Iterator[Row]:
        for found in image.annotated.classes:
            for record in found.records():
                yield str(image.source), *record.values(), image.frame or ""

    def _summary(self, image: ImageResult) -> Iterator[Row]:
        sizes = {found.index: found.columns["pixels"] for found in image.annotated.classes}
        area, unit, background = image.pixel_size.area, image.pixel_size.unit, background_of(self._spec)
        for index, name in enumerate(self._spec.classes):
            if index != background:
                pixels = sizes.get(index, np.zeros(0, int))
                total = int(pixels.sum())
                typical: Row = (total / len(pixels) * area, int(pixels.max()) * area) if total else ("", "")
                amounts = len(pixels), total * area, unit, _share(total, image), *typical
                yield str(image.source), name, *amounts, image.frame or ""


def _share(pixels: int, image: ImageResult) -> float:
    return pixels / (sum(image.pixels) or float("nan"))
