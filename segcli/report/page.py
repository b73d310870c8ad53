"""Fills the report's template."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from segcli.config.values import as_typed
from segcli.console import duration, printable
from segcli.data import DataSpec
from segcli.evaluation import Evaluation
from segcli.evaluation.intervals import mean_iou_name, percent, ratio, uncertainty
from segcli.evaluation.objects import ObjectScores
from segcli.files import atomic_write
from segcli.report.charts import History, object_charts, training_charts
from segcli.report.examples import ERROR_COLOR, Example
from segcli.report.misses import PREDICTED_COLOR, MissPicture
from segcli.report.object_tables import object_tables

MATRIX_CLASSES = 40


def write_report(
    path: Path,
    *,
    spec: DataSpec,
    settings: Mapping[str, Any],
    history: History = (),
    evaluation: Evaluation | None = None,
    examples: Sequence[Example] = (),
    objects: ObjectScores | None = None,
    misses: Sequence[MissPicture] = (),
    title: str = "Training run",
    model: str = "",
    split: str = "val",
    remarks: Sequence[str] = (),
    step: int | None = None,
) -> None:
    """Write the page atomically. `evaluation` and `examples` are of `split`, taken at `step`."""
    rows = objects.rows() if objects else []
    write_page(
        path,
        "report.html",
        title=title,
        model=model,
        objects=objects,
        object_rows=rows,
        object_tables=object_tables(rows, objects.min_iou) if objects and rows else [],
        object_charts=object_charts(objects, rows) if objects else [],
        objects_lead=bool(rows) and spec.instances,
        misses=misses,
        predicted_color=_hex(PREDICTED_COLOR),
        split=split,
        remarks=remarks,
        step=step,
        latest=history[-1] if history else {},
        charts=training_charts(history, mean_iou_name(evaluation.strokes if evaluation else spec.partial)),
        evaluation=evaluation,
        names=spec.titles,
        colors=[_hex(color) for color in spec.colors],
        error_color=_hex(ERROR_COLOR),
        examples=examples,
        settings=_grouped({**settings, "objects": asdict(objects.rules) if objects else {}}),
        **({} if evaluation is None else _confusion(evaluation)),
    )


def write_page(path: Path, template: str, /, **values: Any) -> None:
    page = _environment().get_template(template).render(**values)
    with atomic_write(path) as temporary:
        temporary.write_text(page, encoding="utf-8", errors="replace")


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("segcli.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=percent, uncertainty=uncertainty, share=_share, printable=printable, duration=duration
    )
    environment.tests["known"] = math.isfinite
    return environment


def _share(share: float) -> str:
    """In percent, with two digits of even the rarest class."""
    if 0 < share < 0.01:
        return np.format_float_positional(100 * share, precision=2, fractional=False, trim="-")
    return percent(share)


def _confusion(evaluation: Evaluation) -> dict[str, Any]:
    """Each row's shares, its commonest mistake, and the classes that the matrix has room for."""
    shares = np.nan_to_num(ratio(evaluation.confusion, evaluation.pixels[:, None]))
    mistakes = shares - np.diag(shares.diagonal())
    pixels = evaluation.pixels + evaluation.predicted
    largest = np.argsort(-pixels, kind="stable")[:MATRIX_CLASSES]
    return {
        "shares": shares,
        "mistakes": [int(row.argmax()) if row.any() else None for row in mistakes],
        "pixel_shares": ratio(evaluation.pixels, evaluation.pixels.sum()),
        "occurring": np.count_nonzero(pixels),
        "matrix_classes": sorted(int(index) for index in largest if pixels[index]),
    }


def _grouped(settings: Mapping[str, Any]) -> dict[str, list[tuple[str, str]]]:
    """Top-level values first, then a group for each section."""
    sections = {key: value for key, value in settings.items() if isinstance(value, Mapping)}
    general = {key: value for key, value in settings.items() if key not in sections}
    groups = {"general": general, **sections}
    return {name: list(_flattened(group)) for name, group in groups.items() if group}


def _flattened(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", as_typed(value)


def _hex(color: Sequence[int]) -> str:
    return f"#{bytes(color).hex()}"
