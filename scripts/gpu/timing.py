"""Times each op, forward and backward, against stock torch: eager, and under torch.compile."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from segcli import ops

from .parity import Op, Shape, make_input, upstream_for

# Large enough to leave every cache, and for kernels to outlast Python's part in launching them.
SHAPE: Shape = (32, 16, 512, 512)
SETTINGS = ((torch.float32, "nchw"), (torch.float16, "channels_last"))


class Contest(NamedTuple):
    ours: Op
    stock: Op
    traffic: float  # the fewest bytes that both passes must move


def contests(x: Tensor) -> dict[str, Contest]:
    target = torch.randint(x.shape[1], (len(x), *x.shape[2:]), device=x.device)
    codes = x.numel() / 4

    def stock_focal(x: Tensor) -> Tensor:
        nll = F.cross_entropy(x.float(), target, reduction="none")
        return ((1 - (-nll).exp()) ** 2 * nll).mean()

    pooled, scored = 2.5 * x.nbytes, 3 * x.nbytes + 2 * target.nbytes
    return {
        "max_pool": Contest(
            lambda x: ops.max_pool(x, 2)[0], lambda x: F.max_pool2d(x, 2), pooled + 2 * codes
        ),
        "max_pool+unpool": Contest(
            lambda x: ops.unpool(*ops.max_pool(x, 2), x.shape),
            lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), [2, 2]),
            2 * pooled + 4 * codes,
        ),
        "avg_pool": Contest(lambda x: ops.avg_pool(x, 2), lambda x: F.avg_pool2d(x, 2), pooled),
        "lrn": Contest(lambda x: ops.lrn(x, 5), lambda x: F.local_response_norm(x, 5), 5 * x.nbytes),
        "focal_loss": Contest(lambda x: ops.focal_loss(x, target), stock_focal, scored),
        "cross_entropy": Contest(
            lambda x: ops.cross_entropy(x, target), lambda x: F.cross_entropy(x.float(), target), scored
        ),
    }


def seconds(work: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median of three batches of calls, after one to warm up."""
    batches = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.get_device_module(device).synchronize()
        batches.append((time.perf_counter() - started) / repeats)
    return statistics.median(batches[1:])


def both_passes(op: Op, x: Tensor, repeats: int) -> float:
    result = op(x)
    upstream = torch.empty_like(result).copy_(upstream_for(result))  # in the result's layout
    del result
    return seconds(lambda: torch.autograd.grad(op(x), x, upstream), x.device, repeats)


def report(device: torch.device, shape: Shape = SHAPE, repeats: int = 10, compiler: str = "inductor") -> None:
    failures = 0
    for dtype, layout in SETTINGS:
        x = make_input(shape, dtype, layout, device)
        copy_rate = 2 * x.nbytes / seconds(functools.partial(torch.empty_like(x).copy_, x), device, repeats)
        x = x.detach().requires_grad_()
        print(f"{dtype}, {layout} {shape}. A copy moves {copy_rate / 1e9:.0f} GB/s.")
        print(f"{'forward+backward':18}{'ms':>8}{'of copy':>9}{'eager/ours':>12}{'compiled/ours':>15}")
        for name, contest in contests(x).items():
            try:
                ours = both_passes(contest.ours, x, repeats)
                print(f"{name:18}{1e3 * ours:8.3f}{contest.traffic / ours / copy_rate:9.0%}", end="")
                print(f"{both_passes(contest.stock, x, repeats) / ours:11.2f}×", end="", flush=True)
                compiled = torch.compile(contest.stock, dynamic=False, backend=compiler)
                print(f"{both_passes(compiled, x, repeats) / ours:14.2f}×", flush=True)
            except Exception as error:  # such as torch.compile without a C compiler
                print(f"  {name} failed: {error!r:.300}", flush=True)
                failures += 1
    assert not failures, f"{failures} benchmarks failed"
