"""Finds near-duplicates, such as video frames and re-saved copies, by their thumbnails."""

from collections.abc import Iterator, Sequence

import numpy as np

_SIDE = 16
_LEAST_CORRELATION = 0.95
_BLOCK = 1024
_ORDERS = 12


def thumbnail(grey: np.ndarray) -> str:
    """16×16 levels in hex, stretched so that exposure does not matter. Empty for a tiny or flat image."""
    if min(grey.shape) < _SIDE:
        return ""
    for _ in range(2):
        edges = np.arange(_SIDE + 1) * len(grey) // _SIDE
        grey = np.add.reduceat(grey, edges[:-1]).T / (edges[1:] - edges[:-1])
    grey -= grey.min()
    return (grey * (255 / grey.max())).astype(np.uint8).tobytes().hex() if grey.max() > 1e-9 else ""


def near_duplicates(thumbnails: Sequence[str]) -> Iterator[list[int]]:
    """Sets of images that chains of near-duplicates connect. Sets may overlap."""
    known = np.flatnonzero([bool(text) for text in thumbnails])
    cells = np.frombuffer(bytes.fromhex("".join(thumbnails)), np.uint8).reshape(-1, _SIDE, _SIDE) // 2
    # Edges tell apart pictures that share only their layout, such as sky above road.
    steps = [np.diff(cells.astype(np.int8), axis=axis).reshape(-1, _SIDE * (_SIDE - 1)) for axis in (1, 2)]
    edges = np.concatenate(steps, 1)
    for block in _blocks(edges):
        # Sums of these small whole numbers are exact in float32, so every machine finds the same sets.
        vectors = edges[block].astype(np.float32)
        products = vectors @ vectors.T
        lengths = np.sqrt(products.diagonal())
        alike = products > _LEAST_CORRELATION * np.outer(lengths, lengths)
        waiting = alike.sum(1) > 1
        while waiting.any():
            members: list[int] = []
            reached = np.flatnonzero(waiting)[:1]
            while len(reached):
                waiting[reached] = False
                members += known[block[reached]].tolist()
                reached = np.flatnonzero(alike[reached].any(0) & waiting)
            yield members


def _blocks(edges: np.ndarray) -> Iterator[np.ndarray]:
    """The images to compare. A large set is taken in blocks, by name and by random hashes, to stay linear."""
    orders = [np.arange(len(edges))]
    if len(edges) > _BLOCK:
        planes = np.random.RandomState(0).randint(-1, 2, (edges.shape[1], _ORDERS * 16)).astype(np.float32)
        sides = (edges @ planes > 0).reshape(-1, _ORDERS, 16)
        orders += list(np.argsort(sides @ (1 << np.arange(16)), axis=0, kind="stable").T)
    for order in orders:
        yield from (order[start : start + _BLOCK + 1] for start in range(0, len(order), _BLOCK))
