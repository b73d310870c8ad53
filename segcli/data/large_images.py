"""Puts a run's large images into the cache of tiles, and says what that takes."""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np

from segcli import disk_cache
from segcli.data.dataset import Dataset
from segcli.data.io.images import scaled_size
from segcli.data.loading import Split
from segcli.data.tile_cache import TileCache
from segcli.wording import counted


def with_tiles(dataset: Dataset, train: Split, notes: list[str]) -> tuple[Split, Split | None]:
    """The training split at the model's scale, and the validation split at its own, as each is read."""
    spec, val = dataset.spec, dataset.splits.get("val")
    train = replace(train, tiles=(cache := TileCache(spec, spec.scale)))
    val = val and replace(val, tiles=TileCache(spec, 1))
    trained, validated = _sizes(dataset, train), _sizes(dataset, val)
    if trained or validated:
        needed, room = sum(trained + validated), cache.disk.spare_capacity()
        notes.append(
            f"tiles   {needed / 1e9:.1f} GB in {cache.disk.folder}, "
            f"to decode {counted(len(trained + validated), 'large image')} only once"
        )
        # Until a mask is packed, it counts at two bytes a pixel.
        unpacked = 2 * max((math.prod(scaled_size(*size, spec.scale)) for size in train.sizes), default=0)
        if (kept := sum(total + unpacked <= room for total in accumulate(trained))) < len(trained):
            cure = "Free some of that disk, or name another folder with SEGCLI_CACHE_DIR"
            if room == disk_cache.FILLED_SHARE * disk_cache.cap():
                cure = f"Set {disk_cache.CAP_VARIABLE}={math.ceil(1.1 * (needed + unpacked) / 1e9)}"
            dataset.warnings.append(
                f"The cache has room for about {kept} of the {len(trained)} large training images. "
                "The others are decoded again for each crop, which is slow. "
                f"{cure}, or shrink them with data.scale."
            )
    return train, val


def _sizes(dataset: Dataset, split: Split | None) -> list[int]:
    """About the bytes that each large image takes. Masks take next to none."""
    if split is None or split.tiles is None:
        return []
    scale, stored = split.tiles.scale, (np.dtype(item.image.dtype) for item in dataset.everything.samples)
    depth = 1 if split.spec.eight_bit else 2 if scale == 1 and all(t.itemsize <= 2 for t in stored) else 4
    large = filter(split.tiles.wants, split.sizes)
    return [math.prod(scaled_size(*size, scale)) * split.spec.channels * depth for size in large]
