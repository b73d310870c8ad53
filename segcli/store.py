"""Arrays on disk, in NumPy's own format: a zip file of `.npy` arrays, each with a checksum."""

import math
import mmap
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from segcli.files import atomic_write

_ZIP_HEADER = struct.Struct("<26xHH")  # It ends in the lengths of the two fields that follow it.


def save(file: Path, arrays: Sequence[np.ndarray], compress: bool = False) -> None:
    with atomic_write(file, durable=False) as temporary, temporary.open("wb") as stream:
        write(stream, arrays, compress)


def write(stream: IO[bytes], arrays: Sequence[np.ndarray], compress: bool = False) -> None:
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with zipfile.ZipFile(stream, "w", method, compresslevel=1) as archive:
        for number, array in enumerate(arrays):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.ascontiguousarray(array), allow_pickle=False)


def load(file: Path) -> list[np.ndarray]:
    """Raises OSError if the file is missing or damaged."""
    with _opened(file) as (_, archive):
        return [npy.read_array(archive.open(info)) for info in archive.infolist()]


def mapped(file: Path, verify: bool = False) -> list[np.ndarray]:
    """As `load`, for an uncompressed file, of which only what is then sliced out is read."""
    arrays = []
    with _opened(file) as (stream, archive):
        if verify and archive.testzip():
            raise ValueError("a checksum differs")
        content = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        for info in archive.infolist():
            lengths = _ZIP_HEADER.unpack_from(content, info.header_offset)
            stream.seek(info.header_offset + _ZIP_HEADER.size + sum(lengths))
            npy.read_magic(stream)
            shape, _, dtype = npy.read_array_header_1_0(stream)
            arrays.append(np.frombuffer(content, dtype, math.prod(shape), stream.tell()).reshape(shape))
    return arrays


def narrowed(array: np.ndarray) -> np.ndarray:
    """In the smallest type that holds its values. Masks and 16-bit images arrive twice as wide."""
    if array.itemsize == 1:
        return array
    for dtype in (np.int8, np.int16, np.uint16):
        if np.iinfo(dtype).min <= array.min() and array.max() <= np.iinfo(dtype).max:
            narrow = array.astype(dtype)
            return narrow if np.array_equal(narrow, array) else array
    return array


@contextmanager
def _opened(file: Path) -> Iterator[tuple[IO[bytes], zipfile.ZipFile]]:
    try:
        with file.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            yield stream, archive
    except (zipfile.BadZipFile, zlib.error, struct.error, ValueError, EOFError, RuntimeError) as error:
        raise OSError(f"it is damaged: {error}") from None
