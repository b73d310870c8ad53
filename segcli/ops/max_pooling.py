"""Max pooling, unpooling, and the gather that is unpooling's backward pass."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from segcli import backends
from segcli.backends.interface import Pooling
from segcli.ops import _window
from segcli.ops._tensors import check_map, check_shape, dense, output
from segcli.ops._window import Padding, Size

_WINDOW = "int[] kernel, int[] stride, int[] padding"


def max_pool(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    *,
    tolerance: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Each window's maximum, and its place `row * window_width + column` as one byte.

    The first maximum wins a tie, NaN propagates, and padding never wins. Cells within
    `tolerance` of the maximum count as tied, which keeps rounding from moving the argmax.
    """
    y, argmax = _max_pool(x, *_window.resolve(kernel_size, stride, padding), ceil_mode, tolerance)
    return y, argmax


def unpool(
    y: Tensor,
    argmax: Tensor,
    output_size: Sequence[int],
    kernel_size: Size = 2,
    stride: Size | None = None,
    padding: Padding = 0,
) -> Tensor:
    """Puts each value in the cell that `argmax` names, adding where windows overlap.

    `output_size` is the size from before pooling: (H, W), or the whole shape.
    """
    if len(output_size) not in (2, 4):
        raise ValueError(f"output_size must be (H, W) or (N, C, H, W), not {tuple(output_size)}")
    return _unpool(y, argmax, output_size[-2:], *_window.resolve(kernel_size, stride, padding))


def _plan_max_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    tolerance: float,
) -> tuple[Tensor, Tensor, Pooling]:
    check_map("x", x)
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and at least 0, not {tolerance}")
    pooling = _window.describe(x, kernel, stride, padding)
    _window.check_fits_byte(pooling)
    shape = _window.pooled_shape(x, pooling, ceil_mode)
    layout = pooling.channels_last
    return output(x, shape, layout), output(x, shape, layout, torch.uint8), pooling


def _paired_window(values: Tensor, argmax: Tensor, size: Sequence[int], *window: Sequence[int]) -> Pooling:
    """The layout follows `argmax`, so that it is the one from before pooling."""
    if argmax.dtype != torch.uint8 or argmax.dim() != 4:
        raise TypeError(
            f"argmax must be the N×C×H×W uint8 tensor from max_pool, not {argmax.dtype} "
            f"of shape {tuple(argmax.shape)}"
        )
    check_shape("argmax", argmax, (*values.shape[:2], *argmax.shape[2:]), values)
    pooling = _window.describe(argmax, *window)
    _window.check_fits_byte(pooling)
    _window.check_pools_to(size, argmax.shape[2:], pooling)
    return pooling


def _plan_unpool(
    y: Tensor, argmax: Tensor, size: Sequence[int], *window: Sequence[int]
) -> tuple[Tensor, Pooling]:
    check_map("y", y)
    pooling = _paired_window(y, argmax, size, *window)
    check_shape("y", y, argmax.shape, argmax)
    return output(y, (*y.shape[:2], *size), pooling.channels_last), pooling


def _plan_gather(x: Tensor, argmax: Tensor, *window: Sequence[int]) -> tuple[Tensor, Pooling]:
    check_map("x", x)
    pooling = _paired_window(x, argmax, x.shape[2:], *window)
    return output(x, argmax.shape, pooling.channels_last), pooling


@torch.library.custom_op(
    "segcli::max_pool",
    mutates_args=(),
    schema=f"(Tensor x, {_WINDOW}, bool ceil_mode, float tolerance) -> (Tensor, Tensor)",
)
def _max_pool(x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    y, argmax, pooling = _plan_max_pool(x, *options)
    if y.numel():
        backends.select(x).max_pool(dense(x, pooling.channels_last), y, argmax, pooling, options[-1])
    return y, argmax


@torch.library.custom_op(
    "segcli::unpool",
    mutates_args=(),
    schema=f"(Tensor y, Tensor argmax, SymInt[] size, {_WINDOW}) -> Tensor",
)
def _unpool(y: Tensor, argmax: Tensor, *options: Any) -> Tensor:
    x, pooling = _plan_unpool(y, argmax, *options)
    if not y.numel():
        return x.zero_()
    layout = pooling.channels_last
    backends.select(y).unpool(dense(y, layout), dense(argmax, layout), x, pooling)
    return x


@torch.library.custom_op(
    "segcli::gather", mutates_args=(), schema=f"(Tensor x, Tensor argmax, {_WINDOW}) -> Tensor"
)
def _gather(x: Tensor, argmax: Tensor, *window: Any) -> Tensor:
    y, pooling = _plan_gather(x, argmax, *window)
    if y.numel():
        layout = pooling.channels_last
        backends.select(x).gather(dense(x, layout), dense(argmax, layout), y, pooling)
    return y


def _remember_max_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.size, ctx.window = inputs[0].shape[2:], inputs[1:4]
    ctx.set_materialize_grads(False)  # Or autograd would fill a map of zeros for the argmax.


def _remember_argmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.size, ctx.window = inputs[0].shape[2:], inputs[-3:]


def _unpool_gradient(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    grad_x = None if grad is None else _unpool(grad, *ctx.saved_tensors, ctx.size, *ctx.window)
    return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)


def _gather_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gather(grad, *ctx.saved_tensors, *ctx.window), None, None, None, None, None


_max_pool.register_fake(lambda *args: _plan_max_pool(*args)[:2])
_unpool.register_fake(lambda *args: _plan_unpool(*args)[0])
_gather.register_fake(lambda *args: _plan_gather(*args)[0])
_max_pool.register_autograd(_unpool_gradient, setup_context=_remember_max_pool)
_unpool.register_autograd(_gather_gradient, setup_context=_remember_argmax)
_gather.register_autograd(_unpool_gradient, setup_context=_remember_argmax)
