"""Writes a data set of any length, with images of CamVid's size."""

from pathlib import Path

import numpy as np
from PIL import Image

from segcli.data import shapes

HEIGHT, WIDTH = 360, 480
DRAWINGS = 40


def write_data(root: Path, train_images: int, val_images: int) -> None:
    """Every image differs: each is one of a few drawings, shifted by its own offset."""
    drawings = [shapes.draw(index, WIDTH) for index in range(DRAWINGS)]
    for index in range(train_images + val_images):
        split = "train" if index < train_images else "val"
        shift, drawing = divmod(index, DRAWINGS)
        image, mask = (np.roll(array, (37 * shift, shift), (0, 1))[:HEIGHT] for array in drawings[drawing])
        for folder, array, suffix in (("images", image, "jpg"), ("masks", mask, "png")):
            path = root / folder / split / f"{index:05}.{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array.astype(np.uint8)).save(path, compress_level=1)
