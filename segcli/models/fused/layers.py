"""Runs `nn.Conv2d` and `nn.BatchNorm2d` modules on the kernels, with the modules' own semantics."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from segcli.backends import conv as kernels
from segcli.backends.conv import Activation
from segcli.models.fused.functions import Convolve, Normalize, Source, Statistics
from segcli.models.fused.maps import Deferred, Recipe, channels_last

# A convolution that widens its input this much, from at most this many channels, is repeated and not stored.
_REPEAT_WIDENING, _REPEAT_CHANNELS = 4, 4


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


def normalize(x: Tensor, norm: nn.BatchNorm2d, *, relu: bool, compute: bool = True) -> Deferred:
    """Batch norm of a map that torch has computed."""
    x = channels_last(x)
    moments = kernels.measure(x) if norm.training else None
    return _normalize(x, None, moments, norm, relu, compute, None).map()


def run_layer(
    source: Source,
    conv: nn.Conv2d,
    norm: nn.BatchNorm2d,
    *,
    relu: bool,
    compute: bool = False,
    full: bool = True,
    tolerance: float | None = None,
) -> Result:
    """Convolution, batch norm, ReLU and, given a tie `tolerance`, 2×2 max pooling.

    The full-size output is deferred unless `compute` is set, and may be left out unless `full` is.
    """
    padding = int(conv.padding[0])
    if not (norm.training or torch.is_grad_enabled()):
        scale, shift, _ = _activation(norm, _statistics(norm, None, 0), relu)
        if conv.bias is not None and scale is not None and shift is not None:
            shift = torch.addcmul(shift, scale, conv.bias)
        parts, _ = kernels.convolve(
            *source.arguments(),
            conv.weight,
            padding,
            Activation(scale, shift, relu),
            full=full,
            pool=tolerance is not None,
            tolerance=tolerance or 0,
        )
        height, width = kernels.output_shape(source.shape, conv.weight, padding)[2:]
        computed = None if parts.full is None else Deferred(parts.full)
        return Result(computed, parts.pooled, parts.argmax, (height, width))

    raw, moments = _convolve(source, conv, moments=norm.training)
    recipe = None
    cheap = conv.in_channels <= min(_REPEAT_CHANNELS, conv.out_channels // _REPEAT_WIDENING)
    plain = source.pooled is None and conv.bias is None
    if cheap and plain and source.full is not None and source.full.activation.scale is None:
        recipe = Recipe(source.full.raw, conv.weight, padding)
    return _normalize(raw, recipe, moments, norm, relu, compute, tolerance)


def _convolve(source: Source, conv: nn.Conv2d, moments: bool) -> tuple[Tensor, Tensor | None]:
    full = None if source.full is None else source.full.raw
    return Convolve.apply(full, source.pooled, conv.weight, conv.bias, source, conv.padding[0], moments)


def _normalize(
    raw: Tensor,
    recipe: Recipe | None,
    moments: Tensor | None,
    norm: nn.BatchNorm2d,
    relu: bool,
    compute: bool,
    tolerance: float | None,
) -> Result:
    if moments is not None and raw.numel() == raw.shape[1]:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {raw.shape}")
    with torch.no_grad():
        statistics = _statistics(norm, moments, math.prod(raw.shape) // raw.shape[1])
        x = Deferred(raw, _activation(norm, statistics, relu), recipe)
    full, pooled, argmax = Normalize.apply(raw, norm.weight, norm.bias, x, statistics, compute, tolerance)
    return Result(Deferred(full) if compute else x._replace(raw=full), pooled, argmax, raw.shape[2:])


def _statistics(norm: nn.BatchNorm2d, moments: Tensor | None, count: int) -> Statistics:
    """The batch's `moments`, which also update the running ones, or else the running ones."""
    running_mean, running_variance, batches = norm.running_mean, norm.running_var, norm.num_batches_tracked
    assert running_mean is not None and running_variance is not None and batches is not None
    if moments is None:
        return Statistics(running_mean.clone(), (running_variance + norm.eps).rsqrt_(), False)
    mean, variance = moments
    batches += 1
    momentum = 1 / int(batches) if norm.momentum is None else norm.momentum
    running_mean.lerp_(mean, momentum)
    running_variance.lerp_(variance * (count / (count - 1)), momentum)
    return Statistics(mean, (variance + norm.eps).rsqrt_(), True)


def _activation(norm: nn.BatchNorm2d, statistics: Statistics, relu: bool) -> Activation:
    scale = norm.weight * statistics.inverse_deviation
    return Activation(scale, torch.addcmul(norm.bias, scale, statistics.mean, value=-1), relu)
