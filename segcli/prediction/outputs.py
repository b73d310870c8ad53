"""The files that prediction writes for one image."""

import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from torch import Tensor

from segcli import console
from segcli.data import DataSpec, overlay
from segcli.files import atomic_write, write_failure
from segcli.prediction.geotiff import read_georeference, write_geotiff
from segcli.prediction.inputs import read_input
from segcli.prediction.regions import Region, split_evenly
from segcli.prediction.segmenter import Segmenter

# The extra files, by the sub-folder that each goes in.
EXTRA_SUFFIXES = {"overlays": ".png", "confidence": ".png", "probabilities": ".npy", "geotiff": ".tif"}
SOFTWARE = "segcli"
PIXELS_AT_ONCE = 1 << 21


@dataclass(frozen=True)
class Destination:
    """The output folder, and which of the extra files are wanted."""

    folder: Path
    extras: frozenset[str] = frozenset()
    areas: bool = False

    @property
    def areas_path(self) -> Path:
        return self.folder / "areas" / "areas.csv"

    def paths(self, name: str) -> dict[str, Path]:
        extras = {kind: self.folder / kind / (name + EXTRA_SUFFIXES[kind]) for kind in self.extras}
        return {"mask": self.folder / f"{name}.png", **extras}

    def holds(self, path: Path) -> bool:
        """Whether `path` is the result of an earlier prediction into this folder."""
        parent, folder = path.parent.resolve(), self.folder.resolve()
        if parent.parent == folder and parent.name in EXTRA_SUFFIXES:
            return is_predicted_mask(folder / f"{path.stem}.png")
        return parent == folder and is_predicted_mask(path)


def require_writable(folder: Path) -> None:
    """Make the folder, and fail now rather than after the work if it takes no files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise write_failure(folder, error) from error


def is_predicted_mask(path: Path) -> bool:
    return _png_text(path).get("Software") == SOFTWARE


def is_mask_of(source: Path, mask: Path) -> bool:
    """Whether `mask` was predicted from the file at `source`, rather than from one with the same stem."""
    return _png_text(mask).get("Source") == _source_key(source, mask)


def _source_key(source: Path, mask: Path) -> str:
    # Relative, so that a project can move as a whole; hashed, since masks get passed on.
    route = os.path.relpath(source.parent.resolve() / source.name, mask.parent.resolve())
    return hashlib.sha256(os.fsencode(route)).hexdigest()[:16]


def _png_text(path: Path) -> dict[Any, Any]:
    try:
        # Opened directly, since only the header is read and Pillow's size limit is beside the point.
        with PngImagePlugin.PngImageFile(path) as picture:
            return picture.info
    except (OSError, SyntaxError, ValueError):
        return {}


def write_outputs(segmenter: Segmenter, source: Path, paths: dict[str, Path]) -> Tensor:
    """Predict one image, write each file in `paths`, and return the mask."""
    spec = segmenter.spec
    image = read_input(source, spec)
    tags = read_georeference(source, spec.exif) if "geotiff" in paths else []
    mask = segmenter.empty_mask(image)
    confidence = torch.empty(mask.shape, dtype=torch.uint8) if "confidence" in paths else None
    with ExitStack() as stack:
        stream = None
        if "probabilities" in paths:
            file = stack.enter_context(stack.enter_context(atomic_write(paths["probabilities"])).open("wb"))
            stream = _ArrayFile(file, (len(spec.classes), mask.shape[0], mask.shape[1]))
        for block in segmenter.blocks(image):
            mask[block.region] = block.labels()
            if confidence is None and stream is None:
                continue
            probabilities = block.logits.softmax(0)
            if confidence is not None:
                confidence[block.region] = probabilities.amax(0).mul_(255).round_()
            if stream is not None:
                stream.write(block.region, probabilities.cpu())

    indices = mask.numpy() if mask.dtype == torch.uint8 else mask.numpy().astype(np.uint16)
    key = _source_key(source, paths["mask"])
    _save_png(paths["mask"], _mask_picture(indices, spec.colors), key)
    if confidence is not None:
        _save_png(paths["confidence"], Image.fromarray(confidence.numpy()), key, compress_level=1)
    if "overlays" in paths:
        _save_png(paths["overlays"], _overlay_picture(image, mask, spec), key, compress_level=1)
    if "geotiff" in paths:
        if tags:
            write_geotiff(paths["geotiff"], indices, spec.colors, tags)
        else:
            console.warn(f"{source} has no GeoTIFF tags, so its mask is written as a PNG only.")
    return mask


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


def _mask_picture(indices: NDArray[Any], colors: Sequence[Sequence[int]]) -> Image.Image:
    """A palette picture, or 16-bit grey for more classes than a palette holds."""
    picture = Image.fromarray(indices)
    if indices.dtype == np.uint8:
        # A short palette would make Pillow pack the indices into fewer than 8 bits.
        picture.putpalette(bytes(value for color in colors for value in color).ljust(768, b"\0"))
    return picture


def _overlay_picture(image: Tensor, mask: Tensor, spec: DataSpec) -> Image.Image:
    height, width = mask.shape
    picture = Image.new("RGB", (width, height))
    for rows in split_evenly(slice(0, height), PIXELS_AT_ONCE // width):
        picture.paste(overlay(image[:, rows], mask[rows], spec), (0, rows.start))
    return picture


def _save_png(path: Path, picture: Image.Image, source_key: str, **options: int) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text("Software", SOFTWARE)
    text.add_text("Source", source_key)
    with atomic_write(path) as temporary:
        picture.save(temporary, "png", pnginfo=text, **options)
