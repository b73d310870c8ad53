"""Large images are decoded once into the cache folder, and crops then read only their own windows."""

import io
import math
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import accumulate, islice
from pathlib import Path

import numpy as np
import torch

from segcli import __version__, console, disk_cache, store
from segcli.data import IGNORE, Split, decoding_for, scaled_size
from segcli.data.loading import Opened
from segcli.data.tiles import SEARCH_STEPS, TiledImage, TiledMask
from segcli.disk_cache import DiskCache
from segcli.errors import JobError, UserError
from segcli.machine import decoding_threads
from segcli.training.targets.objects import Numbered
from segcli.wording import counted

MIN_PIXELS = 2_000_000  # Smaller images are quick to decode, and many fit in memory.
_LOCK = threading.Lock()


@dataclass(eq=False, repr=False)
class TiledSplit(Split):
    scale: float = 1.0  # at which its images are read often
    disk: DiskCache = field(default_factory=lambda: DiskCache("tiles"))
    _files: dict[int, Path | None] = field(default_factory=dict, init=False)
    _verified: set[int] = field(default_factory=set, init=False)
    _writable: bool = field(default=True, init=False)

    def _open(self, index: int, scale: float) -> Opened:
        first_time = index not in self._files
        if scale != self.scale or (file := self._file(index)) is None:
            return super()._open(index, scale)
        with suppress(OSError):
            return self._mapped(index, file)
        # Cores that would idle store other images meanwhile. A loader process has only one.
        threads = _threads() if self._writable and first_time else 1
        others = (other for other in range(len(self)) if other not in self._files and self._lacks(other))
        with ThreadPoolExecutor(threads) as pool:
            for other in islice(others, threads - 1):
                pool.submit(self._decode_and_store, other)  # A faulty one is reported at its own turn.
            decoded = self._decode_and_store(index)
        with suppress(OSError):
            return self._mapped(index, file)
        return decoded

    def _mapped(self, index: int, file: Path) -> Opened:
        self.disk.touch(file)
        pixels, *mask = store.mapped(file, verify=index not in self._verified)
        self._verified.add(index)
        return TiledImage(pixels.transpose(2, 0, 1)), TiledMask(*mask)

    def _lacks(self, index: int) -> bool:
        file = self._file(index)
        return file is not None and not os.path.exists(file)  # noqa: PTH110 - Path's raises in a closed folder.

    def _file(self, index: int) -> Path | None:
        """None for a small image, and for one that is not read from files, or whose files are gone."""
        if index in self._files:
            return self._files[index]
        sample, spec, self._files[index] = self.samples[index], self.spec, None
        if math.prod(sample.size) >= MIN_PIXELS and sample.files:
            # The mean fills gaps in deep images. It is left out otherwise, since any new image changes it.
            depth = "8 bits" if spec.eight_bit else spec.mean
            reading = decoding_for(spec), spec.channels, spec.bands, spec.band_files, depth, spec.labels
            with suppress(OSError):
                stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, sample.files)]
                pickler = pickle.Pickler(identity := io.BytesIO())
                pickler.fast = True  # Or the bytes would depend on which equal strings are one object.
                # The labels hold any shapes that were read when the run began.
                pickler.dump((sample.images, sample.labels, sample.page, sample.window, stamps))
                pickler.dump(isinstance(sample.source, Numbered))
                identity.write(ascii((__version__, reading, self.scale, sample.files)).encode())
                self._files[index] = self.disk.file(sha256(identity.getvalue()).hexdigest()[:32])
        return self._files[index]

    def _decode_and_store(self, index: int) -> Opened:
        (image, mask), file = self._decode(index, self.scale), self._files[index]
        if file is None or not self._writable or (self.spec.eight_bit and image.dtype != torch.uint8):
            return image, mask
        arrays = [store.narrowed(array) for array in (image.permute(1, 2, 0).numpy(), mask.numpy())]
        arrays += [_row_counts(mask[::step, ::step].short().numpy()) for step in SEARCH_STEPS]
        size = sum(array.nbytes for array in arrays)
        try:
            with ExitStack() as writing:
                with _LOCK:  # Or two threads would be given the same room.
                    if not self.disk.make_spare_room(size):
                        return image, mask
                    stream = writing.enter_context(self.disk.streaming(file, size))
                store.write(stream, arrays)
        except (UserError, JobError) as error:
            with _LOCK:
                first, self._writable = self._writable, False
            if first:
                console.warn(
                    f"{error} Training goes on, but decodes large images again for each crop. "
                    "SEGCLI_CACHE_DIR names another folder for their tiles."
                )
        return image, mask

    def cached_bytes(self) -> list[int]:
        """About what each large image takes with its mask."""
        narrow = self.scale == 1 and all(np.dtype(s.image.dtype).itemsize <= 2 for s in self.samples)
        per_pixel = self.spec.channels * (1 if self.spec.eight_bit else 2 if narrow else 4) + 1
        per_pixel += 3 * self.spec.instances
        large = (size for size in self.sizes if math.prod(size) >= MIN_PIXELS)
        return [per_pixel * math.prod(scaled_size(*size, self.scale)) for size in large]


def tiled(split: Split, scale: float) -> TiledSplit:
    return TiledSplit(split.spec, split.samples, split.budget, scale)


def describe_tiles(train: Split, val: Split | None) -> tuple[list[str], list[str]]:
    """The lines and the warnings about the room that their large images take."""
    trained, validated = (
        each.cached_bytes() if isinstance(each, TiledSplit) else [] for each in (train, val)
    )
    if not trained + validated:
        return [], []
    disk, needed = DiskCache("tiles"), sum(trained + validated)
    images, room = counted(len(trained + validated), "large image"), disk.spare_capacity()
    lines = [f"{needed / 1e9:.1f} GB in {disk.folder}, to decode {images} only once"]
    if (kept := sum(total <= room for total in accumulate(trained))) == len(trained):
        return lines, []
    cure = "Free some of that disk, or name another folder with SEGCLI_CACHE_DIR"
    if room == disk_cache.FILLED_SHARE * disk_cache.cap():
        cure = f"Set {disk_cache.CAP_VARIABLE}={math.ceil(1.1 * needed / 1e9)}"
    return lines, [
        f"The cache has room for about {kept} of the {len(trained)} large training images. The others "
        f"are decoded again for each crop, which is slow. {cure}, or shrink them with data.scale."
    ]


def _row_counts(mask: np.ndarray) -> np.ndarray:
    length = max(int(mask.max()), 0) + 1 - IGNORE
    return np.array([np.bincount(row - IGNORE, minlength=length)[1:] for row in mask], np.int32)


def _threads() -> int:
    return min(decoding_threads(), torch.get_num_threads())
