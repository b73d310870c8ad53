"""The files that prediction writes for one image."""

import base64
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from segcli import console
from segcli.data import (
    IGNORE,
    METRES,
    SOFTWARE,
    DataSpec,
    Georeference,
    PixelSize,
    class_names,
    georeference,
    seals,
    stated_in_tiff,
    world_file,
)
from segcli.display import overlay, write_number
from segcli.errors import UserError
from segcli.files import atomic_write, write_failure
from segcli.objects import Finder, ObjectRules, Objects, annotations, find_objects
from segcli.objects.measuring import measure
from segcli.objects.runs import Runs
from segcli.prediction.answers import Answer, answer, no_data_value
from segcli.prediction.collected import ImageResult
from segcli.prediction.destination import Destination
from segcli.prediction.geotiff import Tag, read_georeference, turned_error, write_geotiff, write_numbers
from segcli.prediction.inputs import Input
from segcli.prediction.manifest import file_hash, source_key
from segcli.prediction.regions import Region, relative, split_evenly, with_context
from segcli.prediction.segmenter import Segmenter

PIXELS_AT_ONCE = 1 << 21
# An outline gets a pixel of width for so many of the image's side, to show when all of it fills a screen.
SIDE_PER_OUTLINE = 1000
NUMBER_SIZE = 10


def require_writable(folder: Path) -> None:
    """Make the folder, and fail now rather than after the work if it takes no files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise write_failure(folder, error) from error


class _Drafts(ExitStack):
    """Temporary files by kind, which take their places at the end of the block, the latest first."""

    def __init__(self, wanted: dict[str, Path] | None = None) -> None:
        super().__init__()
        self.wanted, self.made = wanted or {}, dict[str, Path]()

    def path(self, kind: str) -> Path:
        self.made[kind] = self.enter_context(atomic_write(self.wanted[kind]))
        return self.made[kind]


@dataclass(frozen=True)
class Writer:
    segmenter: Segmenter
    destination: Destination
    rules: ObjectRules
    for_labelling: bool = False
    """LabelMe's outlines then lose specks and most of their points, and expect the image beside them."""

    def write(self, image: Input, source: Path, name: str) -> ImageResult:
        """Predict one image or frame. None of its files is replaced until all are written."""
        return self.predict(image, source, name)()

    def predict(self, image: Input, source: Path, name: str) -> Callable[[], ImageResult]:
        """Run the network. The function that it returns does the rest, on any thread, and must be called."""
        paths, finder = self.destination.paths(source, name), None
        if self.destination.needs_objects or self.rules.change_the_mask:
            measuring = not self.destination.extras.isdisjoint(("objects", "geojson"))
            finder = replace(self.rules.finder(source, measuring), drop_specks=self.for_labelling)
        with _Drafts(paths) as drafts:
            array_path = drafts.path("probabilities") if "probabilities" in paths else None
            found = self._predict(image, "confidence" in paths or self.destination.needs_objects, array_path)
            unfinished = drafts.pop_all()

        def finish() -> ImageResult:
            with drafts:
                drafts.push(unfinished)
                return self._finish(image, source, name, found, finder, drafts)

        return finish

    def _predict(self, image: Input, with_confidence: bool, array_path: Path | None) -> Answer:
        """The probabilities go straight to `array_path`."""
        if array_path is None:
            return answer(self.segmenter, image, with_confidence)
        with array_path.open("wb") as file:
            stream = _ArrayFile(file, (len(self.segmenter.spec.classes), *image.array.shape[1:]))
            return answer(self.segmenter, image, with_confidence, stream.write)

    def _finish(
        self, image: Input, source: Path, name: str, found: Answer, finder: Finder | None, drafts: "_Drafts"
    ) -> ImageResult:
        spec, destination, paths = self.segmenter.spec, self.destination, drafts.wanted
        tags = _place_on_the_map(image, source, paths)
        if image.no_data is not None and image.no_data.all():
            console.warn(f"{source} is transparent or without data throughout, so its mask is empty.")
        objects = find_objects(found.mask, spec, finder, found.object_maps) if finder else None
        mask = objects.mask if objects and (self.rules.change_the_mask or self.for_labelling) else found.mask
        pixel = finder.pixel if finder else PixelSize()
        annotated = None
        if objects and destination.needs_objects:
            measured = measure(objects, spec, pixel, found.confidence, image.bands)
            annotated = annotations.Annotated(mask.shape, spec, measured, image.transparent)
            self._write_outlines(annotated, image, source, name, drafts)
            if "objects" in paths:
                write_numbers(drafts.path("objects"), objects.numbers, mask, pixel, tags)

        no_data, seal = None if image.no_data is None else no_data_value(spec), _seal(mask, spec)
        save = partial(_save_png, dpi=self._dpi(source), compress_level=1)
        if "world" in paths:
            shutil.copyfile(world_file(str(source)) or "", drafts.path("world"))
        if "geotiff" in paths:
            write_geotiff(drafts.path("geotiff"), mask, spec.colors, tags, no_data, seal)
        if found.confidence is not None and "confidence" in paths:
            clear = None if no_data is None else 0
            save(drafts.path("confidence"), Image.fromarray(found.confidence), transparency=clear)
        if "overlays" in paths:
            save(
                drafts.path("overlays"),
                _overlay_picture(image, objects.mask if objects else mask, objects, spec),
            )
        picture = _mask_picture(mask, spec.colors)
        save(drafts.path("mask"), picture, seal, transparency=no_data, compress_level=6)

        # Somebody may have saved a correction since the run began.
        destination.refuse_edits(source, name)
        key = source_key(source, destination.folder)
        for kind, draft in drafts.made.items():
            destination.manifest.add(destination.key(paths[kind]), file_hash(draft) or "", key)
        destination.manifest.save()
        # The old extras go, then the mask arrives, then the new extras. A stop in between may leave
        # a file missing, but none beside a mask that it does not belong to.
        for kind in paths.keys() - {"mask"}:
            paths[kind].unlink(missing_ok=True)
        pixels = _class_pixels(mask, len(spec.classes))
        return ImageResult(source, image.frame, name, pixels, annotated, pixel, [*paths.values()])

    def _write_outlines(
        self, annotated: annotations.Annotated, image: Input, source: Path, name: str, drafts: "_Drafts"
    ) -> None:
        if "labelme" in drafts.wanted:
            route = Path(name + (".png" if image.frame else source.suffix))
            if not (image.frame or self.for_labelling):
                route = source.parent.resolve() / source.name
                with suppress(ValueError):  # Windows has no relative path from one drive to another.
                    route = Path(os.path.relpath(route, drafts.wanted["labelme"].parent.resolve()))
            document = annotations.labelme(annotated, route.as_posix(), self.for_labelling)
            if image.frame:  # LabelMe opens no stacks or videos.
                document["imageData"] = _embedded(image.bands)
            drafts.path("labelme").write_text(json.dumps(document), encoding="ascii")
        if "geojson" in drafts.wanted:
            document = annotations.geojson(annotated, _place(image, source))
            drafts.path("geojson").write_text(json.dumps(document), encoding="ascii")
        if "imagej" in drafts.wanted:
            from segcli.objects.imagej import write_rois

            write_rois(drafts.path("imagej"), annotated)

    def _dpi(self, source: Path) -> tuple[float, float] | None:
        """The calibration, if a PNG can hold it: as whole pixels per metre."""
        try:
            pixel = self.rules.pixel_size or stated_in_tiff(source)
        except UserError:  # Only measuring needs it, and has refused it by now.
            return None
        width, height = (side * METRES.get(pixel.unit, 0) for side in (pixel.width, pixel.height))
        fits = 1e-9 <= min(width, height) <= max(width, height) <= 1e-2
        return (METRES["in"] / width, METRES["in"] / height) if fits else None


def _place_on_the_map(image: Input, source: Path, paths: dict[str, Path]) -> list[Tag]:
    """The GeoTIFF tags for its results. Files that cannot be placed leave `paths`."""
    if image.turned and "world" in paths:
        del paths["world"]
        console.warn(f"{source} is stored turned, so its world file does not fit its mask, and is left out.")
    needed = "geotiff" in paths or ("objects" in paths and not image.turned)
    tags = read_georeference(source, image.turned) if needed else []
    if not tags and "geotiff" in paths:
        del paths["geotiff"]
        console.warn(f"{source} has no GeoTIFF tags or world file, so its mask is written as a PNG only.")
    return tags


def _embedded(bands: np.ndarray) -> str | None:
    """The frame as a PNG in base 64, where that holds its values."""
    import imagecodecs

    fits = bands.dtype in (np.uint8, np.uint16) and bands.shape[2] in (1, 3)
    return base64.b64encode(imagecodecs.png_encode(np.ascontiguousarray(bands))).decode() if fits else None


def _place(image: Input, source: Path) -> Georeference | None:
    place = georeference(str(source))
    if place is not None and image.turned:
        raise turned_error(source)
    if place is not None and not place.crs:
        console.warn(f"{source} names no coordinate system, so assign one to its GeoJSON in your GIS.")
    return place


def _class_pixels(mask: NDArray[Any], classes: int) -> list[int]:
    parts = np.array_split(mask.ravel(), 1 + mask.size // PIXELS_AT_ONCE)
    return np.sum([np.bincount(part, minlength=classes)[:classes] for part in parts], 0).tolist()


class _ArrayFile:
    """A float32 .npy file, filled region by region. A memory map would crash on a full disk."""

    def __init__(self, file: BinaryIO, shape: tuple[int, ...]) -> None:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        self._file, self._shape, self._start = file, shape, file.tell()

    def write(self, region: Region, values: np.ndarray) -> None:
        _, height, width = self._shape
        rows, columns = region
        for index, plane in enumerate(np.ascontiguousarray(values, dtype="<f4")):
            runs = plane.reshape(1, -1) if plane.shape[1] == width else plane
            for row, run in enumerate(runs, rows.start):
                self._file.seek(self._start + 4 * ((index * height + row) * width + columns.start))
                self._file.write(run.data)


def _seal(mask: NDArray[Any], spec: DataSpec) -> str:
    own_values = all(spec.labels.class_of(index) == index for index in range(len(spec.classes)))
    return json.dumps(seals.stamp(seals.pixels_digest(mask), class_names(spec)) | {"own_values": own_values})


def _mask_picture(indices: NDArray[Any], colors: Sequence[Sequence[int]]) -> Image.Image:
    """A palette picture, or 16-bit grey for more classes than a palette holds."""
    picture = Image.fromarray(indices)
    if indices.dtype == np.uint8:
        # A short palette would make Pillow pack the indices into fewer than 8 bits.
        picture.putpalette(bytes(value for color in colors for value in color).ljust(768, b"\0"))
    return picture


def _overlay_picture(
    image: Input, mask: NDArray[Any], objects: Objects | None, spec: DataSpec
) -> Image.Image:
    height, width = mask.shape
    picture, outline = Image.new("RGB", (width, height)), max(1, max(height, width) // SIDE_PER_OUTLINE)
    for rows in split_evenly(slice(0, height), PIXELS_AT_ONCE // width):
        seen = with_context(rows, height, outline, 1)
        classes = np.where(mask[seen] < len(spec.classes), mask[seen].astype(np.int32), IGNORE)
        numbers, kept = objects and objects.numbers[seen], relative(rows, seen)
        strip = overlay(image.array[:, seen], classes, spec, outline=outline, numbers=numbers)
        picture.paste(strip.crop((0, kept.start, width, kept.stop)), (0, rows.start))
    if objects:
        runs = Runs.of(objects.numbers)
        # Unlike its centre, an object's middle run always lies on it.
        for number, run in enumerate((runs.starts[:-1] + runs.starts[1:]) // 2, 1):
            x = (runs.left[run] + runs.right[run]) / 2
            write_number(picture, number, x, runs.row[run] + 0.5, NUMBER_SIZE * min(outline, 2))
    if image.no_data is not None:
        picture.putalpha(Image.fromarray(~image.no_data))
    return picture


def _save_png(path: Path, picture: Image.Image, seal: str = "", **options: Any) -> None:
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("Software", SOFTWARE)
    if seal:
        chunks.add_text(seals.KEY, seal)
    picture.save(
        path, "png", pnginfo=chunks, **{key: value for key, value in options.items() if value is not None}
    )
