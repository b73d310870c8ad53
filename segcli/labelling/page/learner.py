"""The probe that follows the brush. It sees images as 8-bit RGB, and labels in the values of `Painted`."""

from collections.abc import Sequence

import numpy as np
import torch

from segcli.config import Config
from segcli.data import DataSpec
from segcli.features.probe import Sample, Tile, tiles_of
from segcli.features.spreading import Samples, Spreader, sample_tiles
from segcli.labelling.choosing import Doubts
from segcli.labelling.features import pretrained_model

SAMPLED = (1500, 300)  # pixels of each image: labelled ones, and any
OTHERS_SAMPLED = 8000  # from all images but the open one, whose newest stroke would drown among more
SMOOTHING_ROUNDS = 4
DOUBT_STRIDE = 8  # pixels
_SPEC = DataSpec(("a", "b"), ((0, 0, 0),) * 2, channels=3, mean=(128.0,) * 3, std=(64.0,) * 3)


class Learner:
    def __init__(self, config: Config, size: tuple[int, int]) -> None:
        """`size` is that of a typical image."""
        self.model = pretrained_model(config, _SPEC, [size])
        self.samples: dict[str, Samples] = {}
        self.spreader: Spreader | None = None
        self._fits = 0

    def tiles(self, pixels: np.ndarray) -> list[Tile]:
        return list(tiles_of(torch.from_numpy(pixels).permute(2, 0, 1), self.model))

    def see(self, name: str, tiles: Sequence[Tile], labels: np.ndarray) -> None:
        """Replaces what was known of that image."""
        self.samples[name] = sample_tiles(tiles, _mask(labels), SAMPLED, seed=0)

    def fit(self, classes: int, open_image: str) -> None:
        """Leaves no `spreader` until two classes have labels."""
        samples, start = dict(self.samples), self.spreader and self.spreader.probe
        every = 1 + sum(len(each.drawn.labels) for each in samples.values()) // OTHERS_SAMPLED
        self._fits += 1
        some = slice(self._fits % every, None, every)
        chosen = [
            each
            if name == open_image
            else Samples._make(Sample._make(t[some] for t in part) for part in each)
            for name, each in samples.items()
        ]
        present = {label for each in chosen for label in each.drawn.labels.unique().tolist()}
        self.spreader = Spreader.fit(chosen, self.model, classes, start) if len(present) > 1 else None

    def predict(self, tiles: Sequence[Tile], labels: np.ndarray) -> np.ndarray | None:
        if self.spreader is None:
            return None
        found = self.spreader.spread_tiles(tiles, _mask(labels), SMOOTHING_ROUNDS, min_probability=0)
        return (found + 1).numpy().astype(np.uint8)

    def doubts(self, thinned: Sequence[Tile]) -> Doubts | None:
        if (spreader := self.spreader) is None:
            return None
        return Doubts.of((spreader.probe.logits(tile) + spreader.offsets).flatten(0, 1).T for tile in thinned)


def _mask(labels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(labels.astype(np.int16) - 1)
