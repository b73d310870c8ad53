"""The frames of stacks, animations and videos, one in memory at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ImageSequence

from segcli.data.io.decoding import (
    TIFF_MAGIC,
    Decoding,
    Picture,
    StackError,
    check_size,
    decode,
    from_pillow,
    from_tiff,
    full_pages,
    naming_faults,
    open_with_pillow,
)
from segcli.errors import UserError

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"})

Frames = Iterator[tuple[Picture, int | None]]
"""Each picture with the number of frames in its file: None for a single image, and 0 if it is not known."""


def frames(path: Path, how: Decoding) -> Frames:
    if path.suffix.lower() in VIDEO_SUFFIXES:
        yield from _of_video(path, how)
        return
    try:
        yield decode(path, how), None
    except StackError:
        with path.open("rb") as file:
            is_tiff = file.read(4) in TIFF_MAGIC
        yield from (_of_tiff if is_tiff else _of_animation)(path, how)


def _of_tiff(path: Path, how: Decoding) -> Frames:
    import tifffile

    with naming_faults(path), tifffile.TiffFile(path) as tiff:
        first, pages = tiff.series[0], full_pages(tiff)
        # ImageJ and OME keep each channel on a page, and a large ImageJ file lists only its first page.
        if "C" in first.axes or len(pages) == 1:
            alike = [number for number, series in enumerate(tiff.series) if series.shape == first.shape]
            for number in alike:
                for picture, count in _of_hyperstack(path, tiff, number, how):
                    yield picture, (count or 0) * len(alike)
            return
    for page in pages:
        yield decode(path, replace(how, page=page)), len(pages)


def _of_hyperstack(path: Path, tiff: Any, number: int, how: Decoding) -> Frames:
    import tifffile

    series = tiff.series[number]
    axes, sizes = series.axes, series.shape
    if not axes.removesuffix("S").endswith("YX") or "C" in axes.removesuffix("CYX"):
        raise UserError(f"a stack with the axes {axes}. Save it with Fiji, which orders them TZCYX.")
    shape = sizes[-3:] if {"C", "S"} & set(axes) else sizes[-2:]
    check_size(sizes[axes.index("Y")], sizes[axes.index("X")], how)
    count, pages = math.prod(sizes) // math.prod(shape), shape[0] if "C" in axes else 1
    mapped = None if series.dataoffset is None else tifffile.memmap(path, series=number, mode="r")
    for index in range(count):
        if mapped is None:
            pixels = tiff.asarray(slice(index * pages, (index + 1) * pages), series=number).reshape(shape)
        else:
            pixels = np.array(mapped.reshape(-1, *shape)[index], series.dtype.newbyteorder("="))
        yield from_tiff(np.moveaxis(pixels, 0, -1) if "C" in axes else pixels, series.keyframe, how), count


def _of_animation(path: Path, how: Decoding) -> Frames:
    with naming_faults(path), path.open("rb") as file:
        animation = open_with_pillow(file, how)
        count = getattr(animation, "n_frames", 0)
        for frame in ImageSequence.Iterator(animation):
            yield from_pillow(frame, how.exif), count


def _of_video(path: Path, how: Decoding) -> Frames:
    try:
        import av
    except ImportError:
        raise UserError(f"{path} is a video, which needs PyAV. Run `pip install av`.") from None
    # A playlist under a video's name would otherwise reach for the network.
    with naming_faults(path), av.open(f"file:{path}", options={"protocol_whitelist": "file"}) as video:
        if not video.streams.video:
            raise UserError("holds no pictures. Give a file with a video track.")
        stream = video.streams.video[0]
        check_size(stream.codec_context.height, stream.codec_context.width, how)
        for frame in video.decode(stream):
            quarter_turns = round(frame.rotation / 90) if how.exif else 0
            yield Picture(np.rot90(frame.to_ndarray(format="rgb24"), quarter_turns)), stream.frames
