"""Batches of crops that come with their features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from segcli.config import Config
from segcli.data import Split
from segcli.features.cache import FeatureCache
from segcli.models.base import SegNet
from segcli.models.dense import reflect
from segcli.training.sampling.augment import Size, cut, pixel_of_class
from segcli.training.sampling.batches import Batch, Batches


class FeatureBatches(Batches):
    """Crops of views, on the grid of their features. They are recoloured and mirrored, but not scaled."""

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
        # Mirrored features are nearly those of the mirror image, and stay on the grid if the crop fills it.
        # But they also say on which side their object's centre lies, which mirroring them would not change.
        mirrors = self.augmenter.config.hflip and not self.split.spec.instances
        mirrors = mirrors and self.augmenter.crop[1] % stride == 0
        return crop.map(lambda tensor: tensor.flip(-1)) if mirrors and random.random() < 0.5 else crop
