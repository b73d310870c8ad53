import csv
from dataclasses import replace
from pathlib import Path

import numpy as np

from segcli.data.io.pixel_size import PixelSize
from segcli.data.spec import LabelRules
from segcli.objects import Finder, find_objects
from segcli.objects.measuring import measure
from tests.prediction.helpers import spec_of

SPEC = replace(spec_of(), classes=("background", "pore", "=crack"), labels=LabelRules(named=True))
PIXELS = PixelSize()
UTM_KEYS = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)


def picture_of(mask, seed=0):
    """What the `predict` fixture's model turns back into `mask`."""
    picture = np.random.default_rng(seed).integers(1, 256, (*mask.shape, 3), dtype=np.uint8)
    picture[..., 0] = mask * 100
    return picture


def disc(x, y, radius, size=(64, 64)):
    rows, columns = np.indices(size)
    return np.hypot(columns - x, rows - y) <= radius


def records(mask, pixel=PIXELS, fewest=0, split=False):
    mask = np.asarray(mask, np.uint8)
    found = find_objects(mask, SPEC, Finder(pixel, fewest, split))
    return list(measure(found, SPEC, pixel, np.full(mask.shape, 255, np.uint8)).records())


def rows(path="out/objects/objects.csv"):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def placed(side=0.5, corner=(500_000, 4_000_000), keys=UTM_KEYS):
    return [
        (33550, "d", 3, (side, side, 0.0), True),
        (33922, "d", 6, (0, 0, 0, *corner, 0), True),
        (34735, "H", len(keys), keys, True),
    ]


def touching_pairs(seed):
    """An image of three pairs of touching discs, and its mask of six numbers."""
    random = np.random.default_rng(seed)
    numbers, light = np.zeros((64, 64), np.uint8), np.zeros((64, 64))
    for pair, centre in enumerate([(16, 16), (46, 18), (30, 46)]):
        angle, (x, y) = random.uniform(0, np.pi), centre + random.integers(-1, 2, 2)
        for side, step in enumerate((-6, 6), 1):
            place = x + step * np.cos(angle), y + step * np.sin(angle)
            numbers[disc(*place, 7)] = 2 * pair + side
            light += 50 * disc(*place, 4)
    return (random.integers(0, 60, (64, 64)) + 120 * (numbers > 0) + light).astype(np.uint8), numbers
