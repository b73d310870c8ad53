"""Spreads strokes over their whole images: between similar patches, then along the image's own edges."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segcli.data import IGNORE
from segcli.features.probe import (
    MAX_SAMPLED,
    STEP,
    Probe,
    Sample,
    Tile,
    joined,
    sample_tiles,
    stepped,
    tiles_of,
)
from segcli.models.base import SegNet

ANYWHERE_SAMPLED = 10_000
RATE, DROPOUT = 1e-3, 0.4  # Strokes touch few patches, which the usual probe would learn by heart.
# Small classes get as many strokes as large ones, and the probe is too sure for the plain correction of 1.
SHARE_CORRECTION = 2.0
DISTANCES = (1, 2, 4, 8)  # to the neighbours that are averaged, in the probe's steps
ROUNDS, COLOUR_TOLERANCE = 20, 0.1
MIN_PROBABILITY = 0.6


class Samples(NamedTuple):
    drawn: Sample
    anywhere: Sample  # for how much of the images each class covers


def samples_of(image: Tensor, mask: Tensor, model: SegNet, images: int, seed: int) -> Samples:
    """One image's part of the samples from that many."""
    random, tiles = np.random.default_rng(seed), list(tiles_of(image, model))
    drawn = sample_tiles(tiles, mask, MAX_SAMPLED / images, random)
    return Samples(drawn, sample_tiles(tiles, torch.zeros_like(mask), ANYWHERE_SAMPLED / images, random))


@dataclass(frozen=True)
class Spreader:
    model: SegNet
    probe: Probe
    offsets: Tensor

    @classmethod
    def fit(cls, samples: Sequence[Samples], model: SegNet) -> "Spreader":
        drawn, anywhere = map(joined, zip(*samples, strict=True))
        probe = Probe.fit(drawn, model.num_classes, RATE, DROPOUT)
        shares = probe.sample_logits(anywhere).softmax(1).mean(0)
        return cls(model, probe, SHARE_CORRECTION * probe.offsets(shares))

    def spread(self, image: Tensor, mask: Tensor) -> Tensor:
        """A label for every pixel that it is fairly sure of. The strokes stay as they are."""
        return self.spread_tiles(tiles_of(image, self.model), mask, ROUNDS, MIN_PROBABILITY)

    def spread_tiles(
        self, tiles: Iterable[Tile], mask: Tensor, rounds: int, min_probability: float
    ) -> Tensor:
        strokes = stepped(mask)
        labels = torch.empty_like(mask)
        for tile in tiles:
            probabilities = (self.probe.logits(tile) + self.offsets).softmax(-1)
            colours = tile.colours[..., : self.model.in_channels]
            smooth = _smoothed(probabilities, colours, strokes[tile.region], rounds)
            top, found = _at_every_pixel(smooth).max(0)
            found[top < min_probability] = IGNORE
            part = labels[tuple(slice(STEP * side.start, STEP * side.stop) for side in tile.region)]
            part.copy_(found[: part.shape[0], : part.shape[1]])
        return torch.where(mask == IGNORE, labels, mask)


def _at_every_pixel(values: Tensor) -> Tensor:
    """A step's value belongs to its first pixel, not to its centre."""
    padded = F.pad(values[None], (0, 1, 0, 1), mode="replicate")
    size = [STEP * side + 1 for side in values.shape[1:]]
    return F.interpolate(padded, size, mode="bilinear", align_corners=True)[0, :, :-1, :-1]


def _smoothed(probabilities: Tensor, colours: Tensor, strokes: Tensor, rounds: int) -> Tensor:
    """K×h×w from h×w×K: averaged among neighbours of like colour, round after round. Strokes hold."""
    probabilities, colours = (each.permute(2, 0, 1).contiguous() for each in (probabilities, colours))
    reach, (height, width) = max(DISTANCES), strokes.shape
    shifts = [
        (reach + down * distance, reach + across * distance)
        for distance, down, across in product(DISTANCES, (-1, 0, 1), (-1, 0, 1))
        if down or across
    ]

    def neighbours(values: Tensor) -> list[Tensor]:
        padded = F.pad(values, [reach] * 4, mode="replicate")
        return [padded[:, top : top + height, left : left + width] for top, left in shifts]

    differences = torch.stack([(other - colours).abs().mean(0) for other in neighbours(colours)])
    weights = (-differences / (COLOUR_TOLERANCE * differences.mean(0) + 1e-6)).softmax(0)
    rows, columns = (strokes != IGNORE).nonzero(as_tuple=True)
    drawn = F.one_hot(strokes[rows, columns].long(), len(probabilities)).T.float()
    for _ in range(rounds):
        probabilities[:, rows, columns] = drawn
        around, probabilities = neighbours(probabilities), torch.zeros_like(probabilities)
        for other, weight in zip(around, weights, strict=True):
            probabilities.addcmul_(other, weight)
    return probabilities
