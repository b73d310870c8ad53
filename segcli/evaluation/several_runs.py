"""Scores that take several runs: the difference between two, and the folds of a cross-validation."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from segcli import checkpoint
from segcli.errors import UserError
from segcli.evaluation import job
from segcli.evaluation.intervals import better_beyond_chance, difference_interval
from segcli.evaluation.scores import Evaluation
from segcli.files import atomic_write
from segcli.prediction import Options

FOLDS_FILE = "folds.json"


def score(
    model: Path, data: Path | None = None, split: str | None = None, settings: Sequence[str] = ()
) -> job.Outcome:
    return job.run(job.Request(model, data, split, settings, Options(), quiet=True, boundary=False))


def difference(one: Evaluation, other: Evaluation) -> dict[str, Any]:
    """`one`'s mIoU less `other`'s. Each draw takes the same images for both, so their difficulty cancels."""
    labels = [[(image.name, image.truth.tolist()) for image in each.images] for each in (one, other)]
    if one.classes != other.classes:
        raise UserError("The runs have different classes.")
    if labels[0] != labels[1]:
        raise UserError(
            "The runs are scored on different images or labels. "
            "Give images that neither trained on with --data DIR --split all."
        )
    first, second = one.score, other.score
    return {
        "images": first.images,
        "mean_iou": first.value - second.value,
        "interval": difference_interval(first, second),
        "real": better_beyond_chance(first, second) or better_beyond_chance(second, first),
    }


def pool_folds(folder: Path, runs: Sequence[Path], settings: Sequence[str]) -> dict[str, Any]:
    """Scores each image by the fold that held it out, and writes the result into `folder`."""
    # The best checkpoint was chosen on these very images, which would flatter it.
    folds = [score(run / checkpoint.LAST, settings=settings).evaluation for run in runs]
    images = [image for fold in folds for image in fold.images]
    pooled = Evaluation(
        folds[0].classes,
        np.sum([fold.confusion for fold in folds], 0),
        tuple(replace(image, index=index) for index, image in enumerate(images)),
        strokes=folds[0].strokes,
    )
    result = {
        "folds": [
            {"run": run.name, "images": len(fold.images), "mean_iou": fold.mean_iou}
            for run, fold in zip(runs, folds, strict=True)
        ],
        "mean_iou_deviation": statistics.stdev(fold.mean_iou for fold in folds),
        "partial": pooled.strokes,
        **pooled.to_json(),
    }
    with atomic_write(folder / FOLDS_FILE) as temporary:
        temporary.write_text(json.dumps(result, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return result
