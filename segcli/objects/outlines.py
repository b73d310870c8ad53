"""Outlines along the pixels' edges. Unless they are simplified, they give the mask back exactly."""

from typing import Any

import numpy as np
import shapely
from shapely.ops import orient

from segcli.objects.runs import Runs

# In pixels: how far a simplified outline may stray, and the area of the smallest hole that it keeps.
TOLERANCE, MIN_HOLE = 1.0, 16


def outline(runs: Runs, index: int) -> Any:
    """A valid polygon with its holes, or several where pixels meet only at a corner."""
    row, left, right = runs.one(index)
    joined = shapely.union_all(shapely.box(left, row, right, row + 1))
    return shapely.simplify(joined, 0, preserve_topology=False)


def through_pixels(ring: Any) -> list[list[int]]:
    """The outermost pixels within a ring, for tools whose polygons include their own outline."""
    corners = shapely.get_coordinates(orient(shapely.Polygon(ring)))
    along = np.sign(np.diff(corners, axis=0))
    inward = along[:, ::-1] * [-1, 1]
    ends = np.stack([corners[:-1] + (along + inward - 1) / 2, corners[1:] + (inward - along - 1) / 2], 1)
    pixels = ends.reshape(-1, 2).astype(int)
    distinct = pixels[(pixels != np.roll(pixels, 1, 0)).any(1)]
    # A single pixel or a line keeps its four corners, since a polygon needs three.
    return (distinct if len(distinct) > 2 else pixels[::2]).tolist()


def simplified(ring: Any) -> list[Any]:
    """As `through_pixels`, with few enough points to drag by hand."""
    # Cutting corners shrinks a round object by about the half pixel that such a tool adds.
    corners = shapely.get_coordinates(shapely.simplify(shapely.Polygon(ring), TOLERANCE))[:-1] - 0.5
    return min(through_pixels(ring), corners.tolist(), key=len)


def column_runs(runs: Runs, index: int, height: int, width: int) -> list[int]:
    """COCO's run lengths: uncovered and covered pixels in turn, down the columns."""
    row, left, right = runs.one(index)
    lengths = right - left
    columns = np.arange(lengths.sum()) + (left - lengths.cumsum() + lengths).repeat(lengths)
    places = np.sort(columns * height + row.repeat(lengths))
    changes = np.setxor1d(places, places + 1, assume_unique=True)
    return np.diff(changes, prepend=0, append=height * width).tolist()
