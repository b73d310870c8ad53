"""Allocates the results and calls the kernels. Every tensor is checked before its address is taken."""

import ctypes
import functools
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from segcli.backends import memory
from segcli.backends.conv import structs
from segcli.backends.cpu import load_library

_CPU = torch.device("cpu")


class Method(IntEnum):
    WINOGRAD = 0
    FOURIER = 1
    DIRECT = 2
    DEPTHWISE = 3

    @staticmethod
    def of(weight: Tensor, channels: int, stride: int) -> "Method":
        if weight.shape[1] != channels:
            return Method.DEPTHWISE
        return {(3, 1): Method.WINOGRAD, (7, 1): Method.FOURIER}.get((weight.shape[2], stride), Method.DIRECT)

    @property
    def tiled(self) -> bool:
        """Whether it can unpool as it loads, and pool as it stores."""
        return self in (Method.WINOGRAD, Method.FOURIER)


class Activation(NamedTuple):
    """Batch norm as a scale and a shift per channel, then ReLU if asked."""

    scale: Tensor | None = None
    shift: Tensor | None = None
    relu: bool = False
    inverse_deviation: Tensor | None = None  # the scale without batch norm's weight
    mean: Tensor | None = None


class Parts(NamedTuple):
    """A map as the sum of a full-size part and a 2×2 unpooled part, or a result in both sizes."""

    full: Tensor | None = None
    pooled: Tensor | None = None
    argmax: Tensor | None = None


_IDENTITY = Activation()


@functools.cache
def library() -> ctypes.CDLL | None:
    """The best build for this processor, or None after a one-line notice."""
    loaded = load_library("conv")
    if loaded is not None:
        structs.declare(loaded)
    return loaded


def convolve(
    shape: Sequence[int],
    source: Parts,
    before: Activation,
    weight: Tensor,
    padding: int,
    after: Activation = _IDENTITY,
    *,
    stride: int = 1,
    full: bool = True,
    tolerance: float | None = None,
    moments: bool = False,
) -> tuple[Parts, Tensor | None]:
    """`after(conv(before(source.full) + unpool(source.pooled)))`, for a source of that `shape`.

    Gives the result in `full`, or pooled (given a `tolerance` for ties), or both, and if asked its
    per-channel means and variances.
    """
    if tolerance is not None and not Method.of(weight, shape[1], stride).tiled:
        raw: Any = convolve(shape, source, before, weight, padding, stride=stride)[0].full
        result = activate(raw, after, full=full, tolerance=tolerance)
        return result, measure(result.full) if moments and result.full is not None else None
    weight = weight.contiguous()
    layer = _layer(shape, source, before, weight, padding, stride)
    out_shape = output_shape(shape, weight, padding, stride)
    result = _empty_parts(out_shape, full, tolerance is not None)
    found = torch.empty(2, out_shape[1], dtype=torch.float32, device=_CPU) if moments else None
    output = structs.Output(
        _parts(result, out_shape),
        _activation(after, out_shape[1]),
        _address(found, (2, out_shape[1])),
        tolerance or 0,
    )
    _call("segcli_conv_forward", layer, output)
    return result, found


def convolve_backward(
    shape: Sequence[int],
    source: Parts,
    before: Activation,
    weight: Tensor,
    padding: int,
    gradient: Tensor,
    wanted: Sequence[bool],
    *,
    stride: int = 1,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Those `wanted` of the gradients of `before(source.full)`, `source.pooled` and `weight`."""
    weight = weight.contiguous()
    layer = _layer(shape, source, before, weight, padding, stride)
    full = _empty_map(shape) if wanted[0] else None
    pooled = _empty_map(_pooled_shape(shape)) if wanted[1] else None
    weights = memory.empty(weight.shape, torch.float32, _CPU) if wanted[2] else None
    gradients = structs.Gradients(
        _address(gradient, output_shape(shape, weight, padding, stride)),
        _parts(Parts(full, pooled, source.argmax), shape),
        structs.Filters() if weights is None else _filters(weights),
    )
    if any(wanted):
        _call("segcli_conv_backward", layer, gradients)
    return full, pooled, weights


def measure(x: Tensor) -> Tensor:
    """The per-channel means and variances, as two rows."""
    moments = torch.empty(2, x.shape[1], dtype=torch.float32, device=_CPU)
    _call("segcli_norm_measure", _norm(x, _IDENTITY), moments.data_ptr())
    return moments


def fold(norm: nn.BatchNorm2d, relu: bool, moments: Tensor | None = None, count: int = 0) -> Activation:
    """What `norm` amounts to. The `moments` of `count` pixels replace its running ones, and move them."""
    given = norm.weight.contiguous(), norm.bias.contiguous(), norm.running_mean, norm.running_var
    size = given[0].shape[:1]
    found = [torch.empty_like(given[0]) for _ in range(4)]
    folding = structs.Folding(
        *(_address(tensor, size) for tensor in given),
        _address(norm.num_batches_tracked, (), torch.int64),
        _address(moments, (2, *size)),
        *(tensor.data_ptr() for tensor in found),
        *size,
        count,
        -1 if norm.momentum is None else norm.momentum,
        norm.eps,
    )
    _call("segcli_norm_fold", folding)
    return Activation(found[0], found[1], relu, found[2], found[3])


def activate(
    x: Tensor, activation: Activation, *, full: bool = False, tolerance: float | None = None
) -> Parts:
    """`activation(x)` in `full`, or pooled (given a `tolerance` for ties), or both."""
    result = _empty_parts(x.shape, full, tolerance is not None)
    if full or tolerance is not None:
        _call("segcli_norm_forward", _norm(x, activation), _parts(result, x.shape), tolerance or 0)
    return result


def norm_backward(
    x: Tensor, activation: Activation, gradient: Parts, *, training: bool, in_place: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of batch norm's input, weight and bias. `in_place` gives up `gradient.full`."""
    if any(part is None for part in activation):
        raise ValueError("Batch norm's gradient needs its scale, its inverse deviation and its mean.")
    result = gradient.full if in_place and gradient.full is not None else _empty_map(x.shape)
    gain, shift = (torch.empty(x.shape[1], dtype=torch.float32, device=_CPU) for _ in range(2))
    gradients = structs.NormGradients(
        _parts(gradient, x.shape), _address(result, x.shape), training, shift.data_ptr(), gain.data_ptr()
    )
    _call("segcli_norm_backward", _norm(x, activation), gradients)
    return result, gain, shift


def add_enlarged(fine: Tensor, coarse: Tensor) -> Tensor:
    """`fine` plus as much as it covers of `coarse`, enlarged twofold by bilinear interpolation."""
    result, sizes = _empty_map(fine.shape), _enlargement(fine.shape, coarse.shape)
    _call("segcli_enlarge_forward", sizes, *(_address(x, x.shape) for x in (fine, coarse, result)))
    return result


def enlarge_backward(gradient: Tensor, coarse_shape: Sequence[int]) -> Tensor:
    result, sizes = _empty_map(coarse_shape), _enlargement(gradient.shape, coarse_shape)
    _call("segcli_enlarge_backward", sizes, _address(gradient, gradient.shape), result.data_ptr())
    return result


def has_transformer() -> bool:
    """Only x86 multiplies pairs of 16-bit integers faster than floats."""
    return hasattr(library(), "segcli_transformer_block")


def has_vnni() -> bool:
    """Whether the loaded build can add such products in the same instruction."""
    name = "avx512_vnni" if "conv-avx512" in str(library()) else "avx_vnni"
    return bool(torch.cpu.get_capabilities().get(name))


def transformer_block(
    x: Tensor, affines: Sequence[Sequence[Tensor]], gains: Sequence[Tensor], heads: int, epsilon: float
) -> Tensor:
    """A pre-norm block with GELU, on sequences × tokens × width, with its products in 16-bit integers.

    `affines` are the weights and biases of a norm, qkv, the projection, a norm and the MLP's two layers.
    """
    (sequences, tokens, width), hidden = x.shape, len(affines[4][0])
    if width % 32 or hidden % 32 or width % (4 * heads):
        raise ValueError(
            f"A block of width {width} and {hidden}, with {heads} heads, fills no whole vectors."
        )
    shapes = (width,), (3 * width, width), (width, width), (width,), (hidden, width), (width, hidden)
    addresses = [
        address
        for (weight, bias), shape in zip(affines, shapes, strict=True)
        for address in (_address(weight, shape), _address(bias, shape[:1]))
    ] + [_address(gain, (width,)) for gain in gains]
    sizes = sequences, tokens, width, hidden, heads, torch.get_num_threads(), has_vnni()
    block = structs.Block(*sizes, (ctypes.c_void_p * 14)(*addresses), epsilon)
    result = memory.empty(x.shape, torch.float32, _CPU)
    _call("segcli_transformer_block", block, _address(x, x.shape), result.data_ptr())
    return result


def _call(name: str, *arguments: Any) -> None:
    """Of a function that takes a workspace, a first call only asks how much it needs."""
    function = getattr(library(), name)
    if function.restype is None:
        function(*arguments)
    else:
        workspace = memory.workspace(function(*arguments, None))
        function(*arguments, workspace.data_ptr())


def _address(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> int | None:
    if tensor is None:
        return None
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu:
        raise ValueError(
            f"Expected a {dtype} CPU tensor of shape {tuple(shape)}, "
            f"not a {tensor.dtype} {tensor.device} tensor of shape {tuple(tensor.shape)}."
        )
    if not tensor.is_contiguous(memory_format=layout):
        raise ValueError(f"Expected a dense tensor in {layout}, not one with strides {tensor.stride()}.")
    return tensor.data_ptr()


def _pooled_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return shape[0], shape[1], (shape[2] + 1) // 2, (shape[3] + 1) // 2


def output_shape(shape: Sequence[int], weight: Tensor, padding: int, stride: int = 1) -> tuple[int, ...]:
    outputs, _, kernel, _ = weight.shape
    spare = 2 * padding - kernel
    return shape[0], outputs, (shape[2] + spare) // stride + 1, (shape[3] + spare) // stride + 1


def _empty_map(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    return memory.empty(shape, dtype, _CPU, channels_last=True)


def _empty_parts(shape: Sequence[int], full: bool, pool: bool) -> Parts:
    small = _pooled_shape(shape)
    pooled = (_empty_map(small), _empty_map(small, torch.uint8)) if pool else (None, None)
    return Parts(_empty_map(shape) if full else None, *pooled)


def _shape(shape: Sequence[int]) -> structs.Shape:
    if min(shape) < 1:
        raise ValueError(f"A map cannot have the shape {tuple(shape)}.")
    return structs.Shape(shape[0], shape[2], shape[3], shape[1])


def _parts(parts: Parts, shape: Sequence[int]) -> structs.Parts:
    if parts.pooled is not None and parts.argmax is None:
        raise ValueError("A pooled map needs its argmax.")
    small = _pooled_shape(shape)
    return structs.Parts(
        _address(parts.full, shape), _address(parts.pooled, small), _address(parts.argmax, small, torch.uint8)
    )


def _activation(activation: Activation, channels: int) -> structs.Activation:
    scale, shift, relu, inverse_deviation, mean = activation
    size = (channels,)
    return structs.Activation(
        _address(scale, size),
        _address(shift, size),
        relu,
        _address(inverse_deviation, size),
        _address(mean, size),
    )


def _enlargement(fine: Sequence[int], coarse: Sequence[int]) -> structs.Enlargement:
    if fine[:2] != coarse[:2] or fine[2] > 2 * coarse[2] or fine[3] > 2 * coarse[3]:
        raise ValueError(f"A map of shape {tuple(coarse)}, enlarged, does not cover one of {tuple(fine)}.")
    return structs.Enlargement(_shape(fine), _shape(coarse), torch.get_num_threads())


def _filters(weight: Tensor) -> structs.Filters:
    outputs, inputs, height, width = weight.shape
    return structs.Filters(weight.data_ptr(), inputs, outputs, height * width, inputs * height * width, False)


def _layer(
    shape: Sequence[int], source: Parts, before: Activation, weight: Tensor, padding: int, stride: int
) -> structs.Layer:
    kernel, method = weight.shape[2], Method.of(weight, shape[1], stride)
    channels = (shape[1], 1) if method is Method.DEPTHWISE else (weight.shape[0], shape[1])
    fits = weight.shape == (*channels, kernel, kernel) and 0 <= padding < kernel and stride > 0
    known = weight.dtype == torch.float32 and weight.is_cpu
    if not (fits and known and min(output_shape(shape, weight, padding, stride)) > 0):
        raise ValueError(
            f"{weight.dtype} weights of shape {tuple(weight.shape)} with padding {padding} "
            f"and stride {stride} cannot convolve a float32 map of shape {tuple(shape)}."
        )
    if not method.tiled and (source.pooled is not None or source.full is None):
        raise ValueError("Only 3×3 and 7×7 convolutions of stride 1 take a pooled map.")
    return structs.Layer(
        _shape(shape),
        _parts(source, shape),
        _activation(before, shape[1]),
        _filters(weight),
        method,
        kernel,
        stride,
        padding,
        torch.get_num_threads(),
    )


def _norm(x: Tensor, activation: Activation) -> structs.Norm:
    return structs.Norm(
        _shape(x.shape), _address(x, x.shape), _activation(activation, x.shape[1]), torch.get_num_threads()
    )
