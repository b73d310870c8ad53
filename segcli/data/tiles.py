"""A decoded image and its mask in a file of tiles, from which a crop reads only its own window.

The file is a series of records, each followed by a CRC-32 of the file's name, its own place and its bytes.
They hold the tiles of each array row by row, and then an index in JSON. The last bytes are the index's place.
"""

from __future__ import annotations

import json
import mmap
import zlib
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from segcli.data.spec import IGNORE

if TYPE_CHECKING:
    from torch import Tensor

SIDE = 128
SEARCH_STEP = 4  # looking at every fourth pixel finds most classes in a sixteenth of the time
Arrays = tuple[np.ndarray, np.ndarray]
"""The C×H×W image and the H×W mask."""
_IMAGE, _MASK = 0, 1
_ROW_COUNTS = {SEARCH_STEP: 2, 1: 3}  # by the step of their grid
_CHECKSUM_BYTES, _PLACE_BYTES = 4, 8
_ALL = slice(None)


def narrowed(image: np.ndarray) -> np.ndarray:
    """A 16-bit image arrives as floats, which would take twice the room."""
    if image.dtype == np.uint8:
        return image
    with np.errstate(invalid="ignore"):
        whole = image.astype(np.int16 if image.min() < 0 else np.uint16)
    return whole if np.array_equal(whole, image) else image


def write(stream: IO[bytes], name: str, image: np.ndarray, mask: np.ndarray) -> None:
    from imagecodecs import zstd_encode

    def record(content: bytes) -> int:
        stream.write(content + _checksum(name, stream.tell(), content))
        return stream.tell()

    index = []
    for number, array in enumerate(_with_row_counts(image, mask)):
        places = [stream.tell()]
        for top, left in product(*(range(0, side, SIDE) for side in array.shape[-2:])):
            tile = array[..., top : top + SIDE, left : left + SIDE].tobytes()
            # Labels shrink to next to nothing. Photos would take longer to unpack than to read.
            places.append(record(tile if number == _IMAGE else bytes(zstd_encode(tile, 1))))
        index.append((array.shape, array.dtype.str, places))
    place = stream.tell()
    record(json.dumps(index).encode())
    stream.write(place.to_bytes(_PLACE_BYTES))


def _with_row_counts(image: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
    """Adds how many pixels of each class lie in each row, for each grid that classes are looked for on."""
    length = max(int(mask.max()), 0) + 1 - IGNORE
    counts = (
        np.array([np.bincount(row - IGNORE, minlength=length)[1:] for row in mask[::step, ::step]], np.int32)
        for step in _ROW_COUNTS
    )
    return [image, mask, *counts]


def _checksum(name: str, place: int, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(f"{name}{place}".encode())).to_bytes(_CHECKSUM_BYTES)


class TileFile:
    """Raises OSError or ValueError if the file is missing or cut short. Once open, it may be deleted."""

    def __init__(self, file: Path, decode: Callable[[], Arrays]) -> None:
        self._file, self._decode = file, decode
        self._decoded: list[np.ndarray] | None = None
        with file.open("rb") as stream:
            self._mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        end = len(self._mapped) - _PLACE_BYTES
        self._index = json.loads(self._record(int.from_bytes(self._mapped[end:]), end))

    def shape(self, number: int) -> tuple[int, ...]:
        return tuple(self._index[number][0])

    def window(self, number: int, rows: slice, columns: slice) -> np.ndarray:
        """A damaged tile is made up for from the source, and the file is removed, to be written again."""
        if self._decoded is None:
            with suppress(ValueError):
                return self._read(number, rows, columns)
            with suppress(OSError):
                self._file.unlink()
            self._decoded = _with_row_counts(*self._decode())
        return self._decoded[number][..., rows, columns].copy()

    def _read(self, number: int, rows: slice, columns: slice) -> np.ndarray:
        from imagecodecs import zstd_decode

        (*bands, height, width), dtype, places = self._index[number]
        ys, xs = range(height)[rows], range(width)[columns]
        window = np.empty((*bands, len(ys), len(xs)), dtype)
        for (row, into_rows, from_rows), (column, into_columns, from_columns) in product(
            *map(_spans, (ys, xs))
        ):
            place = row * -(-width // SIDE) + column
            content = self._record(places[place], places[place + 1])
            tile = np.frombuffer(content if number == _IMAGE else zstd_decode(content), dtype)
            tile = tile.reshape(*bands, min(SIDE, height - row * SIDE), -1)
            window[..., into_rows, into_columns] = tile[..., from_rows, from_columns]
        return window

    def _record(self, start: int, end: int) -> bytes:
        content = self._mapped[start : end - _CHECKSUM_BYTES]
        if self._mapped[end - _CHECKSUM_BYTES : end] != _checksum(self._file.name, start, content):
            raise ValueError(f"{self._file} is damaged")
        return content


def _spans(wanted: range) -> list[tuple[int, slice, slice]]:
    """On one axis: each tile that is needed, where its part goes in the window, and that part."""
    spans = []
    for tile in range(wanted.start // SIDE, -(-wanted.stop // SIDE)) if wanted else ():
        first, end = max(wanted.start, tile * SIDE), min(wanted.stop, (tile + 1) * SIDE)
        into, part = (slice(first - origin, end - origin) for origin in (wanted.start, tile * SIDE))
        spans.append((tile, into, part))
    return spans


class TiledImage:
    """Sliced like a C×H×W tensor, without steps."""

    def __init__(self, file: TileFile) -> None:
        self._file, self.shape = file, file.shape(_IMAGE)

    def __getitem__(self, key: tuple[slice, slice, slice]) -> Tensor:
        window = self._file.window(_IMAGE, key[1], key[2])[key[0]]
        return as_tensor(window if window.dtype == np.uint8 else window.astype(np.float32, copy=False))


class TiledMask:
    """Sliced like an H×W tensor, without steps."""

    def __init__(self, file: TileFile) -> None:
        self._file, self.shape = file, file.shape(_MASK)

    def __getitem__(self, key: tuple[slice, slice]) -> Tensor:
        return as_tensor(self._file.window(_MASK, *key))

    def pixel_of_class(self, label: int, random: np.random.Generator) -> tuple[int, int] | None:
        """The pixel that a search of the whole mask would draw, found by reading one row."""
        for step, number in _ROW_COUNTS.items():
            totals = self._file.window(number, _ALL, slice(label, label + 1)).cumsum()
            if totals.any():
                place = random.choice(totals[-1])
                row = int(np.searchsorted(totals, place, "right"))
                line = self._file.window(_MASK, slice(row * step, row * step + 1), _ALL)[0, ::step]
                # The place is counted back from the row's end.
                return row * step, int(np.flatnonzero(line == label)[place - totals[row]]) * step
        return None


def as_tensor(array: np.ndarray) -> Tensor:
    import torch

    # What evaluation reads must stay usable for training.
    with torch.inference_mode(False):
        return torch.from_numpy(array)
