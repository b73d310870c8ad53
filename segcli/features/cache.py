"""An encoder's features on disk, found by the content of its weights and of its input."""

import math
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import torch
from torch import Tensor

from segcli import machine, store
from segcli.disk_cache import DiskCache, cap
from segcli.models.base import SegNet
from segcli.models.vit import VitEncoder

SERVED_SHARE = 0.6  # More would push out what training needs, and then the same job's first images.
RELEASE_EVERY = 16  # images, each of which would leave the process larger by its features
_FORMAT = 1  # Raise this when the same weights and input would give other features.


class FeatureCache:
    def __init__(self, encoder: VitEncoder, stride: int) -> None:
        self.encoder, self.stride, self._disk = encoder, stride, DiskCache("features")
        self.folder = self._disk.folder
        self.computed = 0
        self.room = math.inf  # The bytes that it may still write. After those it only reads.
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

    def window(self, file: Path, rows: slice, columns: slice) -> Tensor | None:
        """Rows × columns × channels of a file that `store` has checked. None if it has gone since."""
        with suppress(OSError):
            return torch.from_numpy(store.mapped(file)[0][rows, columns].copy())
        return None

    def _load(self, image: Tensor) -> tuple[Path, Tensor]:
        image = image.contiguous()
        digest = sha256(self._identity + repr(tuple(image.shape)).encode())
        digest.update(image.numpy().data)
        file = self._disk.file(digest.hexdigest()[:32])
        with suppress(OSError):
            features = torch.from_numpy(store.load(file)[0])
            self._disk.touch(file)
            return file, features
        with torch.no_grad():
            features = self.encoder(image[None])[0].permute(1, 2, 0).half().contiguous()
        self.computed += 1
        if self.computed % RELEASE_EVERY == 0:
            machine.release_freed_memory()
        self.room -= features.nbytes
        if self.room > 0:
            self._disk.save(file, [features.numpy()])
        return file, features


def serve_from_cache(model: SegNet) -> None:
    """For a model whose encoder no longer learns. Off the CPU, running the encoder is quicker."""
    if model.feature_stride is None or not model.normalize.mean.is_cpu:
        return
    assert isinstance(model.encoder, VitEncoder)
    model.feature_cache = cache = FeatureCache(model.encoder, model.feature_stride)
    cache.room = SERVED_SHARE * cap()
