"""The user's cache folder: scans, features and decoded images share one cap, with every run that uses it."""

import math
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple

from segcli.errors import JobError, UserError
from segcli.files import PARTIAL_PREFIX, atomic_write, cache_folder

if TYPE_CHECKING:
    import numpy as np

CAP_BYTES = 8 * 10**9
CAP_VARIABLE = "SEGCLI_CACHE_GB"
FILLED_SHARE = 0.95  # The rest is for what other processes write at the same moment.
RESERVE_BYTES = 2 * 10**9  # Tiles leave this much of the disk to the checkpoints.
# Each kind's folder and suffix. Among files in use, the first kind is dropped first.
SUFFIXES = {"tiles": ".tiles.npz", "views": ".view.npz", "features": ".f16.npz", "scans": ".z"}
# No other file is ever dropped. Earlier releases wrote the same endings without `.npz`.
_OURS = re.compile(rf"{re.escape(PARTIAL_PREFIX)}.*|.*\.(z|(tiles|view|f16)(\.npz)?)")
_CLOCK_SLACK_SECONDS = 2
_ABANDONED_SECONDS = 600


def cap() -> float:
    """In bytes."""
    if not (chosen := os.environ.get(CAP_VARIABLE)):
        return CAP_BYTES
    with suppress(ValueError):
        if 0 < float(chosen) < math.inf:
            return float(chosen) * 1e9
    raise UserError(f"{CAP_VARIABLE}={chosen} is not a size. Give a number of gigabytes above 0, such as 20.")


class _Entry(NamedTuple):
    rank: int  # 0 for a file that is not in use, and the higher the dearer
    used: float
    size: int
    file: Path


class DiskCache:
    """One kind of file. A file is in use once any process has touched it since this object was made."""

    def __init__(self, kind: str) -> None:
        self.kind, self.folder = kind, cache_folder(kind)
        self._began = time.time() - _CLOCK_SLACK_SECONDS
        self._room = 0.0  # the bytes that may be written before the folder is listed again

    def file(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIXES[self.kind]}"

    def touch(self, file: Path) -> None:
        with suppress(OSError):
            os.utime(file)

    def make_room(self, size: int) -> None:
        """Drops whatever it must, and what was used longest ago first."""
        if size > self._room:
            self._room = max(cap() / 100, size)
            entries = self._entries()
            _drop(entries, _total(entries) + size - FILLED_SHARE * cap())
        self._room -= size

    def save(self, file: Path, arrays: Sequence["np.ndarray"]) -> None:
        from segcli import store

        self.make_room(sum(array.nbytes for array in arrays))
        try:
            store.save(file, arrays)
        except (UserError, JobError) as error:
            raise type(error)(
                f"{error} The cache takes up to {cap() / 1e9:g} GB. SEGCLI_CACHE_DIR names another folder."
            ) from error

    def make_spare_room(self, size: int) -> bool:
        """Drops nothing that is in use. Otherwise a set past the cap would keep replacing its own files."""
        entries = self._entries()
        excess = _total(entries) + size - self._limit(entries)
        unused = [entry for entry in entries if not entry.rank]
        if excess > _total(unused):
            return False
        _drop(unused, excess)
        return True

    @contextmanager
    def streaming(self, file: Path, size: int) -> Iterator[IO[bytes]]:
        """For a file whose checksums would show a power cut. It counts as `size` bytes at once."""
        with atomic_write(file, durable=False) as temporary, temporary.open("wb") as stream:
            stream.truncate(size)
            yield stream
            stream.truncate()

    def spare_capacity(self) -> float:
        """The bytes that `make_spare_room` can give out in all."""
        return max(self._limit(self._entries()), 0)

    def _limit(self, entries: list[_Entry]) -> float:
        existing = next(folder for folder in self.folder.absolute().parents if os.path.exists(folder))  # noqa: PTH110
        return min(FILLED_SHARE * cap(), _total(entries) + shutil.disk_usage(existing).free - RESERVE_BYTES)

    def _entries(self) -> list[_Entry]:
        """In the order in which they are dropped."""
        entries = []
        for rank, kind in enumerate(SUFFIXES, 1):
            with suppress(OSError):
                for file in self.folder.with_name(kind).iterdir():
                    with suppress(OSError):  # Another run may have just removed it.
                        if _OURS.fullmatch(file.name):
                            entries.append(self._entry(file, rank, kind))
        return sorted(entries)

    def _entry(self, file: Path, rank: int, kind: str) -> _Entry:
        status = file.stat()
        if file.name.startswith(PARTIAL_PREFIX):
            # A killed process has left it, or a living one is writing it.
            abandoned = status.st_mtime < max(self._began, time.time() - _ABANDONED_SECONDS)
            return _Entry(0 if abandoned else len(SUFFIXES) + 1, 0, status.st_size, file)
        # Scans are tiny and save much time, so they always count as in use.
        in_use = status.st_mtime >= self._began or kind == "scans"
        return _Entry(rank if in_use else 0, status.st_mtime, status.st_size, file)


def _total(entries: list[_Entry]) -> int:
    return sum(entry.size for entry in entries)


def _drop(entries: list[_Entry], excess: float) -> None:
    for entry in entries:
        if excess <= 0:
            break
        with suppress(OSError):  # Windows keeps a file that another run has mapped.
            entry.file.unlink(missing_ok=True)
            excess -= entry.size
