"""Chooses the images whose labels would teach a model most, from its own probabilities."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from segcli.data import near_duplicates

STRIDE = 4  # Every fourth pixel of every fourth row is looked at.
RARE_SHARE = 0.02
COVERED_AT_FIRST = 2.0  # average images. The less, the sooner a class gives way to the others.
NEAREST = 8  # images that a choice is checked against


class Doubts(NamedTuple):
    """What a model makes of one image, for each class."""

    area: np.ndarray  # the mean probability
    doubt: np.ndarray  # the mean of p × (1 − p): the share of the image that it expects to get wrong
    runner_up: np.ndarray  # the class that it hesitates with most

    @classmethod
    def of(cls, parts: Iterable[Tensor]) -> "Doubts":
        """From classes × pixels logits, in any number of parts."""
        together, pixels = np.zeros(()), 0
        for logits in parts:
            probabilities = logits.softmax(0)
            together = together + (probabilities @ probabilities.T).cpu().numpy()
            pixels += logits.shape[1]
        together /= max(pixels, 1)
        area = together.sum(1, np.float32)
        np.fill_diagonal(together, 0)
        return cls(area, together.sum(1, np.float32), together.argmax(1).astype(np.int16))


class Choice(NamedTuple):
    image: int  # its place among the doubts
    score: float
    reason: str


class Chooser:
    """Yields the images, most useful first. Each choice lowers the worth of those that teach the same."""

    def __init__(
        self,
        doubts: Sequence[Doubts],
        thumbnails: Sequence[str],
        labelled: Sequence[str],
        names: Sequence[str],
    ) -> None:
        """`labelled` holds the thumbnails of the images that have labels, and `names` the classes."""
        self.doubts, self.names = doubts, names
        self.thumbnails = [*thumbnails, *labelled]
        self.passed_over = 0

    def __iter__(self) -> Iterator[Choice]:
        area, doubt, _ = map(np.stack, zip(*self.doubts, strict=True))
        # A class counts by how much of it is in doubt, as it does in the mean IoU, however small it is.
        weights = doubt.mean(0) / (area.mean(0) + 1e-6)
        relative_doubt = doubt / (doubt.mean(0) + 1e-9)
        covered, looks = np.full(len(weights), COVERED_AT_FIRST), _looks(self.thumbnails)
        taken, waiting = list(range(len(area), len(looks))), np.ones(len(area), bool)
        while True:
            gains = weights * np.log1p(relative_doubt / covered)
            order = np.argsort(-gains.sum(1), kind="stable")
            for index in order[waiting[order]].tolist():
                waiting[index] = False
                if not self._has_twin(index, taken, looks):
                    break
                self.passed_over += 1
            else:
                return
            first = int(gains[index].argmax())
            reason = self._reason(index, first, relative_doubt[index, first], area[:, first].mean())
            yield Choice(index, float(gains[index].sum()), reason)
            taken.append(index)
            covered += relative_doubt[index]

    def _has_twin(self, index: int, taken: list[int], looks: np.ndarray) -> bool:
        """Against those taken only: by chains of neighbours, a whole video would be one image."""
        nearest = np.argsort(-(looks[taken] @ looks[index]))[:NEAREST]
        compared = [index, *(taken[place] for place in nearest)]
        return any(0 in alike for alike in near_duplicates([self.thumbnails[each] for each in compared]))

    def _reason(self, index: int, first: int, relative_doubt: float, share: float) -> str:
        if not self.doubts[index].doubt[first]:
            return "the model has no doubt about it"
        name, runner_up = self.names[first], self.names[self.doubts[index].runner_up[first]]
        rare = "the rare class " * bool(share < RARE_SHARE)
        return f"unsure between {rare}{name} and {runner_up}, {relative_doubt:.1f}× as much as on average"


def _looks(thumbnails: Sequence[str]) -> np.ndarray:
    """Vectors whose products are the thumbnails' correlations. A flat image is like no other."""
    length = max(map(len, thumbnails)) or 2
    levels = bytes.fromhex("".join(text or "0" * length for text in thumbnails))
    looks = np.frombuffer(levels, np.uint8).reshape(len(thumbnails), -1).astype(np.float32)
    looks -= looks.mean(1, keepdims=True)
    return looks / np.linalg.norm(looks, axis=1, keepdims=True).clip(1e-6)
