"""The images on which an exported file is calibrated, and compared with its model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from segcli import console
from segcli.checkpoint import Checkpoint
from segcli.data import DataSpec, Split, open_dataset, shapes
from segcli.errors import UserError
from segcli.export.tracing import Size
from segcli.files import expand_home
from segcli.models.dense import reflect
from segcli.wording import counted

COUNT = 4
CALIBRATION_IMAGES, CALIBRATED_CLASSES = 48, 16
LONGEST_SIDE = 512  # Larger images are cropped: more pixels would cost memory and show nothing new.
ODD_SIZE = (37, 53)


class Samples(NamedTuple):
    kind: str  # "validation" or "generated"
    images: list[Tensor]  # 1×C×H×W each
    odd_batch: Tensor | None  # shows that the batch and the size really are open

    @property
    def batches(self) -> list[Tensor]:
        return self.images if self.odd_batch is None else [*self.images, self.odd_batch]


def with_data_at(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    data = replace(checkpoint.config.data, root=str(expand_home(folder).resolve()))
    open_dataset(data, checkpoint.spec)  # A wrong folder is an error, not a reason to use generated images.
    return replace(checkpoint, config=replace(checkpoint.config, data=data))


def choose(checkpoint: Checkpoint, size: Size | None) -> Samples:
    try:
        kind, images = "validation", _validation_images(checkpoint)
    except UserError as error:
        console.note(
            f"The run's validation images are out of reach ({_cause(error)}), so generated ones stand in."
        )
        kind, images = "generated", [_generated(index, checkpoint.spec) for index in range(COUNT)]
    fitted = [fit(image, size or _capped(image, checkpoint.spec.scale)) for image in images]
    odd_batch = None if size else torch.cat([fit(images[index], ODD_SIZE) for index in (0, -1)])
    return Samples(kind, fitted, odd_batch)


def _validation_images(checkpoint: Checkpoint) -> list[Tensor]:
    split = open_dataset(checkpoint.config.data, checkpoint.spec).splits.get("val")
    if split is None:
        raise UserError("its data has no validation split")
    return [split.load(index)[0] for index in spread(split, COUNT)]


def spread(split: Split, count: int) -> list[int]:
    """At most `count` indices, far apart, since neighbours are often frames of one video."""
    return sorted({index * len(split) // count for index in range(count)})


class Int8Splits(NamedTuple):
    calibration: Split
    check: Split
    name: str | None  # that of `check`; None if the model has learnt every image, so that none can be scored


def for_int8(checkpoint: Checkpoint) -> Int8Splits:
    """From the data that the run was trained on, for which nothing can stand in."""
    config = checkpoint.config.data
    try:
        dataset = open_dataset(replace(config, cache_mb=0), checkpoint.listed_spec)
        if "train" not in dataset.splits:
            raise UserError("it has no training split")
    except UserError as error:
        raise UserError(
            f"--int8 calibrates on the training images of {checkpoint.path}, which are out of reach "
            f"({_cause(error)}). Give their folder with --data DIR, or export without --int8."
        ) from None
    train = dataset.splits["train"]
    for name in (name for name in ("val", "test") if name in dataset.splits):
        unlearnt = dataset.unlearnt(dataset.splits[name])
        if learnt := len(dataset.splits[name]) - len(unlearnt):
            console.note(f"Not scored: {counted(learnt, 'image')} of {name} that the model has learnt from.")
        if len(unlearnt):
            return Int8Splits(train, unlearnt, name)
    return Int8Splits(train, train, None)


def for_calibration(split: Split, size: Size | None) -> Iterator[Tensor]:
    """Images from all over the split, and a view of each rare class, whose values would else be clipped."""
    for index in spread(split, CALIBRATION_IMAGES):
        image, _ = split.load(index)
        yield fit(image, size or _capped(image, split.spec.scale))
    totals = split.class_pixels.sum(0)
    for label in [label for label in totals.argsort() if totals[label]][:CALIBRATED_CLASSES]:
        image, mask = split.load(int(split.class_pixels[:, label].argmax()))
        places = (mask == label).nonzero()
        yield fit(image, size or _capped(image, split.spec.scale), places[len(places) // 2].tolist())


def _cause(error: UserError) -> str:
    return str(error).splitlines()[0].partition(". ")[0].rstrip(".")


def _generated(index: int, spec: DataSpec) -> Tensor:
    """A picture of the built-in set with a flat band, given the data's channels and statistics."""
    picture = torch.from_numpy(shapes.draw(index, 192)[0]).permute(2, 0, 1).float()
    picture[:, :48] = picture[:, :1, :1].clone()
    picture = picture[torch.arange(spec.channels) % 3]
    standard = (picture - picture.mean((1, 2), keepdim=True)) / picture.std((1, 2), keepdim=True)
    image = standard * torch.tensor(spec.std).view(-1, 1, 1) + torch.tensor(spec.mean).view(-1, 1, 1)
    return image.round().clamp(0, 255) if spec.eight_bit else image


def _capped(image: Tensor, scale: float) -> Size:
    longest = round(LONGEST_SIDE / max(scale, 0.5))
    return min(image.shape[1], longest), min(image.shape[2], longest)


def fit(image: Tensor, size: Size, centre: Sequence[int] | None = None) -> Tensor:
    """A float32 batch of one: the part around `centre` or the middle, reflected where it is too small."""
    for dim, length in enumerate(size, start=1):
        spare = image.shape[dim] - length
        start = spare // 2 if centre is None else min(max(centre[dim - 1] - length // 2, 0), spare)
        image = image.narrow(dim, start, length) if spare >= 0 else reflect(image, dim, 0, -spare)
    return image.float().contiguous()[None]
