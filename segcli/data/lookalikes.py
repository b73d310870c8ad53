"""Finds copies and near-duplicates, such as re-saved photos and video frames, also mirrored or turned."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha1
from typing import NamedTuple

import numpy as np

_SIDE, _GRID = 16, 64
# Distances are 1 minus the correlation of two thumbnails' edges.
NEAR, COPY = 0.05, 0.01
_COPY_LEVELS = 3  # Saving again moves no cell of a thumbnail by more. A thing that has moved does.
_MAX_COPIES = 10  # More pictures that look the same come from a fixed camera.
_BLOCK = 1024
_ORDERS = 12
_POSE_MARGIN = 0.02
_PHOTO_LEVELS = 32


@lru_cache(maxsize=64)
def _places(length: int) -> np.ndarray:
    """The same from either end, so that a mirrored image gives a mirrored grid."""
    half = (2 * np.arange(_GRID // 2) + 1) * length // (2 * _GRID)
    return np.concatenate([half, length - 1 - half[::-1]])


def _grid(pixels: np.ndarray) -> np.ndarray:
    return pixels.take(_places(pixels.shape[0]), 0).take(_places(pixels.shape[1]), 1)


def _poses(squares: np.ndarray) -> list[np.ndarray]:
    """The eight ways to turn and mirror the last two axes."""
    return [
        side[..., ::down, ::across]
        for side in (squares, squares.swapaxes(-1, -2))
        for down in (1, -1)
        for across in (1, -1)
    ]


@lru_cache(maxsize=64)
def _cells(length: int) -> np.ndarray:
    """Length×16: the fraction of each pixel that lies in each cell, so a resized copy has the same cells."""
    edges, places = np.arange(_SIDE + 1) * length / _SIDE, np.arange(length)[:, None]
    return np.diff((edges - places).clip(0, 1))


def thumbnail(pixels: np.ndarray) -> str:
    """16×16 levels in hex, stretched so that exposure does not matter. Empty for a tiny or flat image."""
    height, width = pixels.shape[:2]
    if min(height, width) < _SIDE:
        return ""
    # Whole numbers add up exactly, so a turned image gives the very same levels.
    kind = np.float64 if pixels.dtype.itemsize > 1 else np.uint16 if height < 4000 else np.uint32
    strips = (pixels[i * height // _SIDE : -(-(i + 1) * height // _SIDE)] for i in range(_SIDE))
    if pixels.dtype.kind == "f":
        strips = (np.nan_to_num(strip, posinf=0, neginf=0) for strip in strips)
    rows = np.array([np.add.reduce(strip, 0, kind) for strip in strips], np.float64)
    grey = np.einsum("ijk->ij", rows.reshape(_SIDE, width, -1))
    if height % _SIDE:  # Two strips have counted the row on their border in full.
        borders, sixteenths = np.divmod(np.arange(1, _SIDE) * height, _SIDE)
        shared = np.nan_to_num(pixels[borders], posinf=0, neginf=0).reshape(_SIDE - 1, width, -1)
        shared = np.einsum("ijk->ij", shared, dtype=np.float64)
        grey[:-1] -= shared * (-sixteenths[:, None] % _SIDE / _SIDE)
        grey[1:] -= shared * (sixteenths[:, None] / _SIDE)
    grey = grey @ _cells(width) / (height * width / _SIDE**2)
    grey -= grey.min()
    return (grey * (255 / grey.max())).astype(np.uint8).tobytes().hex() if grey.max() > 1e-9 else ""


def _pose_free_hash(pixels: np.ndarray, thumbnail: str) -> str:
    """The same for a mirrored or turned image. The thumbnail covers what the grid misses."""
    grid = np.einsum("ijk->ij", np.atleast_3d(_grid(pixels)).astype("<f4"))
    poses = zip(_poses(grid), _poses(_levels([thumbnail])), strict=True)
    first = min(exact.tobytes() + coarse.tobytes() for exact, coarse in poses)
    return sha1(first + str(sorted(pixels.shape[:2])).encode()).hexdigest()[:12]


class Look(NamedTuple):
    """What the scan keeps of a pair, to compare it with others."""

    hash: str = ""
    mask_thumbnail: str = ""
    """Of the pixels that do not have the commonest label."""
    mask_is_photo: bool = False


def look_of(pixels: np.ndarray, image_thumbnail: str, codes: np.ndarray) -> Look:
    values, counts = np.unique(_grid(codes)[::2, ::2], return_counts=True)
    return Look(
        _pose_free_hash(pixels, image_thumbnail),
        thumbnail((codes != values[counts.argmax()]).view(np.uint8)),
        len(values) > _PHOTO_LEVELS and _is_photo(codes),
    )


def _is_photo(codes: np.ndarray) -> bool:
    """Labels fill areas, and after JPEG stay near a few levels. A photo's levels change, and spread."""
    rows, above = (codes[_places(len(codes)) - step] for step in (0, 1))
    flatness = max(np.mean(rows[:, 1:] == rows[:, :-1]), np.mean(rows == above))
    counts = np.histogram(rows >> 8 & 255 if rows.max() >> 16 else rows, 32)[0]
    objects = np.sort(counts[np.abs(np.arange(32) - counts.argmax()) > 2])
    return bool(flatness < 0.4 and objects[-3:].sum() < 0.75 * objects.sum())


def _levels(thumbnails: Sequence[str]) -> np.ndarray:
    text = "".join(each or "00" * _SIDE**2 for each in thumbnails)
    return np.frombuffer(bytes.fromhex(text), np.uint8).reshape(-1, _SIDE, _SIDE)


def _edges(levels: np.ndarray) -> np.ndarray:
    """They tell apart pictures that share only their layout, such as sky above road."""
    halved = (levels // 2).astype(np.int8)
    return np.hstack([np.diff(halved, axis=axis).reshape(-1, _SIDE * (_SIDE - 1)) for axis in (1, 2)])


def _correlations(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    # Sums of these small whole numbers are exact in float32, so every machine finds the same sets.
    first, second = rows.astype(np.float32), columns.astype(np.float32)
    products = first @ second.T
    products /= np.sqrt(np.einsum("ij,ij->i", first, first)).clip(1)[:, None]
    products /= np.sqrt(np.einsum("ij,ij->i", second, second)).clip(1)
    return products


def correlations(rows: Sequence[str], columns: Sequence[str]) -> np.ndarray:
    """Of the edges of two lists of thumbnails, as they stand."""
    return _correlations(_edges(_levels(rows)), _edges(_levels(columns)))


def _upright(thumbnails: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each image and its levels, turned so that the light lies towards one corner. A tie gives several."""
    levels = _levels(thumbnails)
    steps = 2.0 * np.arange(_SIDE) - _SIDE + 1
    ramp = 2 * steps[:, None] + steps
    poses = np.stack(_poses(levels), 1)
    leaning = poses.reshape(len(levels), 8, -1).astype(np.float32) @ ramp.ravel().astype(np.float32)
    margin = _POSE_MARGIN * np.linalg.norm(ramp) * _SIDE * levels.std((1, 2))
    images, chosen = np.nonzero(leaning > (leaning.max(1) - margin)[:, None])
    return images, poses[images, chosen]


def _blocks(thumbnails: Sequence[str]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Images to compare, and their levels. Large sets go by name and by random hashes, to stay linear."""
    if not any(thumbnails):
        return
    images, levels = _upright(thumbnails)
    edges = _edges(levels)
    orders, size = [np.arange(len(edges))], 2 * _BLOCK
    if len(edges) > size:
        planes = np.random.RandomState(0).randint(-1, 2, (edges.shape[1], _ORDERS * 16)).astype(np.float32)
        sides = (edges @ planes > 0).reshape(-1, _ORDERS, 16)
        orders += list(np.argsort(sides @ (1 << np.arange(16)), axis=0, kind="stable").T)
        size = _BLOCK // 2
    for order in orders:
        for start in range(0, len(order), size):
            yield images[block := order[start : start + size + 8]], levels[block]


def near_duplicates(thumbnails: Sequence[str]) -> Iterator[list[int]]:
    """Each image with those that are near it. The sets overlap."""
    for images, levels in _blocks(thumbnails):
        alike = _correlations(edges := _edges(levels), edges) > 1 - NEAR
        waiting = alike & (images[:, None] != images)
        for row in np.flatnonzero(waiting.any(1)):
            if waiting[row].any():
                members = np.flatnonzero(alike[row])
                waiting[np.ix_(members, members)] = False
                yield np.unique(images[members]).tolist()


def _largest_changes(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """In any cell of each pair of thumbnails, apart from brightness and contrast."""
    x, y = (each - each.mean((1, 2), keepdims=True) for each in (ours, theirs))
    gain = (x * y).sum((1, 2), keepdims=True) / (x * x).sum((1, 2), keepdims=True)
    return np.abs(y - gain * x).max((1, 2))


def distances(thumbnails: Sequence[str], originals: Sequence[str]) -> np.ndarray:
    """From each thumbnail to the nearest original, or 1. Under COPY, it is that picture saved again."""
    nearest, both = np.ones(len(thumbnails), np.float32), [*thumbnails, *originals]
    spread = [each for each in both[:: len(both) // 64 + 1] if each]
    if not (len(thumbnails) and len(originals)) or len(spread) < 2:
        return nearest
    for images, levels in _blocks(both):
        asked = images < len(thumbnails)
        if asked.any() and not asked.all():
            edges = _edges(levels)
            gaps = 1 - _correlations(edges[asked], edges[~asked])
            best, close = gaps.min(1), gaps.min(1) < COPY
            alike = _correlations(edges[asked][close], edges) > 1 - COPY
            crowds = np.array([len(np.unique(images[row])) for row in alike], int)
            moved = _largest_changes(levels[asked][close], levels[~asked][gaps[close].argmin(1)])
            best[close] += 2 * COPY * ((moved > _COPY_LEVELS) | (crowds > _MAX_COPIES))
            np.minimum.at(nearest, images[asked], best)
    # Parts in one fixture all look alike, so a twin must also be far nearer than the images are as a rule.
    typical = 1 - np.median(correlations(spread, spread)[np.triu_indices(len(spread), 1)])
    return np.where(nearest < typical / 10, nearest, 1)
