"""How a GPU's memory is divided between the steps, the training images and validation."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from segcli import gpu_memory
from segcli.models.base import SegNet

# The gradients of the maps, the loss and cuDNN's workspace come on top of what the forward pass keeps.
PEAK_PER_KEPT = 1.5
BATCH_SHARE = 0.5  # of the free memory; the images and validation need the rest
IMAGES_SHARE = 0.5  # of what the steps leave free; validation needs the rest
LARGEST_MEASURED = 512  # A larger crop might fit in mixed precision, and yet not in float32.


class Room(NamedTuple):
    """In bytes. There is none off a GPU."""

    free: int = 0
    per_crop: int = 1

    @classmethod
    def measure(cls, model: SegNet, crop: tuple[int, int], device: torch.device) -> "Room":
        free = gpu_memory.free(device)
        return cls() if free is None else cls(free, bytes_per_crop(model, crop, device))

    @property
    def crops(self) -> int:
        return int(BATCH_SHARE * self.free / self.per_crop)

    def for_images(self, batch_size: int) -> int:
        return max(int(IMAGES_SHARE * (self.free - batch_size * self.per_crop)), 0)


def bytes_per_crop(model: SegNet, crop: tuple[int, int], device: torch.device) -> int:
    """Measured on the model, in float32 with every layer learning, which is the most that a run needs."""
    probe = copy.deepcopy(model).to(device).eval()
    weights = {tensor.untyped_storage().data_ptr() for tensor in probe.state_dict().values()}
    kept: dict[int, torch.UntypedStorage] = {}

    def keep(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage

    whole = [side + 2 * model.geometry.border for side in crop]
    size = [min(side, LARGEST_MEASURED) + 2 * model.geometry.border for side in crop]
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        logits = probe(torch.zeros(1, model.in_channels, *size, device=device))
    measured = logits.nbytes + sum(storage.nbytes() for storage in kept.values())
    return int(PEAK_PER_KEPT * measured * math.prod(whole) / math.prod(size))
