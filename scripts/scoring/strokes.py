"""Strokes drawn by a program from full masks, as a hurried person might: inside regions, off their edges."""

import numpy as np
from scipy import ndimage

WIDTH, LENGTH = 3, 50  # pixels
LARGEST_MARGIN, SMALLEST_REGION = 6, 100


def draw_strokes(mask: np.ndarray, random: np.random.Generator, per_class: int = 2) -> np.ndarray:
    """A mask of strokes, in which 0 is unknown and class i is i + 1. Negative labels get no stroke."""
    strokes = np.zeros(mask.shape, np.uint8)
    for label in np.unique(mask[mask >= 0]):
        if (region := mask == label).sum() < SMALLEST_REGION:
            continue
        for _ in range(per_class):
            strokes[stroke_in(region, random)] = label + 1
    return strokes


def stroke_in(region: np.ndarray, random: np.random.Generator) -> np.ndarray:
    depth = ndimage.distance_transform_edt(region)
    inside = depth >= min(LARGEST_MARGIN, depth.max() / 2)
    return ndimage.maximum_filter(_walk(inside, random), WIDTH) & region


def _walk(inside: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A line from a random pixel, which bends as little as it must to stay inside."""
    line = np.zeros_like(inside)
    place, heading = random.choice(np.argwhere(inside)).astype(float), random.uniform(0, 2 * np.pi)
    for _ in range(LENGTH):
        line[tuple(place.round().astype(int))] = True
        for turn in (random.normal(0, 0.05), 0.5, -0.5, 1, -1, 1.5, -1.5):
            ahead = place + np.array([np.sin(heading + turn), np.cos(heading + turn)])
            pixel = ahead.round().astype(int)
            if (pixel >= 0).all() and (pixel < inside.shape).all() and inside[tuple(pixel)]:
                place, heading = ahead, heading + turn
                break
    return line
