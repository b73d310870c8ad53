"""Autograd for the kernels. Of each layer, only the convolution's output is saved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from segcli.backends import conv as kernels
from segcli.backends.conv import Activation, Parts
from segcli.models.fused.maps import Deferred, channels_last, unpack


class Source(NamedTuple):
    """A convolution's input: a full-size map, a map to unpool, or their sum."""

    shape: Sequence[int]
    full: Deferred | None = None
    pooled: Tensor | None = None
    argmax: Tensor | None = None

    @staticmethod
    def of(x: Tensor | Deferred) -> "Source":
        full = x if isinstance(x, Deferred) else Deferred(channels_last(x))
        return Source(full.raw.shape, full)

    @staticmethod
    def unpooling(
        y: Tensor, argmax: Tensor, size: Sequence[int], added: Tensor | Deferred | None
    ) -> "Source":
        full = None if added is None else Source.of(added).full
        return Source((*y.shape[:2], *size), full, channels_last(y), channels_last(argmax))

    def arguments(self) -> tuple[Sequence[int], Parts, Activation]:
        """As the kernels take it."""
        raw, activation = (None, Activation()) if self.full is None else self.full[:2]
        return self.shape, Parts(raw, self.pooled, self.argmax), activation


class Convolve(torch.autograd.Function):
    """Gives the result and, if asked, its moments. `full` and `pooled` repeat the source's, for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        full: Tensor | None,
        pooled: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        source: Source,
        padding: int,
        moments: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        after = Activation(shift=bias)
        result, found = kernels.convolve(*source.arguments(), weight, padding, after, moments=moments)
        packed, ctx.settings = ((), None) if source.full is None else source.full.pack()
        ctx.save_for_backward(weight, pooled, source.argmax, *packed)
        ctx.shape, ctx.padding = source.shape, padding
        if found is not None:
            ctx.mark_non_differentiable(found)
        return result.full, found

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        weight, pooled, argmax, *packed = ctx.saved_tensors
        source = Source(ctx.shape, unpack(packed, ctx.settings) if packed else None, pooled, argmax)
        gradient, wanted = channels_last(gradient), ctx.needs_input_grad
        gradients = kernels.convolve_backward(*source.arguments(), weight, ctx.padding, gradient, wanted[:3])
        bias = kernels.measure(gradient)[0] * (gradient.numel() // len(weight)) if wanted[3] else None
        return *gradients, bias, None, None, None


class Statistics(NamedTuple):
    mean: Tensor
    inverse_deviation: Tensor
    from_batch: bool


class Normalize(torch.autograd.Function):
    """Batch norm, ReLU and pooling, which `x.activation` already describes. Gives the `Parts` of the result.

    Without `compute`, the full-size part is only a stand-in: the `raw` of a `Deferred`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        raw: Tensor,
        weight: Tensor,
        bias: Tensor,
        x: Deferred,
        statistics: Statistics,
        compute: bool,
        tolerance: float | None,
    ) -> tuple[Tensor | None, ...]:
        pool = tolerance is not None
        full, pooled, argmax = kernels.activate(
            raw, x.activation, full=compute, pool=pool, tolerance=tolerance or 0
        )
        packed, ctx.settings = x.pack()
        ctx.save_for_backward(statistics.mean, statistics.inverse_deviation, argmax, *packed)
        ctx.from_batch, ctx.computed = statistics.from_batch, compute
        ctx.set_materialize_grads(False)
        return full if compute else raw.detach(), pooled, argmax

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        mean, inverse_deviation, argmax, *packed = ctx.saved_tensors
        raw, activation, _ = unpack(packed, ctx.settings)
        full, pooled = (None if part is None else channels_last(part) for part in upstream[:2])
        # A stand-in's gradient comes straight from Convolve, so nothing else can hold it.
        gradients = kernels.norm_backward(
            raw,
            activation,
            mean,
            inverse_deviation,
            Parts(full, pooled, argmax),
            training=ctx.from_batch,
            in_place=not ctx.computed,
        )
        return *gradients, None, None, None, None


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, activation: Activation) -> Tensor | None:
        return kernels.activate(raw, activation, full=True, pool=False).full

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.clone(), None  # Normalize overwrites it


def computed(x: Tensor | Deferred) -> Tensor:
    """`x` as an ordinary tensor."""
    if not isinstance(x, Deferred):
        return x
    return x.raw if x.activation.scale is None else _Compute.apply(x.raw, x.activation)
