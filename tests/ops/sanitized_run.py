"""Drives every C++ kernel over awkward sizes and values. `test_backends.py` runs it under ASan and UBSan.

It calls the back end directly, as the op layer's imports take very long under ASan.
"""

import itertools

import torch

from segcli.backends.cpu import library
from segcli.backends.cpu.launch import CpuBackend
from segcli.backends.interface import Loss, Lrn, Pooling, Sampling
from segcli.ops._window import pooled_length

SHAPES = [
    (1, 1, 1, 1),
    (2, 2, 3, 67),
    (1, 3, 20, 32),
    (1, 5, 4, 4),
    (2, 16, 5, 9),
    (1, 19, 7, 39),
    (3, 40, 17, 18),
]
WINDOWS = [
    ((2, 2), (2, 2), (0, 0)),
    ((3, 3), (2, 2), (1, 1)),
    ((2, 2), (1, 1), (0, 0)),
    ((1, 5), (3, 3), (0, 2)),
]


def run_pooling(backend, x, channels_last):
    for window, ceil_mode in itertools.product(WINDOWS, [False, True]):
        size = [pooled_length(*axis, ceil_mode) for axis in zip(x.shape[2:], *window, strict=True)]
        if min(size) < 1:
            continue
        pooling, y, out = Pooling(*window, channels_last), torch.empty(*x.shape[:2], *size), x.clone()
        argmax = torch.empty_like(y, dtype=torch.uint8)
        backend.max_pool(x, y, argmax, pooling, 0.0)
        backend.unpool(y, argmax.random_(), out, pooling)
        backend.gather(x, argmax, y, pooling)
        backend.avg_pool(x, y, pooling)
        backend.avg_pool_backward(y, out, pooling)


def run_lrn(backend, x, channels_last):
    for size, beta in [(1, 1.0), (4, 0.75), (5, 0.75), (99, 0.5)]:
        lrn, out = Lrn(size, 1.0, beta, 1.0, channels_last), torch.empty_like(x)
        backend.lrn(x, out, lrn)
        backend.lrn_backward(x, x, out, lrn)


def run_losses(backend, x, channels_last):
    images, classes, height, width = x.shape
    for dtype, (step, per), softmax in itertools.product(
        [torch.int16, torch.int64], [(1, 1), (3, 2)], [False, True]
    ):
        size = [(length - 1) * step // per + 2 for length in (height, width)]
        target = torch.randint(-2, classes + 2, (images, *size), dtype=dtype)
        target[0, 1, 1] = torch.iinfo(dtype).min
        loss = Loss(softmax, 1.0, 0.5 * softmax, -1, Sampling(1, 1, step, per), channels_last)
        weight, pixel_losses = torch.ones(classes), torch.empty(images, height, width)
        total, _ = backend.loss(x, target, weight, torch.zeros(1, dtype=torch.int32), pixel_losses, loss)
        backend.count_labels(x, target, loss)
        backend.loss(
            x, target, weight, torch.zeros(1, dtype=torch.int32), None, loss, total, torch.empty_like(x)
        )
        for upstream in (total, pixel_losses):
            backend.loss_backward(upstream, x, target, weight, torch.empty_like(x), loss)


torch.manual_seed(0)
torch.set_num_threads(2)
for isa in library.usable_isas():
    kernels, _ = library.open_library("ops", isa)
    # The kernels see only sizes and the layout flag, so one buffer serves as both layouts.
    for shape, channels_last, run in itertools.product(
        SHAPES, [False, True], [run_pooling, run_lrn, run_losses]
    ):
        x = torch.randn(shape)
        x.view(-1)[::13], x.view(-1)[::17] = torch.nan, torch.inf
        run(CpuBackend(kernels, isa), x, channels_last)
    print(kernels)
