"""Lays out curves and points, for the template to draw as SVG."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from segcli import console
from segcli.evaluation.objects import ObjectScores

LEFT, RIGHT, TOP, BOTTOM = 46, 404, 10, 204
CHARTED_CLASSES = 4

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
    lines: Mapping[str, Sequence[tuple[float, float]]]
    x_title: str = "step"
    scatter: bool = False
    """Loose points, beside the line on which x equals y."""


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


def training_charts(history: History, mean_iou_name: str = "mIoU") -> list[Chart]:
    """The charts for which the history has enough values to make a curve."""
    losses = {"Validation": "loss", "Training": "train_loss"}
    scores = {
        "Object F1": "object_f1",
        mean_iou_name: "mean_iou",
        "Class accuracy": "mean_accuracy",
        "Pixel accuracy": "pixel_accuracy",
    }
    charts = _chart("Loss", history, losses, 1), _chart("Validation scores, %", history, scores, 100)
    return [chart for chart in charts if chart is not None]


def object_charts(scores: ObjectScores, rows: Sequence[Mapping[str, Any]]) -> list[Chart]:
    """Each image's counts and the size distribution, for the classes with the most objects."""
    charts = []
    for row in sorted(rows, key=lambda row: -row["objects"]["truth"])[:CHARTED_CLASSES]:
        counts = sorted(
            {(true, found + false) for true, found, false in scores.counts(row["index"]).tolist()}
        )
        top = max(6, *map(max, counts))
        axes = Axis.covering(0, top, LEFT, RIGHT), Axis.covering(0, top, BOTTOM, TOP)
        charts.append(
            Chart(f"{row['name']}: predicted count", *axes, {"An image": counts}, "true count", True)
        )

        true, predicted, unit = scores.diameters(row["index"])
        lines = {
            label: [(float(diameter), rank) for rank, diameter in enumerate(np.percentile(each, range(101)))]
            for label, each in (("True", true), ("Predicted", predicted))
            if len(each)
        }
        x = Axis.covering(0, max(line[-1][0] for line in lines.values()), LEFT, RIGHT)
        title = f"{row['name']}: objects up to a diameter, %"
        charts.append(Chart(title, x, Axis.covering(0, 100, BOTTOM, TOP), lines, f"diameter, {unit}"))
    return charts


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
