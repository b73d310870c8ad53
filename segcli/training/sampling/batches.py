"""The stream of training batches.

Sample number n depends only on the seed and on n. So the position in the stream is all that a
checkpoint has to hold, and the number of loader processes cannot change a result.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from segcli.config import Config
from segcli.data import DataSpec, Split
from segcli.models.geometry import Geometry
from segcli.models.loss import align_target
from segcli.training.sampling.augment import Augmenter, Size, pixel_of_class
from segcli.training.targets.objects import unpack

_ORDER, _SAMPLE = 0, 1  # keep the two random streams apart


class Batch(NamedTuple):
    image: Tensor  # N×C×H×W pixel values
    target: Tensor  # N×H×W class indices
    features: Tensor | None = None  # the frozen encoder's, where they are cached
    numbers: Tensor | None = None  # N×H×W object numbers, as `flows.encode` takes them

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return Batch._make(None if tensor is None else change(tensor) for tensor in self)

    def finished(self, spec: DataSpec, geometry: Geometry) -> "Batch":
        """With its masks aligned to the model's outputs, and parted into classes and objects."""
        target = align_target(self.target, geometry)
        if not spec.instances:
            return self._replace(target=target)
        classes, numbers = unpack(target, spec)
        return self._replace(target=classes, numbers=numbers)


def class_chances(split: Split) -> np.ndarray:
    """How often each class is the one that a crop is placed on."""
    pixels = split.class_pixels.sum(0)
    rarity = np.divide(1, np.sqrt(pixels), out=np.zeros(len(pixels)), where=pixels > 0)
    # Capped, so that a class that is in a few images only is not shown until they are learnt by heart.
    rarity *= np.minimum((split.class_pixels > 0).mean(0) * 10, 1)
    return rarity / (rarity.sum() or 1)


class Batches(Dataset[Batch]):
    """`batches[n]` is the batch that starts at sample n."""

    def __init__(self, split: Split, spec: DataSpec, config: Config, crop: Size, geometry: Geometry) -> None:
        assert config.train.batch_size is not None
        self.split, self.geometry, self.seed = split, geometry, config.seed
        self.batch_size, self.channels = config.train.batch_size, spec.channels
        self.augmenter = Augmenter(config.augment, spec, crop, geometry.border)
        self.class_chances = class_chances(split)
        self.rare_share = config.augment.rare_classes if self.class_chances.any() else 0.0
        self._object_counts = np.array([sample.object_count or 1 for sample in split.samples])
        self._epoch, self._order = -1, np.empty(0, dtype=np.int64)

    def __getitem__(self, first: int) -> Batch:
        batch = self._empty()
        for slot in range(self.batch_size):
            index, label, random = self.choose(first + slot)
            for tensor, part in zip(batch, self._crop(index, label, random), strict=True):
                if tensor is not None and part is not None:
                    tensor[slot] = part
            self.augmenter.recolor_(batch.image[slot], random)
        return batch.finished(self.split.spec, self.geometry)

    def choose(self, number: int) -> tuple[int, int | None, np.random.Generator]:
        """A sample's image, the class that it is placed on, and the generator for the rest of its chance."""
        random, label = np.random.default_rng([self.seed, _SAMPLE, number]), None
        if random.random() < self.rare_share:
            label = int(random.choice(len(self.class_chances), p=self.class_chances))
            holders, chances = np.flatnonzero(self.split.class_pixels[:, label]), None
            if self.split.spec.instances:  # Scores count objects, most of which lie in a few crowded images.
                chances = self._object_counts[holders] / self._object_counts[holders].sum()
            index = int(random.choice(holders, p=chances))
        else:
            index = self._shuffled(number)
            # Most crops would hold no stroke.
            if self.split.spec.partial and (drawn := self.split.class_pixels[index]).any():
                label = int(random.choice(len(drawn), p=drawn / drawn.sum()))
        return index, label, random

    def _empty(self) -> Batch:
        size = self.augmenter.size
        images = torch.empty(self.batch_size, self.channels, *size, memory_format=torch.channels_last)
        return Batch(images, torch.empty(self.batch_size, *size, dtype=torch.int64))

    def _crop(self, index: int, label: int | None, random: np.random.Generator) -> Batch:
        """One sample, without the batch axis. Given a `label`, it holds a pixel of that class."""
        image, mask = self.split.open_scaled(index)
        focus = None if label is None else pixel_of_class(mask, label, random)
        return Batch(*self.augmenter.geometry(image, mask, random, focus))

    def _shuffled(self, number: int) -> int:
        epoch, position = divmod(number, len(self.split))
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self.seed, _ORDER, epoch]).permutation(len(self.split))
        return int(self._order[position])
