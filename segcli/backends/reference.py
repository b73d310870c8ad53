"""The kernels in plain torch: the definition, and the path for any other device or dtype."""

import itertools
from collections.abc import Iterator
from types import EllipsisType

import torch
import torch.nn.functional as F
from torch import Tensor

from segcli.backends.interface import Loss, Lrn, Pooling, Sampling

Region = tuple[EllipsisType, slice, slice]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def pick_labels(target: Tensor, height: int, width: int, sampling: Sampling) -> Tensor:
    top, left, step, per = sampling
    if per == 1:
        return target[..., top : top + height * step : step, left : left + width * step : step]
    rows = top + torch.arange(height, device=target.device) * step // per
    columns = left + torch.arange(width, device=target.device) * step // per
    return target[..., rows[:, None], columns]


class Reference:
    name = "plain torch"
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

    def max_pool(self, x: Tensor, y: Tensor, argmax: Tensor, pooling: Pooling, tolerance: float) -> None:
        places = list(_window_cells(x, y, pooling))
        y.fill_(-torch.inf)
        for _, cells, windows in places:
            y[windows] = torch.maximum(y[windows], x[cells])
        enough = _widen(y) - tolerance
        for code, cells, windows in reversed(places):  # So that the first cell wins.
            argmax[windows].masked_fill_((x[cells] >= enough[windows]) | x[cells].isnan(), code)

    def unpool(self, y: Tensor, argmax: Tensor, x: Tensor, pooling: Pooling) -> None:
        total = _widen(x.zero_())
        for code, cells, windows in _window_cells(x, y, pooling):
            total[cells].add_(torch.where(argmax[windows] == code, y[windows], 0))
        x.copy_(total)

    def gather(self, x: Tensor, argmax: Tensor, y: Tensor, pooling: Pooling) -> None:
        y.zero_()
        for code, cells, windows in _window_cells(x, y, pooling):
            y[windows] = torch.where(argmax[windows] == code, x[cells], y[windows])

    def avg_pool(self, x: Tensor, y: Tensor, pooling: Pooling) -> None:
        total = _widen(y.zero_())
        for _, cells, windows in _window_cells(x, y, pooling):
            total[windows].add_(x[cells])
        y.copy_(total / _window_areas(x, y, pooling))

    def avg_pool_backward(self, grad_y: Tensor, grad_x: Tensor, pooling: Pooling) -> None:
        share = _widen(grad_y) / _window_areas(grad_x, grad_y, pooling)
        total = _widen(grad_x.zero_())
        for _, cells, windows in _window_cells(grad_x, grad_y, pooling):
            total[cells].add_(share[windows])
        grad_x.copy_(total)

    def lrn(self, x: Tensor, y: Tensor, lrn: Lrn) -> None:
        x = _widen(x)
        y.copy_(x * _lrn_base(x, lrn) ** -lrn.beta)

    def lrn_backward(self, grad_y: Tensor, x: Tensor, grad_x: Tensor, lrn: Lrn) -> None:
        x = _widen(x)
        base = _lrn_base(x, lrn)
        direct = grad_y * base**-lrn.beta
        # A channel lies in the windows of the mirrored window's channels.
        cross = _channel_sums(direct * x / base, (lrn.size - 1) // 2, lrn.size // 2)
        grad_x.copy_(direct - 2 * lrn.alpha * lrn.beta / lrn.size * x * cross)

    def loss(
        self,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        bad_label: Tensor,
        pixel_losses: Tensor | None,
        loss: Loss,
    ) -> tuple[Tensor, Tensor]:
        labels, counted, scored = _labels(scores, target, loss)
        log_p = _log_probs(scores, loss).gather(1, labels)
        values = -_label_weights(labels, weight, loss) * log_p
        if loss.gamma:
            values *= (-log_p.expm1()) ** loss.gamma
        bad = counted & ~scored
        bad_label.bitwise_or_(bad.any())
        values = torch.where(scored, values, 0).masked_fill_(bad, torch.nan)
        if pixel_losses is not None:
            pixel_losses.copy_(values[:, 0])
        return values.sum(), counted.sum()

    def loss_backward(
        self,
        upstream: Tensor,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        grad_scores: Tensor,
        loss: Loss,
    ) -> None:
        labels, _, scored = _labels(scores, target, loss)
        log_probs = _log_probs(scores, loss)
        scale = upstream[:, None] if upstream.dim() else upstream
        scale = scale * _label_weights(labels, weight, loss)
        if loss.gamma:
            log_p = log_probs.gather(1, labels)
            p, miss = log_p.exp(), -log_p.expm1()
            # p log p / (1 - p) tends to -1 at p = 1 and to 0 at p = 0.
            ratio = torch.where(miss > 0, torch.where(p > 0, p * log_p, 0) / miss, -1)
            scale = scale * miss**loss.gamma * (1 - loss.gamma * ratio)
        slope = log_probs.exp() if loss.softmax else torch.zeros_like(log_probs)
        slope.scatter_(1, labels, slope.gather(1, labels) - 1)
        grad_scores.copy_(torch.where(scored, scale * slope, 0))


REFERENCE = Reference()


def _widen(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def _window_cells(x: Tensor, y: Tensor, pooling: Pooling) -> Iterator[tuple[int, Region, Region]]:
    """For each place in the window: its code, its real cells in x, and their windows in y."""

    def along(axis: int) -> Iterator[tuple[int, slice, slice]]:
        stride = pooling.stride[axis]
        for place in range(pooling.kernel[axis]):
            shift = place - pooling.padding[axis]
            first = max(0, -(shift // stride))
            end = min(y.shape[2 + axis], (x.shape[2 + axis] - 1 - shift) // stride + 1)
            if first < end:
                cells = slice(first * stride + shift, (end - 1) * stride + shift + 1, stride)
                yield place, cells, slice(first, end)

    for (row, x_rows, y_rows), (col, x_cols, y_cols) in itertools.product(along(0), along(1)):
        yield row * pooling.kernel[1] + col, (..., x_rows, x_cols), (..., y_rows, y_cols)


def _window_areas(x: Tensor, y: Tensor, pooling: Pooling) -> Tensor:
    def along(axis: int) -> Tensor:
        starts = torch.arange(y.shape[2 + axis], device=y.device) * pooling.stride[axis]
        padded = x.shape[2 + axis] + 2 * pooling.padding[axis]
        return (padded - starts).clamp(max=pooling.kernel[axis])

    return along(0)[:, None] * along(1)


def _channel_sums(x: Tensor, before: int, after: int) -> Tensor:
    """Each window is summed afresh: a sliding sum would cancel badly after one huge channel."""
    channels = x.shape[1]
    before, after = min(before, channels - 1), min(after, channels - 1)
    padded = F.pad(x, (0, 0, 0, 0, before, after))
    total = torch.zeros_like(x)
    for first in range(before + after + 1):
        total += padded[:, first : first + channels]
    return total


def _lrn_base(x: Tensor, lrn: Lrn) -> Tensor:
    return lrn.k + lrn.alpha / lrn.size * _channel_sums(x * x, lrn.size // 2, (lrn.size - 1) // 2)


def _log_probs(scores: Tensor, loss: Loss) -> Tensor:
    return _widen(scores).log_softmax(1) if loss.softmax else _widen(scores)


def _labels(scores: Tensor, target: Tensor, loss: Loss) -> tuple[Tensor, Tensor, Tensor]:
    """N×1×H×W each: labels safe to index with, pixels not ignored, and those that name a class."""
    _, classes, height, width = scores.shape
    labels = pick_labels(target, height, width, loss.sampling)[:, None].long()
    counted = labels != loss.ignore_index
    scored = counted & (labels >= 0) & (labels < classes)
    return labels * scored, counted, scored


def _label_weights(labels: Tensor, weight: Tensor | None, loss: Loss) -> Tensor | float:
    return loss.alpha if weight is None else loss.alpha * weight[labels]
