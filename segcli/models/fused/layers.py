"""Runs `nn.Conv2d` and `nn.BatchNorm2d` modules on the kernels, with the modules' own semantics."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from segcli.backends.conv import launch as kernels
from segcli.backends.conv.launch import Activation, Parts
from segcli.models.fused import recompute
from segcli.models.fused.functions import BatchNormalize, Convolve, fold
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
    return _convolve(source, conv)[0]


def normalize(x: Tensor, norm: nn.BatchNorm2d, relu: bool, wanted: Wanted) -> Result:
    """Batch norm of a map that torch has computed."""
    x = channels_last(x)
    return _normalize(x, norm, fold(norm, relu, kernels.measure(x) if norm.training else None, x), wanted)


def run_layer(
    source: Source, conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool, wanted: Wanted, *, repeat: bool = False
) -> Result:
    """Convolution, batch norm and ReLU. With `repeat`, the backward pass redoes the convolution."""
    if not (norm.training or torch.is_grad_enabled()):
        return _run_folded(source, conv, norm, relu, wanted)
    raw, after = _convolve(source, conv, norm, relu)
    shape, (full, pooled, _), activation = source
    if repeat and full is not None and pooled is None and conv.bias is None:
        padding, stride = int(conv.padding[0]), conv.stride[0]

        def again(x: Tensor, weight: Tensor) -> Tensor | None:
            return kernels.convolve(shape, Parts(x), activation, weight, padding, stride=stride)[0].full

        recompute.remember(raw, again, full, conv.weight)
    return _normalize(raw, norm, after, wanted)


def _run_folded(source: Source, conv: nn.Conv2d, norm: nn.BatchNorm2d, relu: bool, wanted: Wanted) -> Result:
    """Inference in one kernel. Folding takes microseconds, so nothing is cached that could go stale."""
    padding, stride = int(conv.padding[0]), conv.stride[0]
    after: Any = kernels.fold(norm, relu)
    if conv.bias is not None:
        after.shift.addcmul_(after.scale, conv.bias)
    parts, _ = kernels.convolve(
        *source, conv.weight, padding, after, stride=stride, full=wanted.full, tolerance=wanted.tolerance
    )
    height, width = kernels.output_shape(source.shape, conv.weight, padding, stride)[2:]
    return Result(
        None if parts.full is None else Deferred(parts.full), parts.pooled, parts.argmax, (height, width)
    )


def _convolve(source: Source, conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None, relu: bool = False) -> Any:
    maps = source.parts[:2]
    with recompute.instead_of_saving(*maps):
        return Convolve.apply(*maps, conv.weight, conv.bias, source, conv, norm, relu)


def _normalize(raw: Tensor, norm: nn.BatchNorm2d, activation: Activation, wanted: Wanted) -> Result:
    _, compute, tolerance = wanted
    with recompute.instead_of_saving(raw):
        full, pooled, argmax = BatchNormalize.apply(
            raw, norm.weight, norm.bias, activation, norm.training, compute, tolerance
        )
    if pooled is not None:
        recompute.remember(pooled, lambda x: kernels.activate(x, activation, tolerance=tolerance).pooled, raw)
    if compute:
        recompute.remember(full, lambda x: kernels.activate(x, activation, full=True).full, raw)
    else:
        recompute.alias(full, raw)
    result = Deferred(full) if compute else Deferred(full, activation)
    return Result(result, pooled, argmax, (full.shape[2], full.shape[3]))
