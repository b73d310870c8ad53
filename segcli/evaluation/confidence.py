"""Whether probabilities mean what they say, and the temperature at which they do so best."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from segcli.data import IGNORE

BINS = 15
STEP = 5  # Every fifth pixel of every fifth row is looked at.
TEMPERATURES = 2 ** np.linspace(-1, 2, 10)


@dataclass(frozen=True)
class Confidence:
    """Sums over pixels, so those of images and shards add up."""

    bins: NDArray[np.float64]
    """For each range of the top probability: the pixels, and the sum of it less the right pixels."""
    losses: NDArray[np.float64]
    """The negative log-likelihood at each of `TEMPERATURES`."""

    @classmethod
    def none(cls) -> "Confidence":
        return cls(np.zeros((2, BINS)), np.zeros(len(TEMPERATURES)))

    @classmethod
    def of(cls, logits: Tensor, truth: Tensor) -> "Confidence":
        """From K×h×w logits and h×w labels."""
        labels = truth[::STEP, ::STEP].long()
        logits, labels = logits[:, ::STEP, ::STEP].cpu()[:, labels != IGNORE], labels[labels != IGNORE]
        top, chosen = logits.max(0)
        below = (logits - top).clamp_(min=-40)  # Smaller powers would be denormal, which is slow.
        true = below.gather(0, labels[None])[0]
        losses = [((below / t).exp_().sum(0).log_() - true / t).sum() for t in TEMPERATURES.tolist()]
        confidence = below.exp().sum(0).reciprocal().nan_to_num(0).double().numpy()
        places = np.minimum(confidence * BINS, BINS - 1).astype(int)
        excess = confidence - (chosen == labels).numpy()
        bins = np.stack([np.bincount(places, weights, BINS) for weights in (None, excess)], dtype=np.float64)
        return cls(bins, torch.stack(losses).double().numpy())

    def __add__(self, other: "Confidence") -> "Confidence":
        return Confidence(self.bins + other.bins, self.losses + other.losses)

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between the top probability and the accuracy."""
        pixels, excess = self.bins
        return float(np.abs(excess).sum() / pixels.sum()) if pixels.any() else math.nan

    @property
    def best_temperature(self) -> float:
        """The lowest point of a parabola through the three best that were tried."""
        if not (self.losses.any() and np.isfinite(self.losses).all()):
            return 1.0
        best = int(self.losses.argmin())
        if not 0 < best < len(TEMPERATURES) - 1:
            return float(TEMPERATURES[best])
        before, at, after = self.losses[best - 1 : best + 2]
        offset = (before - after) / (2 * (before - 2 * at + after))
        return round(float(TEMPERATURES[best] * (TEMPERATURES[1] / TEMPERATURES[0]) ** offset), 3)
