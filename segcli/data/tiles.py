"""A large image and its mask as mapped arrays, of which a crop reads only its own window."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

SEARCH_STEP = 4  # looking at every fourth pixel finds most classes in a sixteenth of the time
SEARCH_STEPS = (SEARCH_STEP, 1)


class TiledImage:
    """Sliced like a C×H×W tensor."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels, self.shape = pixels, pixels.shape

    def __getitem__(self, key: tuple[slice, slice, slice]) -> Tensor:
        dtype = np.uint8 if self._pixels.dtype == np.uint8 else np.float32
        return as_tensor(self._pixels[key].astype(dtype, order="C"))


class TiledMask:
    """Sliced like an H×W tensor. `row_counts` are rows × classes, for the grid of each search step."""

    def __init__(self, labels: np.ndarray, *row_counts: np.ndarray) -> None:
        self._labels, self._row_counts, self.shape = labels, row_counts, labels.shape

    def __getitem__(self, key: tuple[slice, slice]) -> Tensor:
        return as_tensor(self._labels[key].astype(np.promote_types(self._labels.dtype, np.int16)))

    def pixel_of_class(self, label: int, random: np.random.Generator) -> tuple[int, int] | None:
        """The pixel that a search of the whole mask would draw, found by reading one row."""
        for step, counts in zip(SEARCH_STEPS, self._row_counts, strict=True):
            totals = counts[:, label : label + 1].cumsum()
            if totals.any():
                place = random.choice(totals[-1])
                row = int(np.searchsorted(totals, place, "right"))
                columns = np.flatnonzero(self._labels[row * step, ::step].astype(np.int16) == label)
                # The place is counted back from the row's end.
                return row * step, int(columns[place - totals[row]]) * step
        return None


def as_tensor(array: np.ndarray) -> Tensor:
    import torch

    # What evaluation reads must stay usable for training.
    with torch.inference_mode(False):
        return torch.from_numpy(array)
