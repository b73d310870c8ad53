"""segcli's ops in torch's own, with no branch on a size, so that they trace for every size at once."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from segcli.export.tracing import end_padding


def replacements() -> dict[Any, Callable[..., Any]]:
    ops = torch.ops.segcli
    return {
        ops.max_pool.default: _max_pool,
        ops.unpool.default: _unpool,
        ops.avg_pool.default: F.avg_pool2d,
        ops.lrn.default: _lrn,
    }


def _max_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    tolerance: float = 0.0,
) -> tuple[Tensor, Tensor]:
    bottom, right = end_padding(kernel, stride, padding, ceil_mode)
    x = F.pad(x, (padding[1], right, padding[0], bottom), value=-torch.inf)
    windows = x.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1])
    cells = [windows[..., row, column] for row, column in itertools.product(*map(range, kernel))]
    y = cells[0]
    for cell in cells[1:]:
        y = torch.maximum(y, cell)
    lowest_winner = y - tolerance
    # The argmax is the length of the first run of losers.
    runs = itertools.accumulate((cell < lowest_winner for cell in cells[:-1]), torch.logical_and)
    return y, sum(runs, torch.zeros_like(y, dtype=torch.int16)).to(torch.uint8)


def _unpool(
    y: Tensor,
    argmax: Tensor,
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
) -> Tensor:
    batch, channels, rows, columns = y.shape
    # With room for whole windows: an argmax that was trimmed may name a cell beyond the edge.
    height, width = (length + pad + window for length, pad, window in zip(size, padding, kernel, strict=True))
    codes = argmax.long()
    tops = torch.arange(rows, device=y.device)[:, None] * stride[0]
    lefts = torch.arange(columns, device=y.device) * stride[1]
    places = (tops + codes // kernel[1]) * width + lefts + codes % kernel[1]
    x = y.new_zeros(batch, channels, height * width).scatter_add(2, places.flatten(2), y.flatten(2))
    return x.view(batch, channels, height, width)[..., padding[0] : -kernel[0], padding[1] : -kernel[1]]


def _lrn(x: Tensor, size: int, alpha: float, beta: float, k: float) -> Tensor:
    squares = F.pad(x * x, (0, 0, 0, 0, size // 2, (size - 1) // 2))
    return x * (k + alpha * squares.unfold(1, size, 1).mean(-1)) ** -beta
