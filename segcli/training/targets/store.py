"""Filled masks in a run's folder, so that a resumed run trains on the same ones and needs no teacher.

The index is written last, and holds their pixel counts.
"""

import json
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from segcli import store
from segcli.data import IGNORE, DataSpec, Sample, Split
from segcli.errors import UserError
from segcli.files import atomic_write

INDEX = "index.json"
RELEASED_SUFFIX = ".z"  # In runs of segcli 0.1, each mask is its int16 values, compressed with zlib.
Counts = dict[str, list[int]]
"""By each mask's key: its ignored pixels, then each class's."""


@dataclass(frozen=True)
class Filled:
    source: Sample
    file: Path

    @property
    def files(self) -> tuple[str | Path, ...]:
        return (*self.source.files, self.file)

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        image, own = self.source.arrays(spec)
        try:
            if self.file.suffix == RELEASED_SUFFIX:
                values = np.frombuffer(zlib.decompress(self.file.read_bytes()), "<i2")
            else:
                (values,) = store.load(self.file)
            return image, values.reshape(own.shape).astype(np.promote_types(values.dtype, np.int16))
        except (OSError, ValueError, zlib.error) as error:
            raise _damaged(self.file, error) from None


@dataclass(frozen=True)
class Store:
    folder: Path

    def add(self, key: str, mask: np.ndarray) -> None:
        store.save(self.folder / f"{key}.npz", [store.narrowed(mask)], compress=True)

    def finish(self, counts: Counts) -> None:
        with atomic_write(self.folder / INDEX) as temporary:
            temporary.write_text(json.dumps(counts), encoding="utf-8")

    def counts(self) -> Counts | None:
        try:
            return dict(json.loads((self.folder / INDEX).read_bytes()))
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError) as error:
            raise _damaged(self.folder / INDEX, error) from None

    def filled(self, split: Split, keys: list[str], counts: Counts) -> Split:
        """`split` with the masks that are here in place of its own."""
        samples = list(split.samples)
        for index, key in enumerate(keys):
            if key in counts:
                source = Filled(samples[index], self._file(key))
                samples[index] = replace(samples[index], source=source, counts=np.roll(counts[key], -1))
        return replace(split, samples=samples)

    def _file(self, key: str) -> Path:
        file = self.folder / f"{key}.npz"
        return file if file.exists() else file.with_suffix(RELEASED_SUFFIX)


def count_pixels(mask: np.ndarray, classes: int) -> list[int]:
    return np.bincount(mask.astype(np.int16).ravel() - IGNORE, minlength=classes + 1).tolist()


def _damaged(file: Path, error: Exception) -> UserError:
    return UserError(
        f"Cannot read {file} ({getattr(error, 'strerror', None) or error}). Delete {file.parent}, and "
        "--resume makes it anew. On several machines, --out must be a folder that all of them share."
    )
