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
from segcli.evaluation.intervals import bootstrap, widened_tail
from segcli.evaluation.scores import Evaluation
from segcli.files import atomic_write
from segcli.prediction import Options

# With fewer, even a run that wins on every image does so by chance more than one time in twenty.
FEWEST_IMAGES = 6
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
    (first, images), (second, _) = one.resampled_mean_iou(), other.resampled_mean_iou()
    interval = (
        bootstrap(images, lambda times: first(times) - second(times), widened_tail(images))
        if images > 1
        else None
    )
    return {
        "images": images,
        "mean_iou": one.mean_iou - other.mean_iou,
        "interval": interval,
        "real": bool(interval and images >= FEWEST_IMAGES and np.prod(interval) > 0),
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
    )
    result = {
        "folds": [
            {"run": run.name, "images": len(fold.images), "mean_iou": fold.mean_iou}
            for run, fold in zip(runs, folds, strict=True)
        ],
        "mean_iou_deviation": statistics.stdev(fold.mean_iou for fold in folds),
        **pooled.to_json(),
    }
    with atomic_write(folder / FOLDS_FILE) as temporary:
        temporary.write_text(json.dumps(result, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return result
