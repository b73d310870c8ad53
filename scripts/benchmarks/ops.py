"""Times segcli's ops, forward and backward, against stock PyTorch, and prints a Markdown table."""

import argparse
import math
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from segcli import backends, ops

Op = Callable[[Tensor, Tensor], Tensor]
LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}


class Case(NamedTuple):
    title: str
    shape: tuple[int, int, int, int]
    bytes_per_value: float  # What both passes must read and write.
    ours: Op
    stock: list[Op]


def stock_focal(x: Tensor, target: Tensor) -> Tensor:
    nll = F.cross_entropy(x, target, ignore_index=255, reduction="none")
    return ((1 - (-nll).exp()) ** 2 * nll).sum() / (target != 255).sum()


def sliced_lrn(x: Tensor, _: Tensor) -> Tensor:
    """torch.compile fuses this form, unlike the 3-D pooling inside `local_response_norm`."""
    squares = F.pad(x * x, (0, 0, 0, 0, 2, 2))
    first, *rest = (squares[:, i : i + x.shape[1]] for i in range(5))
    root = torch.rsqrt(1 + 1e-4 / 5 * sum(rest, first))
    return x * root * root.sqrt()


STOCK_LRN: list[Op] = [lambda x, _: F.local_response_norm(x, 5), sliced_lrn]
CASES = {
    "pool": Case(
        "Pool + unpool",
        (3, 64, 360, 480),
        4 * (4 + 5 / 4),
        lambda x, _: ops.unpool(*ops.max_pool(x, 2), x.shape),
        [lambda x, _: F.max_unpool2d(*F.max_pool2d_with_indices(x, [2, 2]), [2, 2])],
    ),
    "lrn": Case("LRN", (3, 64, 360, 480), 20, lambda x, _: ops.lrn(x, 5), STOCK_LRN),
    "lrn-rgb": Case("LRN", (64, 3, 360, 480), 20, lambda x, _: ops.lrn(x, 5), STOCK_LRN),
    "focal": Case("Focal loss", (16, 11, 360, 480), 12 + 16 / 11, ops.focal_loss, [stock_focal]),
    "nll": Case(
        "NLL with log-softmax",
        (16, 11, 360, 480),
        12 + 16 / 11,
        ops.cross_entropy,
        [partial(F.cross_entropy, ignore_index=255)],
    ),
}


def both_passes(op: Op, x: Tensor, target: Tensor, upstream: Tensor) -> Tensor:
    y = op(x, target)
    return torch.autograd.grad(y, x, upstream if y.dim() else None)[0]


def contenders(case: Case) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    torch.manual_seed(0)
    values, upstream = torch.randn(2, *case.shape)
    target = torch.randint(case.shape[1], values[:, 0].shape)
    target[:, :10] = 255
    for layout, memory_format in LAYOUTS.items():
        x, grad = (t.clone(memory_format=memory_format) for t in (values, upstream))
        run = partial(both_passes, x=x.requires_grad_(), target=target, upstream=grad)
        yield f"segcli {layout}", partial(run, case.ours)
        for op in case.stock:
            yield f"eager {layout}", partial(run, op)
            yield f"`torch.compile` {layout}", partial(run, torch.compile(op, dynamic=False))


def measure(case: Case, rounds: int) -> dict[str, float]:
    """The best time of each contender and of a plain copy, taken in turn."""
    torch.compiler.reset()
    runs = list(contenders(case))
    expected = runs[0][1]()
    for name, run in runs:  # Also the warm-up.
        if (run() - expected).norm() > 1e-4 * expected.norm():
            raise SystemExit(f"{case.title}: {name} gives another gradient than segcli")
    runs.append(("copy", partial(torch.zeros_like(expected).copy_, expected)))
    best: dict[str, float] = {}
    for _ in range(rounds):
        for name, run in runs:
            start = time.perf_counter()
            run()
            best[name] = min(time.perf_counter() - start, best.get(name, math.inf))
        # Stock forms far behind the fastest would take most of the time and cannot win.
        lead = min(seconds for name, seconds in best.items() if not name.startswith(("segcli", "copy")))
        runs = [(name, run) for name, run in runs if best[name] < 2.5 * lead]
    return best


def table(names: Iterable[str] = tuple(CASES), rounds: int = 5) -> Iterator[str]:
    route = backends.describe()["cpu"]
    if route.path != "native":
        raise SystemExit(f"The C++ kernels are needed for this benchmark: {route.reason}")
    yield f"{route.reason}, {torch.get_num_threads()} threads. Pairs are NCHW / channels-last.\n"
    yield "| Forward and backward | segcli | Fastest stock form | Speed-up | Share of copy bandwidth |"
    yield "|---|---|---|---|---|"
    for case in (CASES[name] for name in names):
        best = measure(case, rounds)
        ours, copy = [best.pop(f"segcli {layout}") for layout in LAYOUTS], best.pop("copy")
        rival = min(best, key=lambda name: best[name])
        floor = copy * case.bytes_per_value / 8
        cells = [
            f"{case.title}, {'×'.join(map(str, case.shape))}",
            " / ".join(f"{seconds * 1e3:.1f}" for seconds in ours) + " ms",
            f"{best[rival] * 1e3:.0f} ms, {rival}",
            " / ".join(f"{best[rival] / seconds:.1f}×" for seconds in ours),
            " / ".join(f"{floor / seconds:.0%}" for seconds in ours)
            + f" of {8 * math.prod(case.shape) / copy / 1e9:.0f} GB/s",
        ]
        yield f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for line in table(options.case or CASES, options.rounds):
        print(line, flush=True)
