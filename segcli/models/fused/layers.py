"""Runs `nn.Conv2d` and `nn.BatchNorm2d` modules on the kernels, with the modules' own semantics."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from segcli.backends.conv import launch as kernels
from segcli.backends.conv.launch import Activation, Parts
from segcli.models.fused import recompute
from segcli.models.fused.functions import BatchNormalize, Convolve, Statistics
from segcli.models.fused.maps import Deferred, Source, channels_last


class Wanted(NamedTuple):
    """What a layer is to give."""

    full: bool = True  # the full-size map
    compute: bool = False  # as an ordinary tensor, rather than deferred
    tolerance: float | None = None  # if set, the map after 2×2 max pooling with this tolerance for ties


class Result(NamedTuple):
    """A layer's output, and its size before pooling."""

    full: Deferred | None
    pooled: Tensor | None
    argmax: Tensor | None
    size: tuple[int, int]

    def map(self) -> Deferred:
        assert self.full is not None
        return self.full


def convolve(source: Source, conv: nn.Conv2d) -> Tensor:
    return _convolve(source, conv, moments=False)[0]


def normalize(x: Tensor, norm: nn.BatchNorm2d, relu: bool, wanted: Wanted) -> Result:
    """Batch norm of a map that torch has computed."""
    x = channels_last(x)
    return _normalize(x, kernels.measure(x) if norm.training else None, norm, relu, wanted)


def run_layer(
    source: Source, conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool, wanted: Wanted, *, repeat: bool = False
) -> Result:
    """Convolution, batch norm and ReLU. With `repeat`, the backward pass redoes the convolution."""
    if not (norm.training or torch.is_grad_enabled()):
        return _run_folded(source, conv, norm, relu, wanted)
    raw, moments = _convolve(source, conv, moments=norm.training)
    shape, (full, pooled, _), activation = source
    if repeat and full is not None and pooled is None and conv.bias is None:
        padding, stride = int(conv.padding[0]), conv.stride[0]

        def again(x: Tensor, weight: Tensor) -> Tensor | None:
            return kernels.convolve(shape, Parts(x), activation, weight, padding, stride=stride)[0].full

        recompute.remember(raw, again, full, conv.weight)
    return _normalize(raw, moments, norm, relu, wanted)


def _run_folded(source: Source, conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool, wanted: Wanted) -> Result:
    """Inference in one kernel. Folding takes microseconds, so nothing is cached that could go stale."""
    statistics = _running_statistics(norm)
    if conv.bias is not None:
        statistics.mean.sub_(conv.bias)
    padding, stride, after = int(conv.padding[0]), conv.stride[0], _activation(norm, statistics, relu)
    parts, _ = kernels.convolve(
        *source, conv.weight, padding, after, stride=stride, full=wanted.full, tolerance=wanted.tolerance
    )
    height, width = kernels.output_shape(source.shape, conv.weight, padding, stride)[2:]
    return Result(
        None if parts.full is None else Deferred(parts.full), parts.pooled, parts.argmax, (height, width)
    )


def _convolve(source: Source, conv: nn.Conv2d, moments: bool) -> tuple[Tensor, Tensor | None]:
    with recompute.instead_of_saving():
        return Convolve.apply(
            *source.parts[:2], conv.weight, conv.bias, source, conv.padding[0], conv.stride[0], moments
        )


def _normalize(
    raw: Tensor, moments: Tensor | None, norm: nn.BatchNorm2d, relu: bool, wanted: Wanted
) -> Result:
    with torch.no_grad():
        statistics = _running_statistics(norm) if moments is None else _batch_statistics(norm, moments, raw)
        activation = _activation(norm, statistics, relu)
    _, compute, tolerance = wanted
    with recompute.instead_of_saving():
        full, pooled, argmax = BatchNormalize.apply(
            raw, norm.weight, norm.bias, activation, statistics, compute, tolerance
        )
    if pooled is not None:
        recompute.remember(pooled, lambda x: kernels.activate(x, activation, tolerance=tolerance).pooled, raw)
    if compute:
        recompute.remember(full, lambda x: kernels.activate(x, activation, full=True).full, raw)
    else:
        recompute.alias(full, raw)
    return Result(
        Deferred(full) if compute else Deferred(full, activation),
        pooled,
        argmax,
        (full.shape[2], full.shape[3]),
    )


def _running_statistics(norm: nn.BatchNorm2d) -> Statistics:
    assert norm.running_mean is not None and norm.running_var is not None
    return Statistics(norm.running_mean.clone(), (norm.running_var + norm.eps).rsqrt_(), from_batch=False)


def _batch_statistics(norm: nn.BatchNorm2d, moments: Tensor, x: Tensor) -> Statistics:
    """Also updates the running statistics."""
    assert norm.running_mean is not None and norm.running_var is not None
    assert norm.num_batches_tracked is not None
    count = x.numel() // x.shape[1]
    if count == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {x.shape}")
    mean, variance = moments
    batches = norm.num_batches_tracked.add_(1)
    momentum = 1 / int(batches) if norm.momentum is None else norm.momentum
    # Unseen by the version counters, as in torch, whose backward pass may be holding these.
    norm.running_mean.data.lerp_(mean, momentum)
    norm.running_var.data.lerp_(variance * (count / (count - 1)), momentum)
    return Statistics(mean, (variance + norm.eps).rsqrt_(), from_batch=True)


def _activation(norm: nn.BatchNorm2d, statistics: Statistics, relu: bool) -> Activation:
    scale = norm.weight * statistics.inverse_deviation
    shift = torch.addcmul(norm.bias, scale, statistics.mean, value=-1)
    return Activation(scale, shift, relu, statistics.inverse_deviation)
