"""The maps by which a model tells objects apart: how labels become them, and how they become objects.

Each pixel of an object points towards its centre. Following those flows parts the foreground into basins.
A long, concave or large object may have several, so basins are joined again unless the model sees a
contact between them. Only `encode` needs torch.
"""

from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

MAPS = DOWN, RIGHT, CONTACT, CENTRE = range(4)
"""After the classes' logits: the flow's two components, and the logits of a contact and of a centre."""
MAX_NUMBER = 2**15 - 1
CONTACT_PIXELS = 2
# An object counts by its diameter and not by its area, or the small ones would not be learnt.
UNIT_DIAMETER, WEIGHT_LIMITS, BACKGROUND_WEIGHT = 30, (0.3, 3.0), 0.3
DIAGONAL_FROM = float(np.sin(np.pi / 8))
DOUBLINGS = 9  # of each path's length, which thus reaches 512 pixels
JOINING_ROUNDS = 4


def encode(numbers: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """N×4×h×w targets and N×h×w weights, from N×h×w object numbers that lie `stride` pixels apart.

    The background is 0, and what is unknown negative. Nothing here waits for a GPU.
    """
    import torch
    import torch.nn.functional as F

    (count, height, width), inside = numbers.shape, numbers > 0
    axes = (torch.arange(side, device=numbers.device) for side in (height, width))
    places = torch.stack([torch.ones_like(numbers[0]), *torch.meshgrid(*axes, indexing="ij")])
    owners = numbers.clamp(min=0).flatten(1)[:, None].expand(-1, 3, -1)
    sums = owners.new_zeros(count, 3, MAX_NUMBER + 1).scatter_add_(
        2, owners, places.flatten(1).expand_as(owners)
    )
    sums = sums.gather(2, owners).unflatten(2, (height, width)).float()
    offsets, radius = sums[:, 1:] / sums[:, :1] - places[1:], (sums[:, 0] / np.pi).sqrt()
    distance = offsets[:, 0].hypot(offsets[:, 1])
    flow = offsets / distance.clamp(min=1)[:, None]

    # Near its outline the flow turns inwards, which keeps it within a concave object.
    reach = max(CONTACT_PIXELS // stride, 1)
    own = numbers.float()
    padded = F.pad(own, [reach] * 4, mode="replicate")
    highest, lowest = own, own.where(inside, np.inf)
    for down, right in product((-1, 0, 1), repeat=2):
        other = padded.narrow(1, reach * (1 + down), height).narrow(2, reach * (1 + right), width)
        foreign = ((other != own) & (other >= 0)).float()
        flow[:, DOWN].sub_(foreign, alpha=down / 2)
        flow[:, RIGHT].sub_(foreign, alpha=right / 2)
        highest, lowest = highest.maximum(other), lowest.minimum(other.where(other > 0, np.inf))
    flow *= (inside / flow[:, 0].hypot(flow[:, 1]).clamp(min=1))[:, None]
    # A ring's centre lies outside it, so the pixels nearest to that stand in.
    owners, nearest = owners[:, 0], distance.new_full((count, MAX_NUMBER + 1), np.inf)
    distance -= nearest.scatter_reduce_(1, owners, distance.flatten(1), "amin").gather(1, owners).view_as(own)
    contact, centre = highest > lowest, inside / (1 + (1.5 * distance / radius) ** 4)
    weights = (UNIT_DIAMETER / (2 * stride * radius)).clamp(*WEIGHT_LIMITS)
    around = F.max_pool2d(weights * inside, 3, 1, 1)  # The gaps between objects count as they do.
    weights = weights.where(inside, around.clamp(min=BACKGROUND_WEIGHT)) * (numbers >= 0)
    return torch.cat([flow, contact[:, None], centre[:, None]], 1), weights


class Thresholds(NamedTuple):
    """Probabilities."""

    contact: float = 0.02
    """Basins are joined below this mean along their border."""
    centre: float = 0.6
    """An object is dropped unless one of its pixels is this likely to be a centre."""


class ObjectMaps(NamedTuple):
    """What a model says of one image beyond the classes."""

    values: np.ndarray
    """4×H×W. Without thresholds, the H×W numbers of objects that were saved."""
    thresholds: Thresholds | None


class Basins:
    """The parts of the foreground whose pixels flow to one place. Time and memory follow the pixels."""

    def __init__(self, foreground: np.ndarray, maps: np.ndarray) -> None:
        self.numbers, count = _follow(foreground, maps)
        self.centres = np.zeros(count + 1, np.float32)
        np.maximum.at(self.centres, self.numbers[foreground], _sigmoid(maps[CENTRE][foreground]))
        pairs, contacts = [], []
        for one, other in (np.s_[:-1, :], np.s_[1:, :]), (np.s_[:, :-1], np.s_[:, 1:]):
            border = (self.numbers[one] != self.numbers[other]) & foreground[one] & foreground[other]
            pairs.append([self.numbers[one][border], self.numbers[other][border]])
            contacts.append(_sigmoid(maps[CONTACT][one][border]) + _sigmoid(maps[CONTACT][other][border]))
        self._pairs, self._contacts = np.concatenate(pairs, 1), np.concatenate(contacts) / 2

    def joined(self, contact: float) -> tuple[np.ndarray, np.ndarray]:
        """The object of each basin, and the likeliest centre of each object. Both start with the background.

        The weakest borders go first, and the others are then averaged anew. Otherwise one short border
        between two small basins would join two objects.
        """
        from scipy.sparse import coo_array, csgraph

        owners, count = np.arange(len(self.centres), dtype=np.int32), len(self.centres)
        for level in np.linspace(0, contact, JOINING_ROUNDS + 1)[1:]:
            pairs = np.sort(owners[self._pairs], 0).astype(np.int64)
            borders, places = np.unique(pairs[0] * count + pairs[1], return_inverse=True)
            weak = borders[np.bincount(places, self._contacts) < level * np.bincount(places)]
            graph = coo_array((np.ones(len(weak)), np.divmod(weak, count)), shape=(count, count))
            count, merged = csgraph.connected_components(graph, directed=False)
            owners = merged[owners]
        centres = np.zeros(count, np.float32)
        np.maximum.at(centres, owners, self.centres)
        return owners, centres


def decode(foreground: np.ndarray, maps: ObjectMaps) -> np.ndarray:
    """H×W object numbers, from 1 without gaps."""
    if (thresholds := maps.thresholds) is None:
        numbers = maps.values * foreground
        return np.union1d(0, numbers).searchsorted(numbers).astype(np.int32)
    basins = Basins(foreground, maps.values)
    owners, centres = basins.joined(thresholds.contact)
    kept = np.append(False, centres[1:] >= thresholds.centre)
    return (kept.cumsum(dtype=np.int32) * kept)[owners][basins.numbers]


def _follow(foreground: np.ndarray, maps: np.ndarray) -> tuple[np.ndarray, int]:
    """Each pixel steps to the neighbour that it points at. Paths that end side by side share a basin."""
    from scipy import ndimage

    padded = np.pad(foreground, 1)
    places = np.flatnonzero(padded).astype(np.min_scalar_type(-padded.size - 1))
    own = np.arange(len(places), dtype=np.int32)
    numbers = np.full(padded.size, -1, np.int32)
    numbers[places] = own
    down, right = (maps[axis][foreground].astype(np.float32) for axis in (DOWN, RIGHT))
    length = np.hypot(down, right) * DIAGONAL_FROM
    steps = [(part > length).astype(places.dtype) - (part < -length) for part in (down, right)]
    ends = numbers[places + steps[0] * padded.shape[1] + steps[1]]
    ends = np.where(ends < 0, own, ends)
    del down, right, length, steps
    for _ in range(DOUBLINGS):
        ends = ends[ends]
    ends = places[ends]
    padded[:] = False
    padded.flat[ends] = True
    count = ndimage.label(padded, np.ones((3, 3)), output=numbers.reshape(padded.shape))
    basins = np.zeros(foreground.shape, np.int32)
    basins[foreground] = numbers[ends]
    return basins, count


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logits.astype(np.float32) / 2)) / 2
