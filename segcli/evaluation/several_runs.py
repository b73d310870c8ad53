"""Scores that take several runs: a comparison on the same images, and the folds of a cross-validation."""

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
from segcli.evaluation.intervals import (
    OBJECT_F1,
    Score,
    better_beyond_chance,
    difference_interval,
    mean_iou_name,
    ratio,
)
from segcli.evaluation.scores import (
    Evaluation,
    ImageCounts,
    mean_iou_of,
    mean_of_known,
    object_f1_of,
    or_null,
)
from segcli.files import atomic_write
from segcli.prediction import Options
from segcli.wording import counted

FOLDS_FILE = "folds.json"


def score(
    model: Path, data: Path | None = None, split: str | None = None, settings: Sequence[str] = ()
) -> job.Outcome:
    return job.run(job.Request(model, data, split, settings, Options(), brief=True))


def on_the_same_images(runs: Sequence[Path], data: Path | None, split: str | None) -> list[dict[str, Any]]:
    """Each run's `scores` on the images that all may be scored on, and its `difference` from the best."""
    scored: list[dict[tuple[str, str], ImageCounts]] = []
    remarks, kinds = list[dict[str, Any]](), set()
    for run in runs:
        outcome = score(run, data, split)
        selection, evaluation = outcome.selection, outcome.evaluation
        keys = [(sample.image.digest, str(sample.window)) for sample in selection.split.samples]
        scored.append({keys[image.index]: image for image in evaluation.images if image.pixels})
        remarks.append(selection.to_json() | {"partial": evaluation.strokes, "remarks": selection.remarks()})
        kinds.add(evaluation.classes)
    common = [key for key in scored[0] if all(key in images for images in scored)]
    if not common:
        raise UserError(
            "These runs have no image in common to be scored on. Give labelled images that none has learnt "
            "from with --data DIR, or compare fewer runs."
        )
    if len(kinds) > 1 or any(
        np.any(each[key].truth != scored[0][key].truth) for each in scored for key in common
    ):
        raise UserError(
            "These runs have different classes or labels. Give the same to all with --data, or drop some."
        )
    name = mean_iou_name(evaluation.strokes)
    by_objects = all(images[common[0]].objects is not None for images in scored)
    compared = [[images[key] for key in common] for images in scored]
    scores = [
        object_f1_of(np.array([each.objects for each in own])) if by_objects else mean_iou_of(name, own)
        for own in compared
    ]
    best = max(scores, key=lambda each: each.value)
    results = []
    for images, own, result in zip(scored, scores, remarks, strict=True):
        if others := len(images) - len(common):
            result["remarks"].append(
                f"Left out, as another run cannot be scored on them: {counted(others, 'image')}."
            )
        result["left_out"]["other_runs"] = others
        result["scores"] = _summary([images[key] for key in common]) | (
            own.fields("object_f1") if by_objects else {}
        )
        result["difference"] = None if own is best else {"split": result["split"], **difference(own, best)}
        results.append(result)
    return results


def as_validated(runs: Sequence[Path]) -> list[dict[str, Any]] | None:
    """The scores from training, in the same form, if all are of the same images."""
    results, fingerprints = list[dict[str, Any]](), set()
    for saved in map(checkpoint.load, runs):
        fingerprints.add((saved.spec.fingerprint, saved.spec.instances))
        scores = dict.fromkeys(("mean_iou", "mean_iou_low", "mean_iou_high", "images")) | saved.scores
        strokes = bool(scores.get("strokes", saved.spec.partial))
        results.append(
            {"split": "val", "partial": strokes, "scores": scores, "difference": None, "remarks": []}
        )
    sampled = any("share_scored" in result["scores"] for result in results)
    return results if len(fingerprints) == 1 and not sampled else None


def _summary(images: Sequence[ImageCounts]) -> dict[str, Any]:
    correct, truth = np.sum([(image.correct, image.truth) for image in images], 0)
    mean_iou = mean_iou_of("", images)
    return {
        "loss": or_null(sum(image.loss_sum for image in images) / truth.sum()),
        "pixel_accuracy": float(correct.sum() / truth.sum()),
        "mean_accuracy": mean_of_known(ratio(correct, truth)),
        **mean_iou.fields("mean_iou"),
        "images": mean_iou.images,
    }


def difference(one: Score, other: Score) -> dict[str, Any]:
    return {
        "images": one.images,
        "object_f1" if one.name == OBJECT_F1 else "mean_iou": one.value - other.value,
        "interval": difference_interval(one, other),
        "real": better_beyond_chance(one, other) or better_beyond_chance(other, one),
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
    result: dict[str, Any] = {
        "folds": [
            {"run": run.name, "images": len(fold.images), "mean_iou": fold.mean_iou}
            for run, fold in zip(runs, folds, strict=True)
        ],
        "mean_iou_deviation": statistics.stdev(fold.mean_iou for fold in folds),
        "partial": pooled.strokes,
        **pooled.to_json(),
    }
    if objects := pooled.object_score:
        values = [fold.object_score.value for fold in folds if fold.object_score]
        result |= {"object_f1": or_null(objects.value), "object_f1_interval": objects.interval}
        result["object_f1_deviation"] = or_null(float(np.std(values, ddof=1)))
        for row, value in zip(result["folds"], values, strict=True):
            row["object_f1"] = or_null(value)
    with atomic_write(folder / FOLDS_FILE) as temporary:
        temporary.write_text(json.dumps(result, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    return result
