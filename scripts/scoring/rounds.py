"""Simulates rounds of labelling, with the images that `segcli suggest` chooses or with random ones.

python -m scripts.scoring.rounds DATA    # DATA holds the folders of runs.yaml
"""

import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scripts.scoring.results import read_runs
from segcli.config import compose
from segcli.data import IGNORE, Split, open_dataset
from segcli.data.io.decoding import Picture
from segcli.data.io.facts import image_facts
from segcli.features.probe import Probe, Sample, Tile, joined, sample, tiles_of
from segcli.labelling.choosing import Chooser, Doubts
from segcli.labelling.features import pretrained_model
from segcli.models.base import SegNet

RESULTS = Path(__file__).with_name("rounds.jsonl")
SETS, SEEDS = ("CamVid", "leaves"), (0, 1, 2)
LABELS = (5, 10, 15, 20, 25, 40)  # The first are random for both strategies.
SAMPLED = 1500  # pixels of each labelled image
POOL_STRIDE, SCORING_STRIDE = 8, 4  # pixels


class Simulation:
    """The learner is the probe, which fits in seconds. Each image must fit in one tile."""

    def __init__(self, pool: Split, scored: Split, model: SegNet) -> None:
        self.pool, self.model, self.classes = pool, model, len(pool.spec.classes)
        self.samples: dict[int, Sample] = {}
        self.thumbnails, self.pool_tiles, self.scored = [], [], []
        for image, _ in map(pool.load, range(len(pool))):
            self.thumbnails.append(image_facts(Picture(image.permute(1, 2, 0).numpy())).thumbnail)
            self.pool_tiles.append(self._thinned(image, POOL_STRIDE))
        centres = slice(SCORING_STRIDE // 2, None, SCORING_STRIDE)
        for image, mask in map(scored.load, range(len(scored))):
            self.scored.append((self._thinned(image, SCORING_STRIDE), mask[centres, centres].long()))

    def _thinned(self, image: Tensor, stride: int) -> Tile:
        (tile,) = tiles_of(image, self.model)
        return tile.thinned(stride)

    def curve(self, strategy: str, seed: int) -> Iterator[tuple[int, float]]:
        order = np.random.default_rng(seed).permutation(len(self.pool)).tolist()
        labelled = order[: LABELS[0]]
        for wanted in (*LABELS[1:], None):
            probe = Probe.fit(joined([self._sample(index) for index in labelled]), self.classes)
            pixels = self.pool.class_pixels[labelled].sum(0)
            offsets = probe.offsets(torch.from_numpy(pixels / pixels.sum()))
            yield len(labelled), self._mean_iou(probe, offsets)
            if wanted is not None and strategy == "random":
                labelled = order[:wanted]
            elif wanted is not None:
                labelled += self._suggested(probe, offsets, labelled, wanted - len(labelled))

    def _sample(self, index: int) -> Sample:
        if index not in self.samples:
            image, mask = self.pool.load(index)
            (tile,) = tiles_of(image, self.model)
            self.samples[index] = sample(tile, mask, SAMPLED, np.random.default_rng(index))
        return self.samples[index]

    def _suggested(self, probe: Probe, offsets: Tensor, labelled: list[int], count: int) -> list[int]:
        left = [index for index in range(len(self.pool)) if index not in labelled]
        logits = (probe.logits(self.pool_tiles[index]) + offsets for index in left)
        chooser = Chooser(
            [Doubts.of([each.flatten(0, 1).T]) for each in logits],
            [self.thumbnails[index] for index in left],
            [self.thumbnails[index] for index in labelled],
            self.pool.spec.classes,
        )
        return [left[choice.image] for choice in islice(chooser, count)]

    def _mean_iou(self, probe: Probe, offsets: Tensor) -> float:
        confusion = torch.zeros(self.classes**2)
        for tile, truth in self.scored:
            pairs = truth * self.classes + (probe.logits(tile) + offsets).max(2).indices
            confusion += torch.bincount(pairs[truth != IGNORE], minlength=self.classes**2)
        confusion = confusion.view(self.classes, -1)
        return float((confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).nanmean())


def opened(name: str, data: Path) -> tuple[dict[str, Split], SegNet]:
    """A set of runs.yaml, and the encoder for it."""
    data_set = read_runs()[0][name]
    settings = ["model=dinov2", "device=cpu", "data.cache_mb=0", *data_set.settings]
    config = compose(settings, data_dir=data / data_set.folder)
    dataset = open_dataset(config.data)
    return dataset.splits, pretrained_model(config, dataset.spec, dataset.everything.sizes)


def main(data: Path) -> None:
    lines = []
    for name in SETS:
        splits, model = opened(name, data)
        simulation = Simulation(splits["train"], splits["test"], model)
        for seed in SEEDS:
            for strategy in ("random", "suggest"):
                for labels, miou in simulation.curve(strategy, seed):
                    row = {"data": name, "strategy": strategy, "labels": labels, "seed": seed}
                    lines.append(json.dumps(row | {"miou": round(miou, 4)}))
                    print(lines[-1], flush=True)
    RESULTS.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
