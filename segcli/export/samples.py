"""The images on which an exported file is compared with its model."""

from typing import NamedTuple

import torch
from torch import Tensor

from segcli import console
from segcli.checkpoint import Checkpoint
from segcli.data import DataSpec, open_dataset, shapes
from segcli.errors import UserError
from segcli.export.tracing import Size
from segcli.models.dense import reflect

COUNT = 4
LONGEST_SIDE = 512  # Larger images are cropped: more pixels would cost memory and show nothing new.
ODD_SIZE = (37, 53)


class Samples(NamedTuple):
    kind: str  # "validation" or "generated"
    images: list[Tensor]  # 1×C×H×W each
    odd_batch: Tensor | None  # shows that the batch and the size really are open


def choose(checkpoint: Checkpoint, size: Size | None) -> Samples:
    try:
        kind, images = "validation", _validation_images(checkpoint)
    except UserError as error:
        cause = str(error).splitlines()[0].partition(". ")[0].rstrip(".")
        console.note(f"The run's validation images are out of reach ({cause}), so generated ones stand in.")
        kind, images = "generated", [_generated(index, checkpoint.spec) for index in range(COUNT)]
    fitted = [_fit(image, size or _capped(image, checkpoint.spec.scale)) for image in images]
    odd_batch = None if size else torch.cat([_fit(images[index], ODD_SIZE) for index in (0, -1)])
    return Samples(kind, fitted, odd_batch)


def _validation_images(checkpoint: Checkpoint) -> list[Tensor]:
    split = open_dataset(checkpoint.config.data, checkpoint.spec).splits.get("val")
    if split is None:
        raise UserError("its data has no validation split")
    # Spread over the split, since neighbours are often frames of one video.
    indices = sorted({index * len(split) // COUNT for index in range(COUNT)})
    return [split.load(index)[0] for index in indices]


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


def _fit(image: Tensor, size: Size) -> Tensor:
    """A float32 batch of one: the middle of the image, extended by reflection where it is too small."""
    for dim, length in enumerate(size, start=1):
        spare = image.shape[dim] - length
        image = image.narrow(dim, spare // 2, length) if spare >= 0 else reflect(image, dim, 0, -spare)
    return image.float().contiguous()[None]
