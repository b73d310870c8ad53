"""The images of `--unlabelled`, without any that the model is validated or tested on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segcli.data import IGNORE, Dataset, DataSpec, MemoryBudget, Split, unlabelled_samples
from segcli.errors import UserError
from segcli.prediction.inputs import images_in, read_input
from segcli.wording import counted, some


@dataclass(frozen=True)
class UnlabelledImage:
    file: Path

    def arrays(self, spec: DataSpec) -> tuple[np.ndarray, np.ndarray]:
        """The mask only tells where the image holds no data."""
        image = read_input(self.file, spec)
        mask = np.zeros(image.pixels.shape[1:], np.int16)
        if image.no_data is not None:
            mask[image.no_data] = IGNORE
        return image.pixels.permute(1, 2, 0).numpy(), mask


class Pool(NamedTuple):
    split: Split
    digests: list[str]
    notes: list[str]


def open_pool(folder: Path, dataset: Dataset) -> Pool:
    if not folder.is_dir():
        raise UserError(f"--unlabelled {folder} is not a folder. Give a folder of images.")
    # Imported here so that other runs do not wait for SciPy to load.
    from segcli.prediction.destination import is_predicted_mask

    found = {file.relative_to(folder).as_posix(): file for file in images_in(folder)}
    results = {name for name, file in found.items() if is_predicted_mask(file)}
    samples, left_out = unlabelled_samples(folder, [name for name in found if name not in results], dataset)
    notes = []
    for reason, names in {"written by predict": sorted(results), **left_out}.items():
        if names := [name for name in names if found.pop(name, None)]:
            notes.append(f"left out, {reason}: {counted(len(names), 'file')} ({some(names, 2)})")
    if not samples:
        raise UserError(
            f"--unlabelled {folder} holds no images to learn from"
            f"{''.join(f'; {note}' for note in notes)}. Give a folder of new images, such as .jpg or .png."
        )
    counts = np.zeros(len(dataset.spec.classes) + 1, np.int64)
    samples = [replace(s, source=UnlabelledImage(found[s.name]), counts=counts) for s in samples]
    return Pool(Split(dataset.spec, samples, MemoryBudget(0)), [s.image.digest for s in samples], notes)
