"""Computes the features before the first step, for as many images as the run can afford."""

import math
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np

from segcli import console, disk_cache, store
from segcli.config import Config
from segcli.data import DataSpec, MemoryBudget, Sample, Split
from segcli.disk_cache import DiskCache
from segcli.features.cache import FeatureCache
from segcli.models.base import SegNet
from segcli.models.vit import VitEncoder, flops
from segcli.prediction import Network, Segmenter, evaluating
from segcli.training.features.views import Views
from segcli.training.planning import recipe
from segcli.training.processes.cluster import Cluster
from segcli.training.processes.sharing import share_out
from segcli.training.recording.progress import Progress
from segcli.training.targets.objects import count_objects
from segcli.training.targets.store import count_pixels

# What the training views and the validation images may take, of the time that is left and of the cache.
TIME_SHARES, CACHE_SHARES = (0.28, 0.08), (0.6, 0.3)
MAX_FIRST_ROUND_SHARE, STEP_SECONDS = 0.45, 240
# Without a clock: the views' pixels, as a share of all that are trained on. That takes about the same time,
# and the share falls for an encoder that spends more operations on a pixel.
PIXEL_SHARE, PIXEL_FLOPS = 0.1, 300_000
MAX_ROUNDS = 32


def applies(model: SegNet) -> bool:
    """On a GPU, running the encoder is quicker than reading its features."""
    frozen = all(parameter.is_cpu and not parameter.requires_grad for parameter in model.encoder.parameters())
    return frozen and model.feature_stride is not None


def spare_share(seconds: float | None, least: float, most: float) -> float:
    """The share of a run that its steps can do without."""
    return float(np.clip(1 - STEP_SECONDS / (seconds or math.inf), least, most))


def first_round_share(seconds: float | None) -> float:
    """Until the views have shown every pixel they may take more."""
    return spare_share(seconds, TIME_SHARES[0], MAX_FIRST_ROUND_SHARE)


class Features(NamedTuple):
    views: Split
    first_round: Split  # the views that show images as they are
    files: list[Path]  # of each view's features
    cache: FeatureCache


@dataclass(frozen=True)
class _StoredView:
    """Thousands of views would not fit in memory. One that has left the cache is made again."""

    views: Views
    number: int
    file: Path

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        try:
            image, mask = store.load(self.file)
        except OSError:
            image, mask = (tensor.numpy() for tensor in self.views.make(self.number))
        return image.transpose(1, 2, 0), mask.astype(np.promote_types(mask.dtype, np.int16))


class Encoder:
    """Gives the model its cache of features. `progress` keeps how far it got, which a resumed run repeats."""

    def __init__(
        self, model: SegNet, config: Config, crop: tuple[int, int], progress: Progress, cluster: Cluster
    ) -> None:
        assert isinstance(model.encoder, VitEncoder) and model.feature_stride is not None
        self.model, self.config, self.crop, self.progress, self.cluster = (
            model,
            config,
            crop,
            progress,
            cluster,
        )
        model.feature_cache = self.cache = FeatureCache(model.encoder, model.feature_stride)

    def encode(
        self, split: Split, val: Split | None, crops: int | None, seconds: float
    ) -> tuple[Features, Split | None, list[str]]:
        """Also returns the images to validate on, and what to tell the user. The run trains on `crops`."""
        cache, progress, began, resumed = self.cache, self.progress, monotonic(), bool(self.progress.views)
        seconds, views = math.inf if resumed else seconds, Views(split, self.config.augment, self.crop)
        features = self._encode_views(views, progress.views or self._max_views(views, crops), seconds)
        count = progress.views = len(features.views)
        computed = round(self.cluster.sum(cache.computed)[0])

        images, pixels = views.coverage(count)
        partly = "" if pixels > 0.995 else f", about {pixels:.0%} of the training pixels"
        lines = [f"{count} views of {images} of the {len(split)} training images{partly}"]
        if partly and resumed:
            lines.append("a resumed run keeps its views; a new one with --init and more time reaches more")
        if val is not None:
            total, val = len(val), self._encode_validation(val, seconds)
            if len(val) < total:
                lines.append(f"validation on {len(val)} of its {total} images; `eval` scores them all")
        lines.append(
            f"found in the cache: {max(count - computed, 0)}; "
            f"{console.duration(monotonic() - began)} spent; kept in {cache.folder}"
        )
        return features, val, lines

    def _encode_views(self, views: Views, wanted: int, seconds: float) -> Features:
        spec, disk = replace(views.split.spec, scale=1.0), DiskCache("views")  # Views are scaled already.
        done: dict[int, tuple[Path, Sample]] = {}

        def encode(number: int) -> None:
            image, mask = views.make(number)
            features = self.cache.store(self.model.encoder_input(image[None])[0])
            arrays = [np.ascontiguousarray(image), store.narrowed(mask.numpy())]
            content = b"".join(repr(array.shape).encode() + array.tobytes() for array in arrays)
            source = _StoredView(views, number, disk.file(sha256(content).hexdigest()[:32]))
            disk.save(source.file, arrays)
            counts = np.roll(count_pixels(mask.numpy(), len(spec.classes)), -1)
            name = views.split.names[views.image_of(number)]
            sample = Sample.made(name, source, (mask.shape[0], mask.shape[1]), counts)
            sample.object_count = count_objects(mask) if spec.instances else None
            done[number] = features, sample

        began, first = monotonic(), min(wanted, len(views.round))
        share = first_round_share(self.config.train.seconds)
        count = share_out("features", encode, first, share * seconds, self.cluster, True)
        left = TIME_SHARES[0] * seconds - self.cluster.max(monotonic() - began)[0]
        if count < wanted and left > 0:
            count += share_out("views", lambda n: encode(first + n), wanted - first, left, self.cluster, True)
        split = Split(spec, [done[number][1] for number in range(count)], MemoryBudget(0))
        first_round = split.subset(range(min(count, len(views.round))))
        return Features(split, first_round, [done[number][0] for number in range(count)], self.cache)

    def _max_views(self, views: Views, crops: int | None) -> int:
        sizes, spec = views.sizes.repeat(views.per_round, axis=0), views.split.spec
        area = sizes.prod(1).mean()
        view_bytes = area * (spec.channels * (1 if spec.eight_bit else 4) + 1)
        feature_bytes = np.mean([self.cache.size_of(*size) for size in sizes])
        limit = min(
            MAX_ROUNDS * len(sizes), CACHE_SHARES[0] * disk_cache.cap() / (view_bytes + feature_bytes)
        )
        if crops:
            encoder = self.cache.encoder
            cost = flops(encoder.width, encoder.depth, encoder.patch, sizes.mean(0))
            trained = crops * math.prod(self.crop) * min(1 / area, PIXEL_FLOPS / cost)
            limit = min(limit, max(PIXEL_SHARE * trained, min(len(sizes), trained)))
        return math.ceil(limit)

    def _encode_validation(self, val: Split, seconds: float) -> Split:
        """A random part of the split, or all of it, with its features cached by predicting it once."""
        order, progress = np.random.default_rng(0).permutation(len(val)).tolist(), self.progress
        needed = np.cumsum([self.cache.size_of(*size) for size in recipe.scaled_sizes(val, val.spec)[order]])
        wanted = progress.val_images or max(int((needed <= CACHE_SHARES[1] * disk_cache.cap()).sum()), 1)
        segmenter = Segmenter(Network.from_model(self.model, self.model.normalize.mean.device), val.spec)

        def encode(number: int) -> None:
            segmenter.mask(val.load(order[number])[0])

        with evaluating(self.model):
            seconds *= TIME_SHARES[1]
            progress.val_images = share_out("validation features", encode, wanted, seconds, self.cluster)
        return val.subset(sorted(order[: progress.val_images]))
