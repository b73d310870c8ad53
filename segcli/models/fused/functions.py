"""Autograd for the kernels. Of each layer, only the convolution's output is saved."""

from typing import Any

import torch
from torch import Tensor, nn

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


def fold(norm: nn.BatchNorm2d, relu: bool, moments: Tensor | None, x: Tensor) -> Activation:
    count = x.numel() // x.shape[1]
    if count == 1 and moments is not None:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    return kernels.fold(norm, relu, moments, count)


class Convolve(torch.autograd.Function):
    """Gives the result and any `norm`'s activation. `full` and `pooled` repeat the source's, for autograd."""

    @staticmethod
    def forward(
        ctx: Any,
        full: Tensor | None,
        pooled: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        source: Source,
        conv: nn.Conv2d,
        norm: nn.BatchNorm2d | None,
        relu: bool,
    ) -> tuple[Tensor, Activation | None]:
        after = Activation(shift=None if bias is None else bias.contiguous())
        padding, stride, training = int(conv.padding[0]), conv.stride[0], norm is not None and norm.training
        (raw, _, _), moments = kernels.convolve(
            *source, weight, padding, after, stride=stride, moments=training
        )
        assert raw is not None
        ctx.save_for_backward(weight, *source.parts)
        ctx.shape, ctx.activation, ctx.padding, ctx.stride = source.shape, source.activation, padding, stride
        return raw, None if norm is None else fold(norm, relu, moments, raw)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        weight, *parts = ctx.saved_tensors
        source = Source(ctx.shape, Parts(*parts), ctx.activation)
        gradient, wanted = channels_last(gradient), ctx.needs_input_grad
        gradients = kernels.convolve_backward(
            *source, weight, ctx.padding, gradient, wanted[:3], stride=ctx.stride
        )
        bias = kernels.measure(gradient)[0] * (gradient.numel() // len(weight)) if wanted[3] else None
        return *gradients, bias, None, None, None, None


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
        training: bool,
        compute: bool,
        tolerance: float | None,
    ) -> tuple[Tensor | None, ...]:
        full, pooled, argmax = kernels.activate(raw, activation, full=compute, tolerance=tolerance)
        ctx.save_for_backward(raw, argmax)
        ctx.activation, ctx.training, ctx.computed = activation, training, compute
        ctx.set_materialize_grads(False)
        return full if compute else raw.detach(), pooled, argmax

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_second_order()
        raw, argmax = ctx.saved_tensors
        full, pooled = (None if part is None else channels_last(part) for part in upstream[:2])
        # A deferred map's gradient comes straight from this package, so nothing else can hold it.
        gradients = kernels.norm_backward(
            raw, ctx.activation, Parts(full, pooled, argmax), training=ctx.training, in_place=not ctx.computed
        )
        return *gradients, None, None, None, None


class AddEnlarged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fine: Tensor, coarse: Tensor) -> Tensor:
        ctx.shape = coarse.shape
        return kernels.add_enlarged(channels_last(fine), channels_last(coarse))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        _refuse_second_order()
        gradient = channels_last(gradient)
        return gradient, kernels.enlarge_backward(gradient, ctx.shape)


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
