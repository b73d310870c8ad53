"""The images of `--unlabelled`, without any that the model is validated or tested on."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segcli.data import (
    IGNORE,
    Dataset,
    DataSpec,
    ImageFacts,
    MemoryBudget,
    Notes,
    Sample,
    Split,
    check_depth,
    decoding_for,
    is_mask_folder,
    near_duplicates,
    scan_samples,
    split_of,
    statistics,
)
from segcli.errors import UserError
from segcli.prediction.inputs import images_in, read_input
from segcli.wording import counted, some

HELD_OUT = ("val", "test")


@dataclass(frozen=True)
class UnlabelledImage:
    file: Path

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.file,)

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
    own, found = _files_of(dataset), {str(file.relative_to(folder)): file for file in images_in(folder)}
    parents = {name: Path(name).parent.as_posix() for name in found}
    left_out = {
        "part of the labelled data": [name for name, file in found.items() if file.resolve() in own],
        "in a folder of masks": [name for name in found if is_mask_folder(parents[name])],
        "in a validation or test folder": [name for name in found if split_of(parents[name]) in HELD_OUT],
    }
    unread = set().union(*left_out.values())
    # Imported here so that other runs do not wait for SciPy to load.
    from segcli.prediction.destination import is_predicted_mask

    results = {name for name in found.keys() - unread if is_predicted_mask(found[name])}
    left_out["written by predict"] = sorted(results)
    unread |= results
    images = _scanned(folder, [name for name in found if name not in unread], dataset.spec)
    left_out |= _copies(images, dataset)
    notes = []
    for reason, names in left_out.items():
        if names := [name for name in names if found.pop(name, None)]:
            notes.append(f"left out, {reason}: {counted(len(names), 'file')} ({some(names, 2)})")
    if not found:
        raise UserError(
            f"--unlabelled {folder} holds no images to learn from"
            f"{''.join(f'; {note}' for note in notes)}. Give a folder of new images, such as .jpg or .png."
        )
    counts = np.zeros(len(dataset.spec.classes) + 1, np.int64)
    samples = [
        Sample(n, source=UnlabelledImage(file), image=images[n], counts=counts) for n, file in found.items()
    ]
    split = Split(dataset.spec, samples, MemoryBudget(0))
    return Pool(split, [images[name].digest for name in found], notes)


def _files_of(dataset: Dataset) -> set[Path]:
    return {Path(file).resolve() for sample in dataset.everything.samples for file in sample.files}


def _scanned(folder: Path, names: list[str], spec: DataSpec) -> dict[str, ImageFacts]:
    pairs = [Sample(name, images=(str(folder / name),)) for name in names]
    images, notes = {}, Notes()
    # A key of its own, or this scan would replace that of labelled data in the same folder.
    for name, result in zip(
        names, scan_samples(f"{folder}/unlabelled", pairs, decoding_for(spec)), strict=True
    ):
        if isinstance(result, list):
            notes.problems += result
        else:
            check_depth(result[0].dtype, spec, folder / name)
            images[name] = result[0]
    if images:
        paths = [str(folder / name) for name in images]
        statistics.check_images(paths, list(images.values()), spec.channels, notes)
    if problems := notes.problems:
        raise UserError(
            f"--unlabelled {folder} has files that cannot be used:\n  "
            + "\n  ".join([*problems[:20], *[f"and {len(problems) - 20} more."] * (len(problems) > 20)])
        )
    return images


def _copies(images: dict[str, ImageFacts], dataset: Dataset) -> dict[str, list[str]]:
    splits = (dataset.splits[kind] for kind in HELD_OUT if kind in dataset.splits)
    items = [sample for split in splits for sample in split.samples]
    held_out = [item.image for item in items]
    held_out += [item.scene.whole.image for item in items if item.scene]
    names, digests = list(images), {image.digest for image in held_out}
    alike = {name for name in names if images[name].digest in digests}
    for group in near_duplicates([image.thumbnail for image in (*images.values(), *held_out)]):
        if max(group) >= len(names):
            alike.update(names[index] for index in group if index < len(names))
    first = {image.digest: name for name, image in reversed(images.items())}
    first |= {item.image.digest: "" for item in dataset.everything.samples}
    return {
        "like a validation or test image": sorted(alike),
        "a copy of another image": [name for name in names if first[images[name].digest] != name],
    }
