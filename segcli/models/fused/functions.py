"""Autograd for the kernels. Of each layer, only the convolution's output is saved."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from segcli.backends.conv import launch as kernels
from segcli.backends.conv.launch import Activation, Parts
from segcli.models.fused.maps import Deferred, Source, channels_last


def _refuse_second_order() -> None:
    """`once_differentiable` would stay silent under a constant upstream gradient, as from `sum()`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            "The fused CPU convolutions have no second derivative. For create_graph=True, run the model "
            'inside `segcli.backends.use("reference")`.'
        )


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
        stride: int,
        moments: bool,
    ) -> tuple[Tensor | None, Tensor | None]:
        after = Activation(shift=None if bias is None else bias.contiguous())
        result, found = kernels.convolve(*source, weight, padding, after, stride=stride, moments=moments)
        ctx.save_for_backward(weight, *source.parts)
        ctx.shape, ctx.activation, ctx.padding, ctx.stride = source.shape, source.activation, padding, stride
        if found is not None:
            ctx.mark_non_differentiable(found)
        return result.full, found

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        weight, *parts = ctx.saved_tensors
        source = Source(ctx.shape, Parts(*parts), ctx.activation)
        gradient, wanted = channels_last(gradient), ctx.needs_input_grad
        gradients = kernels.convolve_backward(
            *source, weight, ctx.padding, gradient, wanted[:3], stride=ctx.stride
        )
        bias = kernels.measure(gradient)[0] * (gradient.numel() // len(weight)) if wanted[3] else None
        return *gradients, bias, None, None, None, None


class Statistics(NamedTuple):
    mean: Tensor
    inverse_deviation: Tensor
    from_batch: bool


class BatchNormalize(torch.autograd.Function):
    """Batch norm and ReLU, which `activation` already describes, then pooling given a tie `tolerance`.

    Gives the result's `Parts`. Without `compute`, the full-size one is only the `raw` of a `Deferred`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        raw: Tensor,
        weight: Tensor,
        bias: Tensor,
        activation: Activation,
        statistics: Statistics,
        compute: bool,
        tolerance: float | None,
    ) -> tuple[Tensor | None, ...]:
        full, pooled, argmax = kernels.activate(raw, activation, full=compute, tolerance=tolerance)
        ctx.save_for_backward(raw, argmax)
        ctx.activation, ctx.statistics, ctx.computed = activation, statistics, compute
        ctx.set_materialize_grads(False)
        return full if compute else raw.detach(), pooled, argmax

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        raw, argmax = ctx.saved_tensors
        full, pooled = (None if part is None else channels_last(part) for part in upstream[:2])
        mean, _, from_batch = ctx.statistics
        # A deferred map's gradient comes straight from this package, so nothing else can hold it.
        gradients = kernels.norm_backward(
            raw,
            ctx.activation,
            mean,
            Parts(full, pooled, argmax),
            training=from_batch,
            in_place=not ctx.computed,
        )
        return *gradients, None, None, None, None


class _Compute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, raw: Tensor, activation: Activation) -> Tensor | None:
        return kernels.activate(raw, activation, full=True).full

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.clone(), None  # BatchNormalize overwrites it


def computed(x: Tensor | Deferred) -> Tensor:
    """`x` as an ordinary tensor."""
    if not isinstance(x, Deferred):
        return x
    return x.raw if x.activation.scale is None else _Compute.apply(x.raw, x.activation)
