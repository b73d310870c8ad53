"""What a back end implements. `reference.py` is the definition of every method.

The op layer checks arguments and allocates outputs, so a back end may rely on this:

- No tensor is empty, and all are on one device.
- The 4-D tensors of a call are dense and share one layout, named by `channels_last`. They are
  aligned to their element size only. All but `argmax` (uint8) share one of `Backend.dtypes`.
- Every other tensor is contiguous.
- Outputs come last among the tensors. They start uninitialised and must be written in full.

It may not rely on values: argmax bytes and labels can be anything. Half types are computed in
float32 and rounded once. Results must repeat exactly.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Pair = tuple[int, int]


class Unavailable(Exception):
    """Raised by a back end's `load(device)`. The message is one line that says why."""


class Pooling(NamedTuple):
    """Window (row, column) starts at `stride * position - padding`.

    Ceil mode shows only in the tensors' sizes. Every window holds at least one real cell.
    """

    kernel: Pair
    stride: Pair
    padding: Pair
    channels_last: bool


class Lrn(NamedTuple):
    """Channel c sums the squares of channels `c - size // 2` to `c + (size - 1) // 2`."""

    size: int
    alpha: float
    beta: float
    k: float
    channels_last: bool


class Sampling(NamedTuple):
    """Output (i, j) takes the label at `(top + i * step // per, left + j * step // per)`.

    These positions are known to lie inside the target.
    """

    top: int
    left: int
    step: int
    per: int


class Loss(NamedTuple):
    """A pixel's loss is `-weight[y] * alpha * (1 - p[y]) ** gamma * log p[y]`.

    With `softmax`, the scores are logits. Without it they are log-probabilities and gamma is 0.
    """

    softmax: bool
    alpha: float
    gamma: float
    ignore_index: int
    sampling: Sampling
    channels_last: bool


class Backend(Protocol):
    """One implementation of the kernels. `x` is the large map and `y` the pooled one."""

    @property
    def name(self) -> str:
        """A few words for `segcli info`, such as "C++ kernels, avx2"."""

    @property
    def dtypes(self) -> tuple[torch.dtype, ...]:
        """Other dtypes go to the reference."""

    def max_pool(self, x: Tensor, y: Tensor, argmax: Tensor, pooling: Pooling, tolerance: float) -> None:
        """y is the maximum of each window's real cells, or NaN if one of them is.

        argmax names the first real cell that is NaN or at least `y - tolerance`.
        """

    def unpool(self, y: Tensor, argmax: Tensor, x: Tensor, pooling: Pooling) -> None:
        """Adds each value to the cell that it names; drops it if that is no real cell."""

    def gather(self, x: Tensor, argmax: Tensor, y: Tensor, pooling: Pooling) -> None:
        """Reads the cell that each byte names; gives 0 if that is no real cell."""

    def avg_pool(self, x: Tensor, y: Tensor, pooling: Pooling) -> None:
        """The divisor counts padding, but not what ceil mode adds beyond the padding."""

    def avg_pool_backward(self, grad_y: Tensor, grad_x: Tensor, pooling: Pooling) -> None: ...

    def lrn(self, x: Tensor, y: Tensor, lrn: Lrn) -> None: ...

    def lrn_backward(self, grad_y: Tensor, x: Tensor, grad_x: Tensor, lrn: Lrn) -> None: ...

    def loss(
        self,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        bad_label: Tensor,
        pixel_losses: Tensor | None,
        loss: Loss,
    ) -> tuple[Tensor, Tensor]:
        """Returns the sum of the pixels' losses (0-D float32) and their count (0-D int64).

        scores: N×K×H×W. target: N×T×U, int16 or int64. weight: K, float32.
        pixel_losses: an optional N×H×W float32 output, 0 where ignored.
        An ignored pixel adds nothing, even if its scores are NaN. A label that is neither ignored
        nor a class is counted, has a NaN loss, and sets the one int32 of `bad_label` to 1. The
        flag is never cleared or read here, so a GPU need not synchronise.
        """

    def loss_backward(
        self,
        upstream: Tensor,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        grad_scores: Tensor,
        loss: Loss,
    ) -> None:
        """`upstream` (float32) scales each pixel's gradient: 0-D for all alike, or N×H×W.

        Ignored pixels and bad labels get exactly 0.
        """
