"""Writes part of a data set, whatever its format, as plain images and masks."""

import shutil
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from segcli.config.data import DataConfig
from segcli.data import IGNORE, Dataset, Split, open_dataset
from segcli.errors import UserError

ENTRY_BYTES = 512  # more than a file's header takes in a compressed archive
SPARE_BYTES = 20_000  # for the folders and the class table


def write_slice(dataset: Dataset, folder: Path, room: int) -> dict[str, int]:
    """The same share of each split, drawn at random, in at most `room` bytes. Returns the splits' sizes."""
    random = np.random.default_rng(0)
    queue = sorted(
        (place / len(split), name, int(index))
        for name, split in dataset.splits.items()
        for place, index in enumerate(random.permutation(len(split)))
    )
    chosen: dict[str, list[int]] = {name: [] for name in dataset.splits}
    room -= SPARE_BYTES
    for _, name, index in queue:
        files = _write_pair(dataset.splits[name], index, folder / name)
        room -= sum(file.stat().st_size + ENTRY_BYTES for file in files)
        if room < 0:
            for file in files:
                file.unlink()
            break
        chosen[name].append(index)
    if not all(chosen.values()):
        raise UserError("The pack has no room for an image of each split. Raise --megabytes, or add less.")
    (folder / "classes.txt").write_text("".join(f"{name}\n" for name in dataset.spec.titles), "utf-8")
    _require_same_labels(dataset, chosen, folder)
    return {name: len(indices) for name, indices in chosen.items()}


def _write_pair(split: Split, index: int, folder: Path) -> tuple[Path, Path]:
    sample, spec = split.samples[index], split.spec
    pixels, classes = sample.arrays(spec)
    source = Path(sample.images[0])
    image, mask = (folder / kind / f"{index:06d}.png" for kind in ("images", "masks"))
    for file in (image, mask):
        file.parent.mkdir(parents=True, exist_ok=True)
    if len(sample.images) == 1 and spec.eight_bit and source.suffix.lower() in (".jpg", ".jpeg", ".png"):
        image = Path(shutil.copyfile(source, image.with_suffix(source.suffix)))
    else:
        image = image.with_suffix(".tif")
        bands, order = (pixels, "contig") if pixels.shape[2] > 1 else (pixels[..., 0], None)
        tifffile.imwrite(image, bands, compression="zlib", photometric="minisblack", planarconfig=order)
    kind = np.uint8 if len(spec.classes) < 255 else np.uint16
    Image.fromarray(np.where(classes == IGNORE, kind(np.iinfo(kind).max), classes.astype(kind))).save(mask)
    return image, mask


def _require_same_labels(dataset: Dataset, chosen: dict[str, list[int]], folder: Path) -> None:
    """A few masks can read differently from many, such as when all hold only 0 and 255."""
    written = open_dataset(DataConfig(root=str(folder)))
    pixels = sum(dataset.splits[name].class_pixels[indices].sum(0) for name, indices in chosen.items())
    if not np.array_equal(written.everything.class_pixels.sum(0), pixels):
        raise UserError("So few images would be read with other classes. Raise --megabytes, or add less.")
