"""Views: the augmented copies of the training images whose features are computed.

Features cannot be scaled afterwards, and only roughly mirrored, so such changes get new views. The first
round of views shows every image as it is, a large one in tiles. Later rounds augment, and cut at random
places. No view depends on the seed, so that all runs on the same images share their features.
"""

import math
import zlib
from dataclasses import replace
from itertools import product

import numpy as np
from torch import Tensor

from segcli.config import AugmentConfig
from segcli.data import MemoryBudget, Split, TiledMask
from segcli.features.probe import MIN_TILE, TILE, evenly_spaced
from segcli.training.planning.recipe import scaled_sizes
from segcli.training.sampling.augment import Augmenter, Size, pixel_of_class
from segcli.training.sampling.batches import class_chances
from segcli.training.targets.store import count_pixels


class Views:
    def __init__(self, split: Split, config: AugmentConfig, crop: Size = (0, 0), side: int = TILE) -> None:
        self.split, self.config, self.chances = split, config, class_chances(split)
        self.image_sizes = scaled_sizes(split, split.spec)
        self.grids = -(-self.image_sizes // np.maximum(crop, side))
        even = np.maximum(-(-self.image_sizes // self.grids), np.maximum(crop, min(MIN_TILE, side)))
        self.sizes = np.minimum(self.image_sizes, even)
        self.per_round = self.grids.prod(1)
        self._tiles: dict[int, list[tuple[slice, slice]]] = {}
        self.round = self._order()
        self._uncached = replace(split, budget=MemoryBudget(0))

    def _order(self) -> list[tuple[int, int]]:
        """Each view's image and its number there. Rare classes come early, since time may run out."""
        share = self.config.rare_classes
        weights = share * self._rarity(self.split.class_pixels > 0) + max(1 - share, 1e-6) / len(self.split)
        views = [(index, number) for index, count in enumerate(self.per_round) for number in range(count)]
        waits = np.random.default_rng(0).exponential(size=len(views)) / weights.repeat(self.per_round)
        # Every image's first view comes before any image's second.
        return [views[place] for place in np.lexsort((waits, [number for _, number in views]))]

    def image_of(self, number: int) -> int:
        return self.round[number % len(self.round)][0]

    def make(self, number: int) -> tuple[Tensor, Tensor]:
        turn, place = divmod(number, len(self.round))
        index, part = self.round[place]
        name = zlib.crc32(self.split.names[index].encode(errors="surrogateescape"))
        random, config = np.random.default_rng([name, turn, part]), self.config
        # Only an image that many views are cut from is worth keeping in memory.
        image, mask = (self.split if self.per_round[index] > 1 else self._uncached).open_scaled(index)
        if turn == 0:
            rows, columns = self._tiles_of(index, mask)[part]
            return image[:, rows, columns], mask[rows, columns]
        zoom = math.exp(random.uniform(*np.log(config.scale_range))) if config.scale else 1.0
        height, width = (
            np.minimum(np.ceil(np.array(mask.shape) * zoom), self.sizes[index]).astype(int).tolist()
        )
        focus, chances = None, self.chances * (self.split.class_pixels[index] > 0)
        if random.random() < config.rare_classes and chances.any():
            focus = pixel_of_class(mask, int(random.choice(len(chances), p=chances / chances.sum())), random)
        changes = replace(config, scale=True, scale_range=[zoom, zoom], hflip=False)
        image, mask = Augmenter(changes, self.split.spec, (height, width), 0).geometry(
            image, mask, random, focus
        )
        return (image.flip(-1), mask.flip(-1)) if config.hflip and turn % 2 else (image, mask)

    def _tiles_of(self, index: int, mask: Tensor | TiledMask) -> list[tuple[slice, slice]]:
        """Evenly spaced windows that cover the image. Those with rare classes come first."""
        if index not in self._tiles:
            rows, columns = map(evenly_spaced, mask.shape, self.sizes[index].tolist())
            tiles = list(product(rows, columns))
            counts = [count_pixels(mask[tile].numpy(), len(self.chances)) for tile in tiles]
            rarity = self._rarity(np.stack(counts)[:, 1:] > 0) * (self.config.rare_classes > 0)
            order = np.lexsort((np.random.default_rng(0).random(len(tiles)), -rarity))
            self._tiles[index] = [tiles[place] for place in order]
        return self._tiles[index]

    def _rarity(self, present: np.ndarray) -> np.ndarray:
        """Each class's chance, shared out between the rows that hold it."""
        return present @ (self.chances / np.maximum(present.sum(0), 1))

    def coverage(self, count: int) -> tuple[int, float]:
        """How many images the first `count` views show, and about which share of all pixels."""
        views = np.bincount([index for index, _ in self.round[:count]], minlength=len(self.split))
        areas = self.image_sizes.prod(1)
        return int(np.count_nonzero(views)), float(views / self.per_round @ areas / areas.sum())
