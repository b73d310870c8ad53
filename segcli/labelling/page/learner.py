"""The probe that follows the brush. It sees images as 8-bit RGB, and labels in the values of `Painted`."""

from collections.abc import Sequence

import numpy as np
import torch

from segcli.config import Config
from segcli.data import DataSpec
from segcli.features.probe import Probe, Sample, Tile, joined, sample_tiles, tiles_of
from segcli.features.spreading import DROPOUT, RATE, Spreader
from segcli.labelling.choosing import Doubts
from segcli.labelling.features import pretrained_model

SAMPLED = 1500  # labelled pixels of each image
OTHERS_SAMPLED = 8000  # from all images but the open one, whose newest stroke would drown among more
COLOUR_GAIN = 8  # A few steps would otherwise learn only the features, which miss small things.
SMOOTHING_ROUNDS = 10
DOUBT_STRIDE = 8  # pixels
_SPEC = DataSpec(("a", "b"), ((0, 0, 0),) * 2, channels=3, mean=(128.0,) * 3, std=(64.0,) * 3)


class Learner:
    def __init__(self, config: Config, size: tuple[int, int]) -> None:
        """`size` is that of a typical image."""
        self.model = pretrained_model(config, _SPEC, [size])
        self.samples: dict[str, Sample] = {}
        self.spreader: Spreader | None = None
        self._fits = 0

    def tiles(self, pixels: np.ndarray) -> list[Tile]:
        return list(tiles_of(torch.from_numpy(pixels).permute(2, 0, 1), self.model))

    def see(self, name: str, tiles: Sequence[Tile], labels: np.ndarray) -> None:
        """Replaces what was known of that image."""
        self.samples[name] = sample_tiles(tiles, _mask(labels), SAMPLED, np.random.default_rng(0))

    def fit(self, classes: int, open_image: str) -> None:
        """Leaves no `spreader` until two classes have labels."""
        samples, start = dict(self.samples), self.spreader.probe if self.spreader else None
        every = 1 + sum(len(each.labels) for each in samples.values()) // OTHERS_SAMPLED
        self._fits += 1
        some = slice(self._fits % every, None, every)
        chosen = [
            each if name == open_image else Sample._make(part[some] for part in each)
            for name, each in samples.items()
        ]
        if not chosen or len((sample := joined(chosen)).labels.unique()) < 2:
            self.spreader = None
            return
        probe = Probe.fit(sample, classes, RATE, DROPOUT, start, COLOUR_GAIN)
        # Strokes on mistakes say little about the classes' shares, so this only rules out the unpainted.
        self.spreader = Spreader(self.model, probe, probe.offsets(probe.shares))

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
