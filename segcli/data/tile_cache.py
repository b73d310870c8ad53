"""Which images are decoded once into the cache folder, and how their files are found again."""

import io
import os
import pickle
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path

import numpy as np

from segcli import __version__, console
from segcli.data import tiles
from segcli.data.io.images import decoding_for
from segcli.data.samples import Sample
from segcli.data.spec import DataSpec
from segcli.data.tiles import Arrays, TileFile
from segcli.disk_cache import DiskCache
from segcli.errors import JobError, UserError
from segcli.machine import decoding_threads

LEAST_PIXELS = 2_000_000  # Smaller images are quick to decode, and many fit in memory.
_FORMAT = 1  # Raise this when the same files would give other tiles.
_LOCK = threading.Lock()


class TileCache:
    def __init__(self, spec: DataSpec, scale: float) -> None:
        self.scale, self.disk = scale, DiskCache("tiles")
        self._eight_bit, self._writable = spec.eight_bit, True
        # The mean fills gaps in deep images. It is left out otherwise, since any new image changes it.
        depth = "8 bits" if spec.eight_bit else spec.mean
        reading = decoding_for(spec), spec.channels, spec.band_files, depth, spec.labels, scale
        self._reading = ascii((_FORMAT, __version__, tiles.SIDE, reading)).encode()

    @staticmethod
    def wants(size: tuple[int, int]) -> bool:
        return size[0] * size[1] >= LEAST_PIXELS

    def file_for(self, sample: Sample) -> Path | None:
        """None for a small image, and for one that is not read from files, or whose files are gone."""
        files = sample.files
        if not self.wants(sample.size) or not files:
            return None
        try:
            stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]
        except OSError:
            return None
        # The sample holds its paths, and any shapes that were read when the run began.
        pickler = pickle.Pickler(identity := io.BytesIO())
        pickler.fast = True  # Or the bytes would depend on which equal strings are one object.
        pickler.dump((sample.images, sample.labels, sample.page, sample.window, sample.source, stamps))
        return self.disk.file(sha256(self._reading + identity.getvalue()).hexdigest()[:32])

    @staticmethod
    def lacks(file: Path) -> bool:
        return not os.path.exists(file)  # noqa: PTH110 - Path's method raises in a closed folder.

    def open(
        self, file: Path, decode: Callable[[], Arrays], others: Iterable[tuple[Path, Callable[[], Arrays]]]
    ) -> TileFile | Arrays:
        """The arrays themselves where they cannot be stored.

        While this image is decoded, the cores that would idle store some of the `others`.
        """
        with suppress(OSError, ValueError):
            self.disk.touch(file)
            return TileFile(file, decode)
        threads = _threads() if self._writable else 1
        with ThreadPoolExecutor(threads) as pool:
            for other in islice(others, threads - 1):
                # A faulty image is reported when its own turn comes.
                pool.submit(self._decode_into, *other)
            arrays = self._decode_into(file, decode)
        with suppress(OSError, ValueError):
            return TileFile(file, decode)
        return arrays

    def _decode_into(self, file: Path, decode: Callable[[], Arrays]) -> Arrays:
        arrays = decode()
        if self._writable and (arrays[0].dtype == np.uint8 or not self._eight_bit):
            self._store(file, tiles.narrowed(arrays[0]), arrays[1])
        return arrays

    def _store(self, file: Path, image: np.ndarray, mask: np.ndarray) -> None:
        most = image.nbytes + mask.nbytes
        try:
            with ExitStack() as writing:
                with _LOCK:  # Or two threads would be given the same room.
                    if not self.disk.make_spare_room(most):
                        return
                    stream = writing.enter_context(self.disk.streaming(file, most))
                tiles.write(stream, file.name, image, mask)
        except (UserError, JobError) as error:
            with _LOCK:
                first, self._writable = self._writable, False
            if first:
                console.warn(
                    f"{error} Training goes on, but decodes large images again for each crop. "
                    "SEGCLI_CACHE_DIR names another folder for their tiles."
                )


def _threads() -> int:
    """A loader process has one: its siblings keep the other cores busy."""
    import torch

    return min(decoding_threads(), torch.get_num_threads())
