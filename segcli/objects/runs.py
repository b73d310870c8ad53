"""Maps as runs of equal pixels within rows, which are far fewer than the pixels."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Runs:
    """The stretches of each object within a row, object after object."""

    row: np.ndarray
    left: np.ndarray
    right: np.ndarray
    starts: np.ndarray
    """Where each object's runs start, and then their number."""

    @classmethod
    def of(cls, numbers: np.ndarray) -> "Runs":
        begins = np.ones(numbers.shape, bool)
        np.not_equal(numbers[:, 1:], numbers[:, :-1], out=begins[:, 1:])
        first = np.flatnonzero(begins)
        owners, lengths = numbers.ravel()[first], np.diff(first, append=numbers.size)
        order = np.argsort(owners, kind="stable")[np.count_nonzero(owners == 0) :]
        row, left = np.divmod(first[order], numbers.shape[1])
        starts = np.searchsorted(owners[order], np.arange(1, int(owners.max()) + 2))
        return cls(row, left, left + lengths[order], starts)

    def per_object(self, combine: np.ufunc, values: np.ndarray) -> np.ndarray:
        return combine.reduceat(values, self.starts[:-1])

    def one(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        own = slice(self.starts[index], self.starts[index + 1])
        return self.row[own], self.left[own], self.right[own]


def connected_parts(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """H×W numbers for the 8-connected parts of each label but 0, label after label, and each part's label.

    SciPy would take a pass over the pixels for each label.
    """
    runs, (height, width) = Runs.of(labels), labels.shape
    owners = labels[runs.row, runs.left]
    # All runs on one line, with gaps between the rows and between the labels.
    line = (owners.astype(np.int64) * (height + 1) + runs.row) * (width + 1)
    left, right, pairs = line + runs.left, line + runs.right, []
    # Of two runs that touch, one is the first that the other touches in that row.
    for step in (width + 1, -width - 1):
        first = right.searchsorted(left + step)
        touching = np.flatnonzero(np.append(left, np.iinfo(np.int64).max)[first] <= right + step)
        pairs.append([touching, first[touching]])
    roots = _lowest_joined(np.hstack(pairs), len(line))
    is_root = roots == np.arange(len(roots))
    numbers, changes = is_root.cumsum(dtype=np.int32)[roots], np.zeros(labels.size + 1, np.int32)
    changes[runs.row * width + runs.left] = numbers
    changes[runs.row * width + runs.right] -= numbers
    return changes.cumsum(dtype=np.int32, out=changes)[:-1].reshape(height, width), owners[is_root]


def _lowest_joined(pairs: np.ndarray, count: int) -> np.ndarray:
    """For each node, the lowest one that the 2×N pairs lead to."""
    roots = np.arange(count)
    while pairs.size:
        np.minimum.at(roots, pairs.max(0), pairs.min(0))
        while not np.array_equal(roots, further := roots[roots]):
            roots = further
        pairs = roots[pairs]
        pairs = pairs[:, pairs[0] != pairs[1]]
    return roots
