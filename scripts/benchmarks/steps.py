"""Measures whole steps against stock PyTorch and onnxruntime, taken in turn, and prints Markdown tables."""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from scripts.benchmarks import loading
from scripts.benchmarks.contenders import ONNX, OURS, STOCK_WAITING, TORCH, Case, Worker
from scripts.benchmarks.limits import count_work, measure_limits
from segcli.backends.cpu import open_library

ROWS = {
    "basic": Case("basic", True, 2, 360, 480),
    "vgg16": Case("vgg16", True, 2, 360, 480),
    "mini": Case("mini", True, 6, 224, 224),
    "resnet18": Case("resnet18", True, 6, 224, 224),
    "mobile": Case("mobile", True, 6, 320, 320),
    "dinov2": Case("dinov2", True, 6, 224, 224),
    "dinov2-features": Case("dinov2", False, 1, 360, 480),
    "basic-inference": Case("basic", False, 1, 360, 480),
    "vgg16-inference": Case("vgg16", False, 1, 360, 480),
}
SECTIONS = ("growth", "loading", "layers")
BASELINES = {name.lower().replace(" ", "-"): name for name in (*TORCH, ONNX)}
AVX2_CAPS = {
    "SEGCLI_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
TURN_SECONDS = 0.5
LARGEST_GAP = 0.02  # in the median; rounding flips some argmaxes, which moves single values far


class Measured(NamedTuple):
    seconds: float
    peak_bytes: int


def compete(case: Case, contenders: Sequence[str], turns: int) -> dict[str, Measured]:
    """Each contender's median step. All warm up side by side, and then only one runs at a time."""
    print(f"Measuring {case}", file=sys.stderr)
    workers = {name: Worker(case, name) for name in contenders}
    try:
        evidence = {name: worker.evidence() for name, worker in workers.items()}
        for name, found in evidence.items():
            if not (gap := float((found / evidence[OURS] - 1).abs().median())) < LARGEST_GAP:
                raise SystemExit(f"{name} differs from {OURS} by {gap:.1%} on {case}")
        for _ in range(turns):
            for worker in workers.values():
                worker.run(TURN_SECONDS)
    finally:
        for worker in workers.values():
            worker.stop()
    return {
        name: Measured(statistics.median(worker.seconds), worker.peak_bytes)
        for name, worker in workers.items()
    }


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---", *["--:"] * (len(header) - 1)], *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f}"


def print_comparison(results: dict[Case, dict[str, Measured]], baselines: Sequence[str]) -> None:
    names = [*baselines, OURS]
    times, peaks = [], []
    for case, measured in results.items():
        ours, others = measured[OURS], [measured[name] for name in baselines if name in measured]
        speed_up, shares = "", ["", ""]
        if others:
            fastest, smallest = min(others), min(others, key=lambda other: other.peak_bytes)
            speed_up = f"{fastest.seconds / ours.seconds:.1f}×"
            shares = [f"{ours.peak_bytes / other.peak_bytes:.2f}" for other in (fastest, smallest)]
        found = [measured.get(name) for name in names]
        times.append([case, *(milliseconds(one.seconds) if one else "" for one in found), speed_up])
        if case.training:
            peaks.append([case, *(f"{one.peak_bytes / 1e6:,.0f}" if one else "" for one in found), *shares])
    print_table("Time (ms)", ["", *names, "against the fastest"], times)
    if peaks:
        header = ["", *names, "share of the fastest's", "share of the smallest"]
        print_table("Peak memory above the idle process (MB)", header, peaks)


def print_distances(results: dict[Case, dict[str, Measured]]) -> None:
    limits, rows = measure_limits(), []
    for case, measured in results.items():
        work, seconds = count_work(case), measured[OURS].seconds
        floors = work.transform_flops / limits.flops, work.moved_bytes / limits.copied_bytes
        direct = milliseconds(work.direct_flops / limits.flops)
        rows.append([case, direct, *map(milliseconds, (*floors, seconds)), f"{seconds / max(floors):.1f}×"])
    rates = f"{limits.flops / 1e9:.0f} GFLOP/s and {limits.copied_bytes / 1e9:.0f} GB/s"
    print_table(
        f"Distance to the limits of {rates} (ms)",
        ["", "direct products", "transformed products", "map traffic", OURS, "over the higher floor"],
        rows,
    )


def print_growth(cases: Iterable[Case]) -> None:
    rows = []
    for case in cases:
        small = case._replace(batch=1)
        large = small._replace(height=round(case.height * 10**0.5), width=round(case.width * 10**0.5))
        before, after = (compete(size, [OURS], turns=1)[OURS] for size in (small, large))
        ratios = (f"{grown / first:.1f}×" for grown, first in zip(after, before, strict=True))
        rows.append([large, milliseconds(after.seconds), f"{after.peak_bytes / 1e6:,.0f}", *ratios])
    print_table("At ten times the pixels", ["", "ms", "MB", "growth in time", "growth in memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parts = [*ROWS, *SECTIONS]
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=parts, metavar="PART", help=", ".join(parts)
    )
    parser.add_argument(
        "--baselines",
        nargs="*",
        choices=BASELINES,
        default=list(BASELINES),
        help="default: all; none if empty",
    )
    parser.add_argument("--turns", type=int, default=3, help="how often each contender is timed (default: 3)")
    parser.add_argument("--avx2", action="store_true", help="cap segcli and torch at AVX2; skips onnxruntime")
    options = parser.parse_args()
    if options.turns < 1:
        parser.error("--turns must be at least 1")
    if options.avx2 and not AVX2_CAPS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | AVX2_CAPS)

    baselines = [name for key, name in BASELINES.items() if key in options.baselines]
    if options.avx2 and ONNX in baselines:  # it has no such switch
        baselines.remove(ONNX)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {open_library('conv')[1]} kernels")
    cases = [case for name, case in ROWS.items() if name in options.only]
    results = {
        case: compete(case, [OURS, *(name for name in baselines if case.suits(name))], options.turns)
        for case in cases
    }
    if results:
        print_comparison(results, baselines)
    # Not all layers of the other models are transformed.
    if transformed := {case: results[case] for case in results if case.model in ("basic", "vgg16", "mini")}:
        print_distances(transformed)
    if "growth" in options.only:
        print_growth(cases or ROWS.values())
    if "loading" in options.only:
        header = ["", "first pass, decoding", "later passes, cached"]
        print_table("Reading and augmenting, as a share of the step", header, loading.rows())
    if "layers" in options.only:
        print("\n### Single layers\n", flush=True)
        command = [sys.executable, "-P", "-m", "scripts.benchmarks.ops"]
        subprocess.run(command, env=os.environ | STOCK_WAITING, check=True)


if __name__ == "__main__":
    main()
