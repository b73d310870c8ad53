"""Batches of crops that come with their features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from segcli.config import Config
from segcli.data import IGNORE, Split
from segcli.features.cache import FeatureCache
from segcli.models.base import SegNet
from segcli.models.dense import reflect
from segcli.training.sampling.augment import Size, cut, pixel_of_class
from segcli.training.sampling.batches import Batch, Batches

COMPARED_VIEWS = 32
UPRIGHT_DIFFERENCE = 0.2  # the share of one half's pixels that would have to change class to match the other


class FeatureBatches(Batches):
    """Crops of views, on the grid of their features. They are recoloured and turned, but not scaled."""

    def __init__(
        self,
        views: Split,
        files: Sequence[Path],
        config: Config,
        crop: Size,
        model: SegNet,
        cache: FeatureCache,
    ) -> None:
        super().__init__(views, views.spec, config, crop, model.geometry)
        self.files, self.cache, self.encoder_input = files, cache, model.encoder_input
        self.cells = [-(-side // cache.stride) for side in crop]
        # Flipped features are nearly those of the flipped image, and stay on the grid if the crop fills it.
        # But they also say on which side their object's centre lies, which flipping them would not change.
        mirrors = config.augment.hflip and not views.spec.instances
        turns = mirrors and not _is_upright(views)
        wanted = {-1: mirrors, -2: turns}
        self.flips = [axis for axis in wanted if wanted[axis] and crop[axis] % cache.stride == 0]
        self.transposes = turns and crop[0] == crop[1]

    def _empty(self) -> Batch:
        shape = self.batch_size, self.cache.encoder.out_channels, *self.cells
        return super()._empty()._replace(features=torch.empty(shape, memory_format=torch.channels_last))

    def _crop(self, index: int, label: int | None, random: np.random.Generator) -> Batch:
        image, mask = self.split.load_scaled(index)
        focus = None if label is None else pixel_of_class(mask, label, random)
        stride = self.cache.stride
        grid = [-(-side // stride) for side in mask.shape]
        top, left = (
            max(
                self.augmenter.start(grid[axis], self.cells[axis], focus and focus[axis] // stride, random), 0
            )
            for axis in (0, 1)
        )
        window = slice(top, top + self.cells[0]), slice(left, left + self.cells[1])
        if (features := self.cache.window(self.files[index], *window)) is None:
            features = self.cache(self.encoder_input(image[None]))[0].permute(1, 2, 0)[window]
        features = features.permute(2, 0, 1)
        for axis in (1, 2):
            if missing := self.cells[axis - 1] - features.shape[axis]:
                features = reflect(features, axis, 0, missing)
        crop = Batch(*cut(image, mask, (top * stride, left * stride), self.augmenter.crop), features)
        axes = [axis for axis in self.flips if random.random() < 0.5]
        transposed = self.transposes and random.random() < 0.5
        return crop.map(lambda tensor: tensor.flip(axes).mT if transposed else tensor.flip(axes))


def _is_upright(views: Split) -> bool:
    """Whether upper and lower halves hold other classes, as in a street and not under a microscope."""
    halves = np.zeros((2, len(views.spec.classes)))
    for index in range(min(len(views), COMPARED_VIEWS)):
        for counts, half in zip(halves, np.array_split(views.load(index)[1].numpy(), 2), strict=True):
            counts += np.bincount(half[half != IGNORE], minlength=len(counts))
    upper, lower = halves / np.maximum(halves.sum(1, keepdims=True), 1)
    return bool(np.abs(upper - lower).sum() / 2 > UPRIGHT_DIFFERENCE)
