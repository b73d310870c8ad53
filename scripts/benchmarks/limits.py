"""What the machine can do at best, and the least work that a step has to do."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from scripts.benchmarks.contenders import Case, build_model
from scripts.benchmarks.stock import stock_model
from segcli.backends import memory

# For each kernel size: the side of an output tile, and the products per tile and pair of channels.
_TRANSFORMS = {1: (4, 16), 3: (4, 36), 7: (10, 382)}


class Limits(NamedTuple):
    flops: float  # per second, in a large float32 matrix product or convolution, whichever is faster
    copied_bytes: float  # read plus written, per second


class Work(NamedTuple):
    direct_flops: float
    transform_flops: float
    moved_bytes: float


def _best_seconds(action: Callable[[], object]) -> float:
    best = math.inf
    for _ in range(6):
        start = time.perf_counter()
        action()
        best = min(best, time.perf_counter() - start)
    return best


def measure_limits() -> Limits:
    a, b, product = torch.randn(3, 2048, 2048)
    matrix_rate = 2 * 2048**3 / _best_seconds(lambda: torch.mm(a, b, out=product))
    # MKL, which torch multiplies matrices with, leaves AVX-512 unused on some processors; oneDNN does not.
    x, weight = (
        torch.randn(n, 128, s, s).to(memory_format=torch.channels_last) for n, s in ((4, 66), (128, 7))
    )
    direct_rate = 2 * 4 * 60**2 * weight.numel() / _best_seconds(lambda: torch.conv2d(x, weight))
    source, copy = (memory.empty((1 << 26,), torch.float32, torch.device("cpu")).fill_(1) for _ in range(2))
    return Limits(
        max(matrix_rate, direct_rate), 2 * source.nbytes / _best_seconds(lambda: copy.copy_(source))
    )


def count_work(case: Case) -> Work:
    """Each convolution's products, and the traffic of its output.

    The output is written and read. In training it is read once more, and its gradient is written and read.
    """
    layers: list[Work] = []

    def count(conv: nn.Conv2d, _: object, output: Tensor) -> None:
        images, _, height, width = output.shape
        tile, products = _TRANSFORMS[conv.kernel_size[0]]
        passes = (3 if layers else 2) if case.training else 1  # the image needs no gradient
        per_product = 2 * passes * images * conv.in_channels * conv.out_channels
        direct = per_product * height * width * conv.kernel_size[0] ** 2
        transformed = per_product * math.ceil(height / tile) * math.ceil(width / tile) * products
        layers.append(Work(direct, transformed, 4 * output.numel() * (5 if case.training else 2)))

    with torch.device("meta"):
        model = stock_model(build_model(case), torch.contiguous_format)
        for module in model.modules():
            if isinstance(module, nn.Conv2d):
                module.register_forward_hook(count)
        model(torch.empty(case.batch, 3, case.height, case.width))
    return Work(*map(sum, zip(*layers, strict=True)))
