"""The functions of `segcli.ops` as modules. None keeps anything from one call to the next."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from segcli import ops
from segcli.ops._window import Padding, Size
from segcli.ops.losses import LossResult
from segcli.ops.targets import Ratio

__all__ = ["LRN", "AvgPool", "CrossEntropy", "FocalLoss", "MaxPool", "SpatialNLL", "Unpool"]


class _Layer(torch.nn.Module):
    """Keeps its op's keyword arguments as attributes."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        super().__init__()
        options = {name: value for name, value in arguments.items() if name not in ("self", "__class__")}
        self._option_names = tuple(options)
        for name, value in options.items():
            if name == "weight":  # A buffer, so that it follows `.to(device)`.
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        options = self._options().items()
        return ", ".join(f"{name}={value}" for name, value in options if name != "weight")


class MaxPool(_Layer):
    """See `ops.max_pool`. Returns the maxima and the argmax to give to `Unpool`."""

    def __init__(
        self,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        *,
        tolerance: float = 0.0,
    ) -> None:
        super().__init__(locals())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return ops.max_pool(x, **self._options())


class AvgPool(_Layer):
    """See `ops.avg_pool`."""

    def __init__(
        self, kernel_size: Size, stride: Size | None = None, padding: Padding = 0, ceil_mode: bool = False
    ) -> None:
        super().__init__(locals())

    def forward(self, x: Tensor) -> Tensor:
        return ops.avg_pool(x, **self._options())


class Unpool(_Layer):
    """See `ops.unpool`."""

    def __init__(self, kernel_size: Size = 2, stride: Size | None = None, padding: Padding = 0) -> None:
        super().__init__(locals())

    def forward(self, y: Tensor, argmax: Tensor, output_size: Sequence[int]) -> Tensor:
        return ops.unpool(y, argmax, output_size, **self._options())


class LRN(_Layer):
    """See `ops.lrn`."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__(locals())

    def forward(self, x: Tensor) -> Tensor:
        return ops.lrn(x, **self._options())


class FocalLoss(_Layer):
    """See `ops.focal_loss`."""

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        gamma: float = 2.0,
        weight: Tensor | None = None,
        ignore_index: int = 255,
        normalization: str = "valid",
        resample_target: Ratio = 1,
        return_probabilities: bool = False,
    ) -> None:
        super().__init__(locals())

    def forward(self, logits: Tensor, target: Tensor) -> LossResult:
        return ops.focal_loss(logits, target, **self._options())


class _NLL(_Layer):
    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        ignore_index: int = 255,
        size_average: bool = True,
        resample_target: Ratio = 1,
        num_gradients: int = -1,
        generator: torch.Generator | None = None,
        return_map: bool = False,
    ) -> None:
        super().__init__(locals())


class SpatialNLL(_NLL):
    """See `ops.spatial_nll`."""

    def forward(self, log_probs: Tensor, target: Tensor) -> LossResult:
        return ops.spatial_nll(log_probs, target, **self._options())


class CrossEntropy(_NLL):
    """See `ops.cross_entropy`."""

    def forward(self, logits: Tensor, target: Tensor) -> LossResult:
        return ops.cross_entropy(logits, target, **self._options())
