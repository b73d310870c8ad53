"""Lays out the training curves, for the template to draw as SVG."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segcli import console

LEFT, RIGHT, TOP, BOTTOM = 46, 404, 10, 204

History = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Axis:
    """Round tick values, spread from the position `start` to the position `end`."""

    ticks: list[float]
    start: int
    end: int

    @classmethod
    def covering(cls, low: float, high: float, start: int, end: int) -> "Axis":
        if high - low < 1e-9 * max(1.0, high):
            low, high = min(0.0, low), max(1.0, high)
        rough = (high - low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= rough)
        first, last = math.floor(low / gap), math.ceil(high / gap)
        return cls([gap * tick for tick in range(first, last + 1)], start, end)

    def place(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    lines: dict[str, list[tuple[int, float]]]


def read_history(path: Path) -> History:
    """The lines of a run's metrics file; none if the checkpoint has been copied away from it."""
    if not path.is_file():
        return []
    # A run that is going on may have written half a line.
    *lines, _ = path.read_text(encoding="utf-8", errors="replace").split("\n")
    try:
        return [{**line, "step": int(line["step"])} for line in map(json.loads, filter(str.strip, lines))]
    except (ValueError, KeyError, TypeError):
        console.warn(f"{path} is damaged, so the report has no training curves.")
        return []


def training_charts(history: History) -> list[Chart]:
    """The charts for which the history has enough values to make a curve."""
    losses = {"Validation": "loss", "Training": "train_loss"}
    scores = {
        "mIoU": "mean_iou",
        "Class accuracy": "mean_accuracy",
        "Pixel accuracy": "pixel_accuracy",
    }
    charts = _chart("Loss", history, losses, 1), _chart("Validation scores, %", history, scores, 100)
    return [chart for chart in charts if chart is not None]


def _chart(title: str, history: History, fields: dict[str, str], factor: int) -> Chart | None:
    lines = {}
    for label, field in fields.items():
        known = [line for line in history if line.get(field) is not None]
        if len(finite := [line for line in known if math.isfinite(line[field])]) > 1:
            lines[label] = [(line["step"], line[field] * factor) for line in finite]
    if not lines:
        return None
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    x = Axis.covering(0, max(6, *steps), LEFT, RIGHT)
    return Chart(title, x, Axis.covering(min(values), max(values), BOTTOM, TOP), lines)
