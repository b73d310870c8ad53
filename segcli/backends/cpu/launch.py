"""Calls the C++ kernels. The structures mirror those in `kernels/cpu` and `kernels/common`."""

import ctypes
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from segcli.backends.interface import Loss, Lrn, Pooling


class _Lrn(ctypes.Structure):
    _fields_ = (("size", c_int), ("alpha", c_float), ("beta", c_float), ("k", c_float))


class _Loss(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("images", "classes", "height", "width")),
        *((name, c_int64) for name in ("target_height", "target_width", "label_bytes")),
        *((name, c_int64) for name in ("top", "left", "step", "per")),
        *((name, c_int64) for name in ("ignore_index", "channels_last", "softmax")),
        ("alpha", c_float),
        ("gamma", c_float),
    )


class CpuBackend:
    dtypes = (torch.float32,)

    def __init__(self, library: ctypes.CDLL, isa: str) -> None:
        self.name = f"C++ kernels, {isa}"
        self._library = library

    def max_pool(self, x: Tensor, y: Tensor, argmax: Tensor, pooling: Pooling, tolerance: float) -> None:
        self._run("max_pool", _pool_shape(x, y, pooling), c_float(tolerance), x, y, argmax)

    def unpool(self, y: Tensor, argmax: Tensor, x: Tensor, pooling: Pooling) -> None:
        self._run("unpool", _pool_shape(x, y, pooling), y, argmax, x)

    def gather(self, x: Tensor, argmax: Tensor, y: Tensor, pooling: Pooling) -> None:
        self._run("gather", _pool_shape(x, y, pooling), x, argmax, y)

    def avg_pool(self, x: Tensor, y: Tensor, pooling: Pooling) -> None:
        self._run("avg_pool", _pool_shape(x, y, pooling), x, y)

    def avg_pool_backward(self, grad_y: Tensor, grad_x: Tensor, pooling: Pooling) -> None:
        self._run("avg_pool_backward", _pool_shape(grad_x, grad_y, pooling), grad_y, grad_x)

    def lrn(self, x: Tensor, y: Tensor, lrn: Lrn) -> None:
        self._run("lrn", *_lrn_shape(x, lrn), x, y)

    def lrn_backward(self, grad_y: Tensor, x: Tensor, grad_x: Tensor, lrn: Lrn) -> None:
        self._run("lrn_backward", *_lrn_shape(x, lrn), grad_y, x, grad_x)

    def loss(
        self,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        bad_label: Tensor,
        pixel_losses: Tensor | None,
        loss: Loss,
        upstream: Tensor | None = None,
        grad: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """With a 0-D `upstream`, the same pass also writes what `loss_backward` would."""
        total, count = scores.new_empty(()), scores.new_empty((), dtype=torch.int64)
        shape = _loss_shape(scores, target, loss)
        self._run(
            "loss", shape, scores, target, weight, bad_label, pixel_losses, total, count, upstream, grad
        )
        return total, count

    def count_labels(self, scores: Tensor, target: Tensor, loss: Loss) -> Tensor:
        count = scores.new_empty((), dtype=torch.int64)
        self._run("count_labels", _loss_shape(scores, target, loss), target, count)
        return count

    def loss_backward(
        self,
        upstream: Tensor,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        grad_scores: Tensor,
        loss: Loss,
    ) -> None:
        shape, per_pixel = _loss_shape(scores, target, loss), c_int(upstream.dim() > 0)
        self._run("loss_backward", shape, per_pixel, upstream, scores, target, weight, grad_scores)

    def _run(self, kernel: str, *arguments: object) -> None:
        values = [c_void_p(a.data_ptr()) if isinstance(a, Tensor) else a for a in arguments]
        getattr(self._library, f"seg_{kernel}")(*values, torch.get_num_threads())


def _pool_shape(x: Tensor, y: Tensor, pooling: Pooling) -> object:
    images, channels, height, width = x.shape
    (kh, kw), (sh, sw), (ph, pw), channels_last = pooling
    planes, depth = (images, channels) if channels_last else (images * channels, 1)
    rows, columns = (height, y.shape[2], kh, sh, ph), (width, y.shape[3], kw, sw, pw)
    return (c_int64 * 12)(planes, depth, *rows, *columns)


def _lrn_shape(x: Tensor, lrn: Lrn) -> tuple[object, object]:
    images, channels, height, width = x.shape
    shape = (c_int64 * 4)(images, channels, height * width, lrn.channels_last)
    return shape, ctypes.byref(_Lrn(*lrn[:4]))


def _loss_shape(scores: Tensor, target: Tensor, loss: Loss) -> object:
    sizes = *scores.shape, *target.shape[1:], target.element_size(), *loss.sampling
    flags = loss.ignore_index, loss.channels_last, loss.softmax
    return ctypes.byref(_Loss(*sizes, *flags, loss.alpha, loss.gamma))
