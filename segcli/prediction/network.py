"""What prediction needs to know of a model, whichever runtime runs it. Only a checkpoint imports torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from segcli.errors import UserError
from segcli.objects.flows import Thresholds
from segcli.prediction.arrays import Array, like

if TYPE_CHECKING:
    import torch

    from segcli.models.base import SegNet

# Working memory, from measurements of the models: so many maps of the network's width are alive at
# once, and narrow networks still need a floor for their deeper stages.
FUSED_MAPS, PLAIN_MAPS, MIN_FLOATS = 3, 9, 112


@dataclass(frozen=True)
class Network:
    """A function from N×C×H×W pixel values to full-size maps: a logit for each class, then any others."""

    run: Callable[[Array], Array]
    total_stride: int
    reach: int
    device: torch.device | str
    width: int = 64
    """Values per input pixel in the largest feature map."""
    fusable: bool = False
    """Whether the fused CPU convolutions, which keep fewer maps, can run all of it."""
    windowed: bool = False
    """Whether its encoder attends within windows, whose cells are `total_stride` pixels wide."""
    offsets: tuple[float, ...] = ()
    """What `tune` has added to each class's logit."""
    object_thresholds: Thresholds | None = None
    """Of a model that tells objects apart."""
    takes_numpy: bool = False
    mask_file: Path | None = None
    """The export behind `run`, if that gives only a mask. The logits then mark the class, and no more."""

    @classmethod
    def from_model(cls, model: SegNet, device: torch.device) -> Network:
        """Wrap a model that is on `device` already."""
        from segcli import devices
        from segcli.models.dense import FullSize

        geometry, (width, fusable) = model.geometry, model.cost
        fusable, windowed = fusable and device.type == "cpu", model.feature_stride is not None
        run = devices.in_full_float32(FullSize(model), device)
        thresholds = (
            None if model.object_thresholds is None else Thresholds(*model.object_thresholds.tolist())
        )
        stride, reach = geometry.total_stride, geometry.reach
        return cls(run, stride, reach, device, width, fusable, windowed, object_thresholds=thresholds)

    def __call__(self, images: Array) -> Array:
        """Float32 maps, in the library of `images`."""
        if self.takes_numpy:
            return like(self.run(images), images)
        import torch

        with torch.no_grad():
            batch = images if isinstance(images, torch.Tensor) else torch.from_numpy(images.copy())
            return like(self.run(batch.to(self.device).float()).float(), images)

    @property
    def runs_in_pairs(self) -> bool:
        """Whether two threads gain from running it at once. A transformer fills the cores alone."""
        return str(self.device) == "cpu" and not (self.windowed or self.takes_numpy)

    def require_probabilities(self, use: str) -> None:
        if self.mask_file:
            raise UserError(
                f"{self.mask_file} gives only a mask, and has no probabilities for {use}. "
                "Use the checkpoint, or export it without --output mask."
            )

    def working_floats(self) -> int:
        """About how many values per input pixel one pass holds at its peak, without the logits."""
        few_maps = self.windowed or (self.fusable and _has_fused_kernels())
        return max(MIN_FLOATS, self.width * (FUSED_MAPS if few_maps else PLAIN_MAPS))

    def free_gpu_bytes(self) -> int | None:
        if isinstance(self.device, str):
            return None
        from segcli import gpu_memory

        return gpu_memory.free(self.device)


def _has_fused_kernels() -> bool:
    from segcli import backends
    from segcli.backends import conv

    return backends.native_enabled() and conv.library() is not None


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Switch to eval mode, then give each layer its own mode back (batch norm may be frozen)."""
    modes = [(layer, layer.training) for layer in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training
