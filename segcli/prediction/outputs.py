"""The files that prediction writes for one image."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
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
from segcli.prediction.destination import Destination
from segcli.prediction.geotiff import read_georeference, write_geotiff
from segcli.prediction.inputs import read_input
from segcli.prediction.regions import Region, split_evenly
from segcli.prediction.segmenter import Segmenter

PIXELS_AT_ONCE = 1 << 21


def require_writable(folder: Path) -> None:
    """Make the folder, and fail now rather than after the work if it takes no files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise write_failure(folder, error) from error


def write_outputs(
    segmenter: Segmenter, source: Path, destination: Destination, name: str
) -> tuple[Tensor, list[Path]]:
    """Predict one image. Returns its mask and its files, none of which is replaced until all are written."""
    spec, paths = segmenter.spec, destination.paths(name)
    image = read_input(source, spec)
    tags = read_georeference(source, spec.exif) if "geotiff" in paths else []
    if "geotiff" in paths and not tags:
        console.warn(f"{source} has no GeoTIFF tags, so its mask is written as a PNG only.")
        del paths["geotiff"]

    with ExitStack() as stack:
        drafts: dict[str, Path] = {}

        def draft(kind: str) -> Path:
            drafts[kind] = stack.enter_context(atomic_write(paths[kind]))
            return drafts[kind]

        array_path = draft("probabilities") if "probabilities" in paths else None
        mask, confidence = _predict(segmenter, image, "confidence" in paths, array_path)
        indices = mask.numpy() if mask.dtype == torch.uint8 else mask.numpy().astype(np.uint16)
        if tags:
            write_geotiff(draft("geotiff"), indices, spec.colors, tags)
        text = destination.signature(source, name, drafts)
        if confidence is not None:
            _save_png(draft("confidence"), Image.fromarray(confidence.numpy()), text, compress_level=1)
        if "overlays" in paths:
            _save_png(draft("overlays"), _overlay_picture(image, mask, spec), text, compress_level=1)
        _save_png(draft("mask"), _mask_picture(indices, spec.colors), text)
        # The old extras go, then the mask arrives, then the new extras. A stop in between may leave
        # a file missing, but none beside a mask that it does not belong to.
        for kind in paths.keys() - {"mask"}:
            paths[kind].unlink(missing_ok=True)
    return mask, list(paths.values())


def _predict(
    segmenter: Segmenter, image: Tensor, with_confidence: bool, array_path: Path | None
) -> tuple[Tensor, Tensor | None]:
    """The mask and its confidence. The probabilities go straight to `array_path`."""
    mask = segmenter.empty_mask(image)
    confidence = torch.empty(mask.shape, dtype=torch.uint8) if with_confidence else None
    with ExitStack() as stack:
        stream = None
        if array_path is not None:
            shape = (len(segmenter.spec.classes), mask.shape[0], mask.shape[1])
            stream = _ArrayFile(stack.enter_context(array_path.open("wb")), shape)
        for block in segmenter.blocks(image):
            mask[block.region] = block.labels()
            if confidence is None and stream is None:
                continue
            probabilities = block.logits.softmax(0)
            if confidence is not None:
                confidence[block.region] = probabilities.amax(0).mul_(255).round_()
            if stream is not None:
                stream.write(block.region, probabilities.cpu())
    return mask, confidence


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


def _save_png(path: Path, picture: Image.Image, text: Mapping[str, str], **options: int) -> None:
    chunks = PngImagePlugin.PngInfo()
    for key, value in text.items():
        chunks.add_text(key, value)
    picture.save(path, "png", pnginfo=chunks, **options)
