"""The plots in the docs, drawn from the results files."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from scripts.scoring.results import read_results, read_runs
from scripts.scoring.table import INT8, PAGE, machines, runs_of
from segcli.config import TrainConfig
from segcli.report.charts import Axis

LATENCIES, ROUNDS = (
    Path(__file__).parents[1] / "benchmarks/latency.jsonl",
    Path(__file__).with_name("rounds.jsonl"),
)
WIDTH, HEIGHT, TOP, BOTTOM = 720, 340, 40, 290
BLUE, ORANGE, GREY = "#1f6fb2", "#c8590a", "#555"
MILLISECONDS = (5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000)
MINUTES = (2, 3, 5, 10, 20, 30, 60, 90)
CURVES = {"CamVid": ("367 labels", BLUE), "CamVid-10": ("10 labels", ORANGE)}
# The run of the last release that stands for each model. The latencies are of its networks.
SHOWN = (
    "CamVid mobile 15m --teacher",
    "CamVid dinov2 10m",
    "CamVid resnet18 10m",
    "CamVid mini 10m loss=nll train.optimizer=adamw train.fit_biases=false",
    "CamVid basic 1h",
    "CamVid vgg16 5m",
)


def plots() -> dict[Path, str]:
    drawings = {"minutes": _minutes(), "latency": _latency(), "effort": _effort()}
    return {PAGE.with_name(f"{name}.svg"): _svg(parts) for name, parts in drawings.items()}


def _minutes() -> Iterator[str]:
    rows = [row for row in read_runs()[1] if row.data in CURVES and row.model == "dinov2" and not row.options]
    results = [each for each in read_results() if each.row in {row.name for row in rows}]
    machine = machines(results)[0]
    results = [each for each in results if each.machine == machine]
    curves: dict[tuple[str, bool], list[tuple[float, float]]] = {}
    for row, release in product(rows, (False, True)):
        if runs := runs_of(row.name, results, release):
            minutes = (TrainConfig(time=row.time).seconds or 0) / 60
            score = 100 * fmean(run.scores["mean_iou"] for run in runs)
            curves.setdefault((row.data, release), []).append((minutes, score))
    scores = [score for points in curves.values() for _, score in points]
    x = Axis([math.log(tick) for tick in MINUTES], 55, WIDTH - 30)
    y = Axis.covering(min(scores) - 2, max(scores) + 2, BOTTOM, TOP)
    yield from _frame(x, MINUTES, y, "CamVid test mIoU of dinov2", f"Minutes of training on: {machine}")
    for number, ((data, release), points) in enumerate(sorted(curves.items())):
        (label, colour), dashes = CURVES[data], ' stroke-dasharray="4"' * release
        places = [(x.place(math.log(minutes)), y.place(score)) for minutes, score in sorted(points)]
        line = " ".join(f"{left},{top}" for left, top in places)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"{dashes}/>'
        for left, top in places:
            fill = "#fff" if release else colour
            yield f'<circle cx="{left}" cy="{top}" r="5" stroke="{colour}" fill="{fill}"/>'
        legend = f"○ {label}, last release" if release else f"● {label}"
        yield _text(x.end - 4, BOTTOM - 10 - 18 * (len(curves) - 1 - number), legend, "end", colour)


def _latency() -> Iterator[str]:
    timed = [line for line in _lines(LATENCIES) if line["runtime"] == "onnxruntime"]
    times = {(t["model"], t["precision"]): t["milliseconds"] for t in timed}
    results = [each for each in read_results() if each.release]
    points = []
    for row in (row for row in read_runs()[1] if row.name in SHOWN):
        for precision, name in (("float32", "mean_iou"), ("int8", INT8)):
            scores = [100 * r.scores[name] for r in results if r.row == row.name and name in r.scores]
            if scores:
                label = "int8" if precision == "int8" else f"{row.model}, {row.time}"
                points.append((times[row.model, precision], fmean(scores), label))
    spent, scores, _ = map(list, zip(*points, strict=True))
    ticks = [tick for tick in MILLISECONDS if min(spent) / 2.5 < tick < max(spent) * 2.5]
    x = Axis([math.log(tick) for tick in ticks], 55, WIDTH - 30)
    y = Axis.covering(min(scores) - 2, max(scores) + 2, BOTTOM, TOP)
    yield from _frame(
        x, ticks, y, "CamVid test mIoU", "Milliseconds for a 360×480 image, in onnxruntime on two threads"
    )
    peer = x.place(math.log(timed[0]["milliseconds"]))
    yield f'<path d="M{peer} {TOP}V{BOTTOM}" stroke="{ORANGE}" stroke-dasharray="4"/>'
    yield _text(peer + 6, BOTTOM - 8, f"{timed[0]['model']}: its latency alone", "start", ORANGE)
    for milliseconds, score, label in points:
        left, top = x.place(math.log(milliseconds)), y.place(score)
        yield f'<circle cx="{left}" cy="{top}" r="5" fill="{BLUE}"/>'
        anchor = "end" if left < peer else "middle"  # clear of the peer's line
        yield _text(left, top + (20 if label == "int8" else -10), label, anchor, BLUE)


def _effort() -> Iterator[str]:
    lines = _lines(ROUNDS)
    for panel, data in enumerate(dict.fromkeys(line["data"] for line in lines)):
        own = [line for line in lines if line["data"] == data]
        counts, scores = sorted({line["labels"] for line in own}), [100 * line["miou"] for line in own]
        x = Axis.covering(0, counts[-1], 55 + panel * WIDTH // 2, (panel + 1) * WIDTH // 2 - 20)
        y = Axis.covering(min(scores), max(scores), BOTTOM, TOP)
        yield from _frame(x, x.ticks, y, f"{data}: test mIoU", "Labelled images")
        for number, strategy in enumerate(sorted({line["strategy"] for line in own}, reverse=True)):
            colour, means = (BLUE, ORANGE)[number], []
            for count in counts:
                seeds = [
                    100 * each["miou"]
                    for each in own
                    if (each["strategy"], each["labels"]) == (strategy, count)
                ]
                left = x.place(count) + 3 * number
                yield f'<path d="M{left} {y.place(min(seeds))}V{y.place(max(seeds))}" stroke="{colour}"/>'
                means.append(f"{left},{y.place(fmean(seeds))}")
            yield f'<polyline points="{" ".join(means)}" fill="none" stroke="{colour}" stroke-width="2"/>'
            yield _text(x.end - 4, BOTTOM - 28 + 18 * number, strategy, "end", colour)


def _frame(x: Axis, names: Iterable[float], y: Axis, title: str, caption: str) -> Iterator[str]:
    for tick in y.ticks:
        yield f'<path d="M{x.start} {y.place(tick)}H{x.end}" stroke="#e3e3e3"/>'
        yield _text(x.start - 8, y.place(tick) + 4, f"{tick:g}", "end")
    for tick, name in zip(x.ticks, names, strict=True):
        yield _text(x.place(tick), BOTTOM + 18, f"{name:g}")
    yield _text(x.start, TOP - 18, title, "start", "#111")
    yield _text((x.start + x.end) / 2, BOTTOM + 38, caption)


def _text(left: float, top: float, words: str, anchor: str = "middle", colour: str = GREY) -> str:
    return f'<text x="{left:g}" y="{top:g}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def _svg(parts: Iterable[str]) -> str:
    size = f'width="{WIDTH}" height="{HEIGHT}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def _lines(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]
