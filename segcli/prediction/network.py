"""What prediction needs to know of a model, whichever runtime runs it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from segcli import backends, devices
from segcli.backends import conv
from segcli.errors import UserError
from segcli.models.base import SegNet
from segcli.models.dense import FullSize

# Working memory, from measurements of the models: so many maps of the network's width are alive at
# once, and narrow networks still need a floor for their deeper stages.
FUSED_MAPS, PLAIN_MAPS, FEWEST_FLOATS = 3, 9, 112


@dataclass(frozen=True)
class Network:
    """A function from N×C×H×W pixel values to N×K×H×W logits, and its geometry."""

    run: Callable[[Tensor], Tensor]
    total_stride: int
    reach: int
    device: torch.device
    width: int = 64
    """Values per input pixel in the largest feature map."""
    fusable: bool = False
    """Whether the fused CPU convolutions, which keep fewer maps, can run all of it."""
    mask_file: Path | None = None
    """The export behind `run`, if that gives only a mask. The logits then mark the class, and no more."""

    @classmethod
    def from_model(cls, model: SegNet, device: torch.device) -> "Network":
        """Wrap a model that is on `device` already."""
        geometry, (width, fusable) = model.geometry, model.cost
        fusable = fusable and device.type == "cpu"
        run = devices.in_full_float32(FullSize(model), device)
        return cls(run, geometry.total_stride, geometry.reach, device, width, fusable)

    def require_probabilities(self, use: str) -> None:
        if self.mask_file:
            raise UserError(
                f"{self.mask_file} gives only a mask, and has no probabilities for {use}. "
                "Use the checkpoint, or export it without --output mask."
            )

    def working_floats(self) -> int:
        """About how many values per input pixel one pass holds at its peak, without the logits."""
        fused = self.fusable and backends.native_enabled() and conv.library() is not None
        return max(FEWEST_FLOATS, self.width * (FUSED_MAPS if fused else PLAIN_MAPS))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each layer its own mode back (batch norm may be frozen)."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training
