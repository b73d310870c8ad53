"""A trained model's answers as labels."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segcli import checkpoint
from segcli.checkpoint import Checkpoint
from segcli.data import DataSpec, match_classes
from segcli.errors import UserError
from segcli.objects import ObjectRules, find_objects, flows
from segcli.prediction import Network, Segmenter
from segcli.prediction.segmenter import Block
from segcli.training.targets.objects import pack
from segcli.wording import some

# Above 1, a teacher's first choice is drawn more often than its probability says.
SHARPNESS = 2.0
SECOND_LOOK_ZOOM = 4 / 3


def open_teacher(path: str, spec: DataSpec) -> Checkpoint:
    teacher = checkpoint.load(path)
    order = match_classes(spec, teacher.spec)
    if len(order) != len(teacher.spec.classes) or set(order) != set(range(len(order))):
        differences = {
            "lacks": [
                name for index, name in enumerate(spec.classes) if order[index] in (None, *order[:index])
            ],
            "also has": [name for index, name in enumerate(teacher.spec.classes) if index not in order],
        }
        raise UserError(
            f"The teacher {path} has other classes than this data: it "
            f"{', and '.join(f'{verb} {some(names)}' for verb, names in differences.items() if names)}. "
            "Give the --data and the data settings that it was trained with, or train a teacher on this data."
        )
    if teacher.spec.channels != spec.channels:
        bands = ",".join(map(str, teacher.spec.bands))
        cure = f"'data.bands=[{bands}]'" if bands else f"data.channels={teacher.spec.channels}"
        raise UserError(
            f"The teacher {path} takes {teacher.spec.channels}-channel images, but this data has "
            f"{spec.channels}. Set {cure}, or train a teacher on this data."
        )
    if spec.instances and not teacher.spec.instances:
        raise UserError(
            f"The teacher {path} does not tell touching objects apart, as this data's labels do. "
            "Train a teacher on this data, or set data.instances=false."
        )
    if teacher.spec.eight_bit != spec.eight_bit:
        raise UserError(
            f"The teacher {path} was trained on images of another bit depth than this data has. "
            "Train a teacher on this data."
        )
    return teacher


@dataclass(frozen=True)
class Teacher:
    segmenter: Segmenter
    order: list[int]  # the teacher's index of each of the student's classes
    with_objects: bool = False

    @classmethod
    def on(cls, device: torch.device, teacher: Checkpoint, spec: DataSpec) -> "Teacher":
        segmenter = Segmenter(Network.from_model(teacher.model.to(device), device), teacher.spec)
        return cls(segmenter, [index or 0 for index in match_classes(spec, teacher.spec)], spec.instances)

    def looking_twice(self, mirrored: bool) -> "Teacher":
        """Averaged with its answer for an enlarged copy. The mean is better than the teacher itself."""
        once, axes = self.segmenter.network, [-1] * mirrored

        def run(image: Tensor) -> Tensor:
            enlarged = F.interpolate(image, scale_factor=SECOND_LOOK_ZOOM, mode="bilinear").flip(axes)
            second = F.interpolate(once.run(enlarged).flip(axes), image.shape[2:], mode="bilinear")
            if mirrored and once.object_thresholds:
                second[:, len(self.order) + flows.RIGHT] *= -1
            return (once.run(image) + second) / 2

        twice = replace(once, run=run, width=round(once.width * SECOND_LOOK_ZOOM**2))
        return replace(self, segmenter=replace(self.segmenter, network=twice))

    def labels(self, image: Tensor, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Its first choices, and labels drawn from its two likeliest classes by their odds.

        Over a few pixels the drawn labels teach what its probabilities would, and they take a mask's room,
        its augmentations and its losses. A student of objects gets the teacher's objects instead.
        """
        first, drawn = (torch.empty(image.shape[1:], dtype=torch.int16) for _ in range(2))

        def look(block: Block) -> None:
            region, logits = block.region, block.logits[self.order]
            top, best = logits.max(0, keepdim=True)
            runner_up, second = logits.scatter_(0, best, -torch.inf).max(0)
            odds = (SHARPNESS * (top[0] - runner_up)).sigmoid().cpu()
            first[region] = best[0]
            drawn[region] = torch.where(
                torch.rand(odds.shape, generator=random) < odds, first[region], second.cpu()
            )

        mask, maps = self.segmenter.gather(image, look)
        if not self.with_objects:
            return first, drawn
        found = find_objects(mask.numpy(), self.segmenter.spec, ObjectRules().finder(None), maps)
        classes = np.argsort(self.order).astype(np.int16)[found.mask]
        return first, torch.from_numpy(pack(classes, found.numbers))
