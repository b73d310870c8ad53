"""The files that prediction writes for one image."""

import json
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from torch import Tensor

from segcli import console
from segcli.data import (
    IGNORE,
    METRES,
    DataSpec,
    Georeference,
    PixelSize,
    class_names,
    georeference,
    seals,
    stated_in_tiff,
    world_file,
)
from segcli.display import overlay
from segcli.errors import UserError
from segcli.files import atomic_write, write_failure
from segcli.objects import ObjectRules, annotations
from segcli.objects.measuring import survey
from segcli.prediction.answers import answer, no_data_value
from segcli.prediction.collected import ImageResult
from segcli.prediction.destination import Destination
from segcli.prediction.geotiff import read_georeference, turned_error, write_geotiff
from segcli.prediction.inputs import Input
from segcli.prediction.regions import Region, relative, split_evenly, with_context
from segcli.prediction.segmenter import Segmenter

PIXELS_AT_ONCE = 1 << 21
# An outline gets a pixel of width for so many of the image's side, to show when all of it fills a screen.
SIDE_PER_OUTLINE = 1000


def require_writable(folder: Path) -> None:
    """Make the folder, and fail now rather than after the work if it takes no files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise write_failure(folder, error) from error


@dataclass(frozen=True)
class Writer:
    segmenter: Segmenter
    destination: Destination
    rules: ObjectRules

    def write(self, image: Input, source: Path, name: str) -> ImageResult:
        """Predict one image or frame. None of its files is replaced until all are written."""
        spec, paths = self.segmenter.spec, self.destination.paths(source, name)
        if image.turned and "world" in paths:
            console.warn(
                f"{source} is stored turned, so its world file does not fit its mask, and is left out."
            )
            del paths["world"]
        if image.no_data is not None and image.no_data.all():
            console.warn(f"{source} is transparent or without data throughout, so its mask is empty.")
        place = _place(image, source) if "geojson" in paths else None
        tags = read_georeference(source, image.turned) if "geotiff" in paths else []
        if "geotiff" in paths and not tags:
            console.warn(f"{source} has no GeoTIFF tags or world file, so its mask is written as a PNG only.")
            del paths["geotiff"]
        measuring = not self.destination.extras.isdisjoint(("objects", "geojson"))
        finder = self.rules.finder(source, measuring) if self.destination.needs_objects else None

        with ExitStack() as stack:
            drafts: dict[str, Path] = {}

            def draft(kind: str) -> Path:
                drafts[kind] = stack.enter_context(atomic_write(paths[kind]))
                return drafts[kind]

            array_path = draft("probabilities") if "probabilities" in paths else None
            mask, confidence = self._predict(image, "confidence" in paths or finder is not None, array_path)
            no_data = None if image.no_data is None else no_data_value(spec)
            found = survey(mask, confidence, spec, finder) if finder else []
            file_name = name + (".png" if image.frame else source.suffix)
            annotated = annotations.Annotated(file_name, mask.shape, spec, found, image.transparent)
            if "labelme" in paths:
                draft("labelme").write_text(json.dumps(annotations.labelme(annotated)), encoding="ascii")
            if "geojson" in paths:
                draft("geojson").write_text(
                    json.dumps(annotations.geojson(annotated, place)), encoding="ascii"
                )
            seal = _seal(mask, spec)
            if "world" in paths:
                shutil.copyfile(world_file(str(source)) or "", draft("world"))
            if tags:
                write_geotiff(draft("geotiff"), mask, spec.colors, tags, no_data, seal)
            text, dpi = self.destination.signature(source, name, drafts), self._dpi(source)
            if confidence is not None and "confidence" in paths:
                picture, clear = Image.fromarray(confidence), None if no_data is None else 0
                _save_png(draft("confidence"), picture, text, dpi=dpi, transparency=clear, compress_level=1)
            if "overlays" in paths:
                _save_png(
                    draft("overlays"), _overlay_picture(image, mask, spec), text, dpi=dpi, compress_level=1
                )
            _save_png(
                draft("mask"),
                _mask_picture(mask, spec.colors),
                text | {seals.KEY: seal},
                dpi=dpi,
                transparency=no_data,
            )
            # Somebody may have saved a correction since the run began.
            self.destination.refuse_edits(source, name)
            # The old extras go, then the mask arrives, then the new extras. A stop in between may leave
            # a file missing, but none beside a mask that it does not belong to.
            for kind in paths.keys() - {"mask"}:
                paths[kind].unlink(missing_ok=True)
        pixels, pixel = _class_pixels(mask, len(spec.classes)), finder.pixel if finder else PixelSize()
        return ImageResult(
            source, image.frame, paths["mask"].name, pixels, annotated, pixel, [*paths.values()]
        )

    def _predict(
        self, image: Input, with_confidence: bool, array_path: Path | None
    ) -> tuple[NDArray[Any], NDArray[np.uint8] | None]:
        """The mask as files hold it, and its confidence. The probabilities go straight to `array_path`."""
        with ExitStack() as stack:
            stream = None
            if array_path is not None:
                shape = (len(self.segmenter.spec.classes), image.pixels.shape[1], image.pixels.shape[2])
                stream = _ArrayFile(stack.enter_context(array_path.open("wb")), shape)
            mask, confidence = answer(
                self.segmenter, image, with_confidence, stream.write if stream else None
            )
        return mask if mask.dtype == np.uint8 else mask.astype(np.uint16), confidence

    def _dpi(self, source: Path) -> tuple[float, float] | None:
        """The calibration, if a PNG can hold it: as whole pixels per metre."""
        try:
            pixel = self.rules.pixel_size or stated_in_tiff(source)
        except UserError:  # Only measuring needs it, and has refused it by now.
            return None
        width, height = (side * METRES.get(pixel.unit, 0) for side in (pixel.width, pixel.height))
        fits = 1e-9 <= min(width, height) <= max(width, height) <= 1e-2
        return (METRES["in"] / width, METRES["in"] / height) if fits else None


def _place(image: Input, source: Path) -> Georeference | None:
    place = georeference(str(source))
    if place is not None and image.turned:
        raise turned_error(source)
    if place is not None and not place.epsg:
        console.warn(f"{source} names no EPSG system, so assign the image's own to its GeoJSON in your GIS.")
    return place


def _class_pixels(mask: NDArray[Any], classes: int) -> list[int]:
    parts = np.array_split(mask.ravel(), 1 + mask.size // PIXELS_AT_ONCE)
    return np.sum([np.bincount(part, minlength=classes)[:classes] for part in parts], 0).tolist()


class _ArrayFile:
    """A float32 .npy file, filled region by region. A memory map would crash on a full disk."""

    def __init__(self, file: BinaryIO, shape: tuple[int, int, int]) -> None:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        self._file, self._shape, self._start = file, shape, file.tell()

    def write(self, region: Region, values: Tensor) -> None:
        _, height, width = self._shape
        rows, columns = region
        for index, plane in enumerate(np.ascontiguousarray(values.numpy(), dtype="<f4")):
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


def _overlay_picture(image: Input, mask: NDArray[Any], spec: DataSpec) -> Image.Image:
    height, width = mask.shape
    picture, outline = Image.new("RGB", (width, height)), max(1, max(height, width) // SIDE_PER_OUTLINE)
    for rows in split_evenly(slice(0, height), PIXELS_AT_ONCE // width):
        seen = with_context(rows, height, outline, 1)
        classes = np.where(mask[seen] < len(spec.classes), mask[seen].astype(np.int32), IGNORE)
        strip, kept = overlay(image.pixels[:, seen], classes, spec, outline=outline), relative(rows, seen)
        picture.paste(strip.crop((0, kept.start, width, kept.stop)), (0, rows.start))
    if image.no_data is not None:
        picture.putalpha(Image.fromarray(~image.no_data))
    return picture


def _save_png(path: Path, picture: Image.Image, text: Mapping[str, str], **options: Any) -> None:
    chunks = PngImagePlugin.PngInfo()
    for key, value in text.items():
        chunks.add_text(key, value)
    picture.save(
        path, "png", pnginfo=chunks, **{key: value for key, value in options.items() if value is not None}
    )
