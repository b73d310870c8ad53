"""A training set that lies on the GPU, and is cut and augmented there in whole batches.

Decoding and augmenting crop by crop on the host would keep a fast card waiting.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from segcli import machine
from segcli.data import IGNORE, MemoryBudget, Split
from segcli.errors import UserError
from segcli.training.planning.recipe import scaled_sizes
from segcli.training.sampling.augment import ClassPixels
from segcli.training.sampling.batches import Batch, Batches
from segcli.training.sampling.plans import Plan, Plans, Stored

# Decoding holds so many copies of an image at once, and may take this share of the host's memory.
DECODED_COPIES, DECODING_SHARE = 4, 0.25


@dataclass(frozen=True)
class ResidentSet:
    pixels: Tensor  # all pixels × C
    labels: Tensor
    images: list[Stored]

    @staticmethod
    def bytes_for(split: Split) -> int:
        return _bytes_per_pixel(split) * int(scaled_sizes(split, split.spec).prod(1).sum())

    @classmethod
    def load(
        cls, split: Split, device: torch.device, threads: int, advance: Callable[[], object] | None = None
    ) -> "ResidentSet":
        """Decodes each image once. The host keeps only where its classes lie."""
        areas = scaled_sizes(split, split.spec).prod(1)
        starts, uncached = (areas.cumsum() - areas).tolist(), replace(split, budget=MemoryBudget(0))
        pixels = torch.empty(int(areas.sum()), split.spec.channels, dtype=_pixel_type(split), device=device)
        labels = torch.empty(len(pixels), dtype=_label_type(split), device=device)

        def store(index: int) -> Stored:
            image, mask = uncached.load_scaled(index)
            if mask.numel() > areas[index]:
                raise UserError(f"{split.names[index]} has grown since the run began. Put it back as it was.")
            if image.is_floating_point() and split.spec.eight_bit:  # Only unlabelled images can be.
                image = image.round().clamp_(0, 255)
            span = slice(starts[index], starts[index] + mask.numel())
            pixels[span], labels[span] = image.flatten(1).T, mask.flatten()
            present = np.flatnonzero(split.class_pixels[index]).tolist()
            classes = {label: ClassPixels.find(mask, label) for label in present}
            return Stored(span.start, (mask.shape[0], mask.shape[1]), classes)

        images, pool = [], ThreadPoolExecutor(min(threads, _decodable_at_once(split)))
        try:
            for stored in pool.map(store, range(len(split))):
                images.append(stored)
                if advance is not None:
                    advance()
        finally:
            pool.shutdown(cancel_futures=True)
        return cls(pixels, labels, images)


def _pixel_type(split: Split) -> torch.dtype:
    return torch.uint8 if split.spec.eight_bit else torch.float32


def _label_type(split: Split) -> torch.dtype:
    return torch.int32 if split.spec.instances else torch.int16


def _bytes_per_pixel(split: Split) -> int:
    return split.spec.channels * _pixel_type(split).itemsize + _label_type(split).itemsize


def _decodable_at_once(split: Split) -> int:
    largest = DECODED_COPIES * _bytes_per_pixel(split) * max(height * width for height, width in split.sizes)
    return max(int(DECODING_SHARE * machine.usable_memory() / machine.local_processes() / largest), 1)


class ResidentBatches:
    """The same samples as `batches`, but for rounding, made on the set's device without waiting for it."""

    def __init__(self, batches: Batches, stored: ResidentSet) -> None:
        self.stored, self.plans = stored, Plans(batches, stored.images)
        self.augmenter, self.geometry = batches.augmenter, batches.geometry
        self.batch_size, self.spec = batches.batch_size, batches.split.spec

    def __getitem__(self, first: int) -> Batch:
        return self.make(self.plans[first])

    def make(self, plan: Plan) -> Batch:
        pixels = self.stored.pixels
        plan = plan.map(lambda tensor: tensor.to(pixels.device, non_blocking=True))
        *rows, (label_rows, rows_inside) = zip(plan.rows[..., None], plan.row_weights[..., None], strict=True)
        *columns, (label_columns, columns_inside) = zip(
            plan.columns[:, :, None], plan.column_weights[:, :, None], strict=True
        )
        target = self.stored.labels[label_rows + label_columns]
        target.masked_fill_(rows_inside * columns_inside == 0, IGNORE)
        image = torch.zeros(*target.shape, pixels.shape[1], device=pixels.device)
        for (row, row_weight), (column, column_weight) in product(rows, columns):
            image.addcmul_(pixels[row + column], (row_weight * column_weight)[..., None])
        image = image.permute(0, 3, 1, 2)

        if self.augmenter.config.rotate:
            grid = F.affine_grid(
                plan.rotations, [*image.shape[:2], *self.augmenter.size], align_corners=False
            )
            image = F.grid_sample(image, grid, align_corners=False)
            grid = grid.double() if self.spec.instances else grid  # Float32 cannot hold their numbers.
            target = F.grid_sample(target[:, None].to(grid), grid, "nearest", align_corners=False)[:, 0]
        gain, offset = plan.colors.unbind(1)
        image = image.mul_(gain).add_(offset).contiguous(memory_format=torch.channels_last)
        return Batch(image, target.long()).finished(self.spec, self.geometry)
