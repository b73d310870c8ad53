"""A small classifier of single pixels, from a frozen encoder's features and the colours around each pixel.

It fits in seconds, so it serves where a whole model would take too long: behind the brush, and to audit.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.data import IGNORE
from segcli.models.base import SegNet
from segcli.prediction.regions import Region

TILE, MIN_TILE = 640, 384  # in pixels. The least holds the recipe's largest crop.
STEP = 2  # Every second pixel of every second row is classified.
SURROUNDINGS = (3, 9)  # The sides, in steps, of the squares that a pixel is compared with.
MAX_SAMPLED = 60_000  # pixels, which take 140 MB
HIDDEN, DROPOUT = 48, 0.1
BATCH, STEPS, RATE, WEIGHT_DECAY = 512, 400, 4e-3, 0.05
WARM_STEPS, WARM_SHRINK = 80, 0.8  # Shrinking lets a warm start forget labels that have been erased.


class Tile(NamedTuple):
    region: Region  # in the image at every `STEP`
    tokens: Tensor  # rows × columns × channels
    colours: Tensor  # h × w × channels: the standardised pixel, then how it differs from its surroundings
    steps_per_token: int

    def thinned(self, stride: int) -> "Tile":
        """Small enough to keep many: it classifies one pixel in `stride` along each axis."""
        skip = stride // STEP
        first = [min(skip // 2, side - 1) for side in self.colours.shape]
        colours = self.colours[first[0] :: skip, first[1] :: skip].clone()
        return Tile(self.region, self.tokens.half(), colours, self.steps_per_token // skip)

    def enlarged(self, values: Tensor) -> Tensor:
        """From values for each token to values for each classified pixel."""
        maps = F.interpolate(
            values.permute(2, 0, 1)[None], scale_factor=self.steps_per_token, mode="bilinear"
        )
        return maps[0].permute(1, 2, 0)[: self.colours.shape[0], : self.colours.shape[1]]


class Sample(NamedTuple):
    tokens: Tensor
    colours: Tensor
    labels: Tensor


def joined(samples: Sequence[Sample]) -> Sample:
    return Sample._make(map(torch.cat, zip(*samples, strict=True)))


def evenly_spaced(length: int, side: int, min_side: int = MIN_TILE) -> list[slice]:
    """The fewest equal windows of at most that side that cover an axis, with little overlap."""
    count = -(-length // side)
    side = min(max(-(-length // count), min_side), side, length)
    return [slice(start, start + side) for start in np.linspace(0, length - side, count).astype(int).tolist()]


def tiles_of(image: Tensor, model: SegNet) -> Iterator[Tile]:
    """Cut as the first views of training are, so that both find the same features in the cache."""
    assert model.feature_stride is not None
    device = model.normalize.mean.device
    for rows, columns in product(*(evenly_spaced(length, TILE) for length in image.shape[1:])):
        part = image[None, :, rows, columns].to(device)
        with torch.no_grad():
            tokens = model.features(part)[0]
        # A tile that starts between two steps is out by a pixel. Rounding up keeps the last step covered.
        pixels = model.normalize(part)[:, :, ::STEP, ::STEP].cpu()
        around = [pixels - _box_mean(pixels, width) for width in SURROUNDINGS]
        top, left = (math.ceil(each.start / STEP) for each in (rows, columns))
        yield Tile(
            (slice(top, top + pixels.shape[2]), slice(left, left + pixels.shape[3])),
            tokens.permute(1, 2, 0).cpu(),
            torch.cat([pixels, *around], 1)[0].permute(1, 2, 0),
            model.feature_stride // STEP,
        )


def _box_mean(pixels: Tensor, width: int) -> Tensor:
    for window in ((width, 1), (1, width)):
        padding = [side // 2 for side in window]
        pixels = F.avg_pool2d(pixels, window, 1, padding, count_include_pad=False)
    return pixels


def sample(tile: Tile, mask: Tensor, count: int, random: np.random.Generator) -> Sample:
    """Up to `count` labelled pixels, with each class by the root of its size. `mask` is the whole image's."""
    labels = stepped(mask)[tile.region].numpy()
    rows, columns = np.nonzero(labels != IGNORE)
    classes = labels[rows, columns]
    waits = random.exponential(size=len(classes)) * np.sqrt(np.bincount(classes))[classes]
    chosen = waits.argpartition(count)[:count] if count < len(waits) else slice(None)
    places = torch.from_numpy(np.stack([rows[chosen], columns[chosen]]))
    last = torch.tensor(tile.tokens.shape[:2])[:, None] - 1
    between = ((places + 0.5) / tile.steps_per_token - 0.5).clamp(min=0).minimum(last)
    before, after, (down, across) = between.floor().long(), between.ceil().long(), between.frac()[..., None]
    upper, lower = (
        tile.tokens[row, before[1]].lerp(tile.tokens[row, after[1]], across) for row in (before[0], after[0])
    )
    colours = tile.colours[places[0], places[1]]
    return Sample(upper.lerp(lower, down).half(), colours, torch.from_numpy(classes[chosen]).long())


def sample_tiles(tiles: Iterable[Tile], mask: Tensor, count: float, random: np.random.Generator) -> Sample:
    """About `count` labelled pixels of a whole image."""
    labelled = stepped(mask) != IGNORE
    per_pixel = count / max(int(labelled.sum()), 1)
    counted = ((tile, math.ceil(per_pixel * int(labelled[tile.region].sum()))) for tile in tiles)
    return joined([sample(tile, mask, wanted, random) for tile, wanted in counted])


def stepped(mask: Tensor) -> Tensor:
    """The labels of the classified pixels. One that has none takes a neighbour's, so no thin line is lost."""
    labels = mask[::STEP, ::STEP]
    if not (labels == IGNORE).any():
        return labels
    nearby = F.max_pool2d(mask[None].float(), STEP, ceil_mode=True)[0].to(mask.dtype)
    return torch.where(labels == IGNORE, nearby, labels)


def _linear(inputs: int, outputs: int, random: torch.Generator, bias: bool = True) -> nn.Linear:
    """With torch's usual initial weights, but leaving the process's random numbers alone."""
    layer = nn.utils.skip_init(nn.Linear, inputs, outputs, bias)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -(inputs**-0.5), inputs**-0.5, random)
    return layer


class Probe(nn.Module):
    shares: Tensor  # of each class in the sample that it was fitted on

    def __init__(self, sample: Sample, classes: int, random: torch.Generator) -> None:
        super().__init__()
        self.from_tokens = _linear(sample.tokens.shape[1], HIDDEN + classes, random)
        self.from_colours = _linear(sample.colours.shape[1], HIDDEN, random, bias=False)
        self.classifier = _linear(HIDDEN, classes, random)
        counts = torch.bincount(sample.labels, minlength=classes)
        self.shares = counts / counts.sum()
        self.centre, self.spread = (each[::8].float() for each in (sample.tokens, sample.colours))
        self.centre, self.spread = self.centre.mean(0), self.spread.square().mean(0).sqrt() + 1e-3

    @classmethod
    @torch.enable_grad()
    def fit(
        cls,
        sample: Sample,
        classes: int,
        rate: float = RATE,
        dropout: float = DROPOUT,
        start: "Probe | None" = None,
        colour_gain: float = 1,
    ) -> "Probe":
        """Takes a fraction of the steps from a `start` that has the same classes."""
        random = torch.Generator().manual_seed(0)
        probe = cls(sample, classes, random)
        probe.spread /= colour_gain
        steps = STEPS
        if start is not None and len(start.shares) == classes:
            probe.load_state_dict({name: WARM_SHRINK * value for name, value in start.state_dict().items()})
            steps = WARM_STEPS
        optimizer = torch.optim.AdamW(probe.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True)
        for step, chosen in enumerate(torch.randint(len(sample.labels), (steps, BATCH), generator=random)):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            kept = torch.empty_like(probe.centre).bernoulli_(1 - dropout, generator=random) / (1 - dropout)
            mixed = probe.from_tokens(sample.tokens[chosen].float().sub_(probe.centre).mul_(kept / 4))
            F.cross_entropy(probe._classify(mixed, sample.colours[chosen]), sample.labels[chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return probe.requires_grad_(False)

    def logits(self, tile: Tile) -> Tensor:
        """h × w × classes. The first layer is linear, so it can run before the tokens are interpolated."""
        return self._classify(tile.enlarged(self.from_tokens((tile.tokens - self.centre) / 4)), tile.colours)

    def sample_logits(self, sample: Sample) -> Tensor:
        return self._classify(self.from_tokens((sample.tokens - self.centre) / 4), sample.colours)

    def offsets(self, shares: Tensor) -> Tensor:
        """What to add to the logits where the classes have these shares, rather than the sample's."""
        return torch.where(self.shares > 0, (shares.clamp(min=1e-9) / self.shares).log(), -30).float()

    def _classify(self, mixed: Tensor, colours: Tensor) -> Tensor:
        hidden = (mixed[..., :HIDDEN] + self.from_colours(colours / self.spread)).relu()
        return mixed[..., HIDDEN:] + self.classifier(hidden)
