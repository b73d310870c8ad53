"""Cross-channel local response normalisation."""

import math
from typing import Any

import torch
from torch import Tensor

from segcli import backends
from segcli.backends.interface import Lrn
from segcli.ops._tensors import check_map, check_shape, dense, is_channels_last, output

_OPTIONS = "int size, float alpha, float beta, float k"


def lrn(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`x[c] * (k + alpha / size * sum(x[j] ** 2 for j in window(c))) ** -beta`.

    The window is placed as in `torch.nn.functional.local_response_norm`.
    """
    return _lrn(x, size, alpha, beta, k)


def _plan(x: Tensor, size: int, alpha: float, beta: float, k: float) -> tuple[Tensor, Lrn]:
    check_map("x", x)
    if not 1 <= size < 2**31:
        raise ValueError(f"size must be at least 1 and below 2**31, not {size}")
    if not (0 <= alpha < math.inf and 0 <= k < math.inf and math.isfinite(beta)):
        raise ValueError(
            f"alpha, beta and k must be finite, and alpha and k not negative: {alpha}, {beta}, {k}"
        )
    layout = is_channels_last(x)
    return output(x, x.shape, layout), Lrn(size, alpha, beta, k, layout)


@torch.library.custom_op("segcli::lrn", mutates_args=(), schema=f"(Tensor x, {_OPTIONS}) -> Tensor")
def _lrn(x: Tensor, *options: Any) -> Tensor:
    y, spec = _plan(x, *options)
    if x.numel():
        backends.select(x).lrn(dense(x, spec.channels_last), y, spec)
    return y


@torch.library.custom_op(
    "segcli::lrn_backward",
    mutates_args=(),
    schema=f"(Tensor grad_y, Tensor x, {_OPTIONS}) -> Tensor",
)
def _lrn_backward(grad_y: Tensor, x: Tensor, *options: Any) -> Tensor:
    grad_x, spec = _plan(x, *options)
    check_shape("grad_y", grad_y, x.shape, x)
    if x.numel():
        grad_y = dense(grad_y.to(x.dtype), spec.channels_last)
        backends.select(x).lrn_backward(grad_y, dense(x, spec.channels_last), grad_x, spec)
    return grad_x


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1:]


def _gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _lrn_backward(grad, *ctx.saved_tensors, *ctx.options), None, None, None, None


_lrn.register_fake(lambda *args: _plan(*args)[0])
_lrn_backward.register_fake(lambda grad_y, *args: _plan(*args)[0])
_lrn.register_autograd(_gradient, setup_context=_remember)
