"""The views' pixels and masks, in a nameless temporary file, since thousands would not fit in memory."""

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np
from torch import Tensor

from segcli.data import IGNORE, DataSpec, MemoryBudget, Sample, Split


@dataclass(frozen=True)
class _Array:
    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self) -> np.ndarray:
        # A mapping, unlike a read, moves no file position that loader processes would share.
        return np.array(np.memmap(self.file, self.dtype, "r", self.offset, self.shape))


@dataclass(frozen=True)
class SpooledView:
    name: str
    image: _Array
    mask: _Array
    pixels: np.ndarray  # the ignored ones, then each class's

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        return self.image.read().transpose(1, 2, 0), self.mask.read()


class Spool:
    def __init__(self, folder: Path, spec: DataSpec) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.spec = replace(spec, scale=1.0)  # Views are at the model's scale already.
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lasts as long as its views)

    def add(self, name: str, image: Tensor, mask: Tensor) -> SpooledView:
        pixels = np.bincount(mask.numpy().ravel() - IGNORE, minlength=len(self.spec.classes) + 1)
        return SpooledView(name, self._write(image.numpy()), self._write(mask.numpy()), pixels)

    def split(self, views: list[SpooledView]) -> Split:
        samples = [
            Sample.made(v.name, v, (v.mask.shape[0], v.mask.shape[1]), np.roll(v.pixels, -1)) for v in views
        ]
        return Split(self.spec, samples, MemoryBudget(0))

    def _write(self, array: np.ndarray) -> _Array:
        offset = self._file.tell()
        self._file.write(array.tobytes())
        self._file.flush()
        return _Array(self._file, offset, array.shape, array.dtype)
