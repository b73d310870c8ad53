"""The first-use check: every kernel runs once on a tiny input, against the reference on the CPU."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from segcli.backends.interface import Backend, Loss, Lrn, Pooling, Sampling
from segcli.backends.reference import REFERENCE

# With both layouts, these reach the packed, tiled and one-element kernels.
_SHAPES = ((1, 8, 3, 8), (2, 3, 3, 5))

# A method of Backend and its arguments.
Call = tuple[str, tuple[Any, ...]]


def compare_with_reference(backend: Backend, device: torch.device) -> None:
    """Raises at the first difference. It leaves torch's random state alone."""
    with torch.device("cpu"), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        for dtype, shape, channels_last in itertools.product(backend.dtypes, _SHAPES, (False, True)):
            for method, arguments in calls(shape, dtype, channels_last, generator):
                found = run(backend, device, method, arguments)
                expected = run(REFERENCE, torch.device("cpu"), method, arguments)
                tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
                for ours, theirs in zip(found, expected, strict=True):
                    if not torch.allclose(ours.double(), theirs.double(), tolerance, tolerance):
                        raise ArithmeticError(f"{method} in {dtype} differs from the reference")


def run(backend: Backend, device: torch.device, method: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    """Every tensor of the call afterwards, inputs too: a kernel must leave those as they were."""
    copies = [a.to(device, copy=True) if isinstance(a, Tensor) else a for a in arguments]
    returned = getattr(backend, method)(*copies) or ()
    return [value.cpu() for value in (*copies, *returned) if isinstance(value, Tensor)]


def calls(
    shape: tuple[int, int, int, int], dtype: torch.dtype, channels_last: bool, generator: torch.Generator
) -> Iterator[Call]:
    """A call of each method. Outputs start as noise, so that one left unwritten shows."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images, channels, height, width = shape

    def noise(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=dtype).contiguous(memory_format=layout)

    pooled = images, channels, (height + 1) // 2, (width + 1) // 2
    x, other, y = noise(*shape), noise(*shape), noise(*pooled)
    argmax = torch.empty_like(y, dtype=torch.uint8).random_(4, generator=generator)
    for kernel, padding in (((2, 2), (0, 0)), ((3, 3), (1, 1))):  # 2×2 windows have kernels of their own
        yield from pooling_calls(x, y, argmax, Pooling(kernel, (2, 2), padding, channels_last))

    lrn = Lrn(4, 1.0, 0.75, 1.5, channels_last)
    yield "lrn", (x, other, lrn)
    yield "lrn_backward", (other, x, noise(*shape), lrn)

    target = torch.randint(-1, channels, (images, height + 2, width + 2), generator=generator)
    weight = torch.rand(channels, generator=generator, dtype=torch.float32)
    loss = Loss(True, 0.25, 1.5, -1, Sampling(1, 1, 1, 1), channels_last)
    yield "loss", (x, target, weight, torch.zeros(1, dtype=torch.int32), None, loss)
    yield "loss_backward", (torch.tensor(3.0, dtype=torch.float32), x, target, weight, other, loss)


def pooling_calls(
    x: Tensor, y: Tensor, argmax: Tensor, pooling: Pooling, tolerance: float = 0.0
) -> Iterator[Call]:
    yield "max_pool", (x, y, argmax, pooling, tolerance)
    yield "unpool", (y, argmax, x, pooling)
    yield "gather", (x, argmax, y, pooling)
    yield "avg_pool", (x, y, pooling)
    yield "avg_pool_backward", (y, x, pooling)
