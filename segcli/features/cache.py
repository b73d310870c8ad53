"""An encoder's features on disk, found by the content of its weights and of its input.

A file holds rows × columns × channels in float16, then a CRC-32 of its own name and those values.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from segcli.disk_cache import DiskCache, cap
from segcli.errors import JobError, UserError
from segcli.files import write_failure
from segcli.models.base import SegNet
from segcli.models.vit import VitEncoder

SERVED_SHARE = 0.6  # More would push out what training needs, and then the same job's first images.
_FORMAT = 1  # Raise this when the same weights and input would give other features.
_CHECKSUM_BYTES = 4


class FeatureCache:
    def __init__(self, encoder: VitEncoder, stride: int) -> None:
        self.encoder, self.stride, self._disk = encoder, stride, DiskCache("features")
        self.folder = self._disk.folder
        self.computed = self.reused = 0
        digest = sha256(repr((_FORMAT, stride, encoder.cpu_precision, encoder)).encode())
        for tensor in encoder.state_dict().values():
            digest.update(tensor.contiguous().numpy().data)
        self._identity = digest.digest()

    def __call__(self, images: Tensor) -> Tensor:
        """Stands in for the encoder."""
        return torch.stack([self._load(image)[1] for image in images]).permute(0, 3, 1, 2).float()

    def size_of(self, height: int, width: int) -> int:
        """The bytes that an image's features take."""
        return -(-height // self.stride) * -(-width // self.stride) * self.encoder.out_channels * 2

    def store(self, image: Tensor) -> Path:
        """The checked file with the features of the encoder's C×H×W input."""
        return self._load(image)[0]

    def rows(self, file: Path, first: int, count: int, columns: int) -> Tensor | None:
        """Part of a file that `store` has checked. None if it has been removed or cut short since."""
        row = columns * self.encoder.out_channels
        with suppress(OSError):
            values = np.fromfile(file, np.float16, count * row, offset=2 * first * row)
            if len(values) == count * row:
                return torch.from_numpy(values).view(count, columns, -1)
        return None

    def _load(self, image: Tensor) -> tuple[Path, Tensor]:
        image = image.contiguous()
        digest = sha256(self._identity + repr(tuple(image.shape)).encode())
        digest.update(image.numpy().data)
        file = self._disk.file(digest.hexdigest()[:32])
        shape = [*(-(-side // self.stride) for side in image.shape[1:]), self.encoder.out_channels]
        with suppress(OSError):
            content = bytearray(file.read_bytes())
            values = memoryview(content)[:-_CHECKSUM_BYTES]
            if len(values) == self.size_of(*image.shape[1:]) and content.endswith(_checksum(file, values)):
                self.reused += 1
                self._disk.touch(file)
                return file, torch.frombuffer(values, dtype=torch.float16).view(shape)
        with torch.no_grad():
            features = self.encoder(image[None])[0].permute(1, 2, 0).half().contiguous()
        self.computed += 1
        self._write(file, features.numpy().data.cast("B"))
        return file, features

    def _write(self, file: Path, values: memoryview) -> None:
        with self.writing():
            self._disk.write(file, b"".join([values, _checksum(file, values)]))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Adds the cure to a failure to write into the cache's folder."""
        try:
            yield
        except (UserError, JobError, OSError) as error:
            failure = write_failure(self.folder, error) if isinstance(error, OSError) else error
            raise type(failure)(
                f"{failure} Cached features take up to {cap() / 1e9:g} GB, "
                "and SEGCLI_CACHE_DIR names another folder for them."
            ) from error


def serve_from_cache(model: SegNet) -> None:
    """For a model whose encoder no longer learns. Off the CPU, running the encoder is quicker."""
    if model.feature_stride is None or not model.normalize.mean.is_cpu:
        return
    assert isinstance(model.encoder, VitEncoder)
    cache, room = FeatureCache(model.encoder, model.feature_stride), SERVED_SHARE * cap()

    def features(images: Tensor) -> Tensor:
        nonlocal room
        room -= len(images) * cache.size_of(*images.shape[2:])
        return cache(images) if room > 0 else cache.encoder(images)

    model.feature_cache = features


def _checksum(file: Path, values: memoryview) -> bytes:
    return zlib.crc32(values, zlib.crc32(file.name.encode())).to_bytes(_CHECKSUM_BYTES)
