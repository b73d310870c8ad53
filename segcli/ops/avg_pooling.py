"""Average pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from segcli import backends
from segcli.backends.interface import Pooling
from segcli.ops import _window
from segcli.ops._tensors import check_map, dense, output
from segcli.ops._window import Padding, Size

_WINDOW = "int[] kernel, int[] stride, int[] padding"


def avg_pool(
    x: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """Each window's mean. Padding counts as zeros, as in `torch.nn.functional.avg_pool2d`."""
    return _avg_pool(x, *_window.resolve(kernel_size, stride, padding), ceil_mode)


def _plan(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> tuple[Tensor, Pooling]:
    check_map("x", x)
    pooling = _window.describe(x, kernel, stride, padding)
    return output(x, _window.pooled_shape(x, pooling, ceil_mode), pooling.channels_last), pooling


def _plan_backward(
    grad_y: Tensor, size: Sequence[int], channels_last: bool, *window: Sequence[int]
) -> tuple[Tensor, Pooling]:
    check_map("grad_y", grad_y)
    pooling = _window.describe(grad_y, *window)._replace(channels_last=channels_last)
    _window.check_pools_to(size, grad_y.shape[2:], pooling)
    return output(grad_y, (*grad_y.shape[:2], *size), channels_last), pooling


@torch.library.custom_op(
    "segcli::avg_pool", mutates_args=(), schema=f"(Tensor x, {_WINDOW}, bool ceil_mode) -> Tensor"
)
def _avg_pool(x: Tensor, *options: Any) -> Tensor:
    y, pooling = _plan(x, *options)
    if y.numel():
        backends.select(x).avg_pool(dense(x, pooling.channels_last), y, pooling)
    return y


@torch.library.custom_op(
    "segcli::avg_pool_backward",
    mutates_args=(),
    schema=f"(Tensor grad_y, SymInt[] size, bool channels_last, {_WINDOW}) -> Tensor",
)
def _avg_pool_backward(grad_y: Tensor, *options: Any) -> Tensor:
    grad_x, pooling = _plan_backward(grad_y, *options)
    if not grad_y.numel():
        return grad_x.zero_()
    backends.select(grad_y).avg_pool_backward(dense(grad_y, pooling.channels_last), grad_x, pooling)
    return grad_x


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, *window, _ = inputs
    ctx.options = x.shape[2:], _window.describe(x, *window).channels_last, *window


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _avg_pool_backward(grad, *ctx.options), None, None, None, None


_avg_pool.register_fake(lambda *args: _plan(*args)[0])
_avg_pool_backward.register_fake(lambda *args: _plan_backward(*args)[0])
_avg_pool.register_autograd(_gradient, setup_context=_remember)
