"""The tables of object scores, for the terminal and the report alike."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from segcli.evaluation.intervals import percent
from segcli.evaluation.scores import percent_range


class Table(NamedTuple):
    title: str
    note: str
    headings: Sequence[str]
    rows: Sequence[Sequence[int | str]]


def object_tables(classes: Sequence[dict[str, Any]], min_iou: float) -> list[Table]:
    """From `ObjectScores.rows`, which must not be empty."""
    found = ("Class", "True", "Found", "Missed", "False", "Recall", "95% range", "Precision", "F1")
    return [
        Table(
            "Objects",
            f"Found if a predicted object overlaps it with an IoU of {min_iou:g} or more.",
            found,
            [_found(each, "objects") for each in classes],
        ),
        Table(
            "Counts and their errors",
            "Merged objects share one predicted object. Split ones are predicted in several parts. "
            "The errors are those of an image's count, of the total count and of the total area.",
            ("Class", "True", "Predicted", "Merged", "Split", "Per image", "Count", "Area"),
            [_counts(each) for each in classes],
        ),
        Table(
            f"Diameters, in {classes[0]['diameters']['unit']}",
            "10%, 50% and 90% of the objects are no larger than a circle of D10, D50 and D90.",
            ("Class", "", "D10", "D50", "D90"),
            [row for each in classes for row in _diameters(each)],
        ),
        Table(
            "Images",
            "Found if any object of the class is predicted in it.",
            found,
            [_found(each, "images") for each in classes],
        ),
        Table(
            "Misses by size",
            "",
            ("Class", "Pixels", "True", "Missed", "Percent"),
            [row for each in classes for row in _misses(each)],
        ),
    ]


def _found(row: dict[str, Any], level: str) -> list[int | str]:
    counts = [row[level][key] for key in ("truth", "found", "missed", "false")]
    recall, precision, f1 = (percent(row[level][key]) for key in ("recall", "precision", "f1"))
    return [row["name"], *counts, recall, percent_range(row["recall_interval"][level]), precision, f1]


def _counts(row: dict[str, Any]) -> list[int | str]:
    counts = [row["objects"]["truth"], row["predicted_objects"], row["merged"], row["split"]]
    biases = ["n/a" if row[key] is None else f"{row[key]:+.1%}" for key in ("count_bias", "area_bias")]
    return [row["name"], *counts, f"±{row['count_error']:.1f}", *biases]


def _diameters(row: dict[str, Any]) -> Iterator[list[int | str]]:
    def rounded(size: float | None) -> str:
        return "n/a" if size is None else np.format_float_positional(size, 3, fractional=False, trim="-")

    yield [row["name"], "true", *map(rounded, row["diameters"]["truth"].values())]
    yield ["", "predicted", *map(rounded, row["diameters"]["predicted"].values())]


def _misses(row: dict[str, Any]) -> Iterator[list[int | str]]:
    for place, size in enumerate(row["missed_by_size"]):
        pixels, true, missed = f"{size['from_pixels']:,}–{size['to_pixels']:,}", size["truth"], size["missed"]
        yield ["" if place else row["name"], pixels, true, missed, percent(missed / true)]
