"""Finds the threshold at which a class reaches a wanted recall or precision.

A class wins a pixel where its probability, as a share of its own and its strongest rival's, passes the
threshold. That equals a shift of its bias, so the threshold goes wherever the weights go.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from segcli import backends, checkpoint, console
from segcli.data import IGNORE, DataSpec, Split, background_of
from segcli.errors import UserError, nearest
from segcli.evaluation import job
from segcli.evaluation.intervals import share_interval
from segcli.evaluation.objects import Matching
from segcli.evaluation.scores import or_null, percent, ratio
from segcli.objects.matching import Counts
from segcli.prediction import Segmenter
from segcli.prediction.outputs import require_writable
from segcli.wording import some

# The logits of the thresholds that are tried, which run from 0.00005 to 0.99995.
LOGITS = np.arange(-50, 51) / 5
OTHER = {"recall": "precision", "precision": "recall"}


@dataclass(frozen=True)
class Goal:
    class_name: str
    level: str
    """pixel, object or image."""
    score: str
    """recall or precision."""
    least: float
    matching: Matching


def tune(request: job.Request, goal: Goal, out: Path) -> dict[str, Any]:
    """Writes the tuned checkpoint, and returns the fields of `tune --json`."""
    loaded = checkpoint.load(request.model)
    index = _class_index(loaded.spec, goal)
    _require_free(out)
    name = loaded.spec.classes[index]
    config, segmenter, split_name, split = job.open_checkpoint(request, loaded)
    if not split.class_pixels[:, index].any():
        raise UserError(
            f"The split '{split_name}' holds no {name}. Choose labelled images with --data or --split."
        )
    if split_name in ("train", job.EVERYTHING) and config.data.root == loaded.config.data.root:
        console.warn("The model was trained on these images, so the threshold will not hold for new ones.")
    earlier = loaded.thresholds.get(name, 0.5)
    built_in = math.log(earlier / (1 - earlier))
    with backends.use(config.backend):
        counts = _sweep(segmenter, split, index, goal, LOGITS - built_in)
    chosen, before = (
        _choose(counts[goal.level].sum(0), goal, split_name),
        int(np.abs(LOGITS - built_in).argmin()),
    )

    model = loaded.model.cpu()
    assert model.classifier.bias is not None
    with torch.no_grad():
        model.classifier.bias[index] += built_in - float(LOGITS[chosen])
    thresholds = loaded.thresholds | {name: _threshold(chosen)}
    tuned = replace(
        loaded, weights=model.state_dict(), thresholds=thresholds, scores={}, progress=None, training={}
    )
    checkpoint.save(tuned, out)
    return {
        "class": name,
        "level": goal.level,
        "split": split_name,
        "images": len(split),
        "out": str(out),
        "threshold": _threshold(chosen),
        **{
            moment: {"threshold": _threshold(place)}
            | {level: _scores(each[:, place], level) for level, each in counts.items()}
            for moment, place in (("before", before), ("after", chosen))
        },
    }


def _threshold(place: int) -> float:
    return 1 / (1 + math.exp(-LOGITS[place]))


def _class_index(spec: DataSpec, goal: Goal) -> int:
    if goal.class_name not in spec.classes:
        raise UserError(
            f"The model has no class {goal.class_name}, but {some(spec.classes, 20)}. "
            f"Did you mean {nearest(goal.class_name, spec.classes)}?"
        )
    index = spec.classes.index(goal.class_name)
    if index == background_of(spec) and goal.level != "pixel":
        raise UserError(f"{goal.class_name} is the background, which has no objects. Tune another class.")
    return index


def _require_free(out: Path) -> None:
    if out.suffix != ".safetensors" or out.name in (checkpoint.BEST, checkpoint.LAST):
        raise UserError(
            f"--out {out} cannot hold the tuned checkpoint. Give a name such as tuned.safetensors."
        )
    require_writable(out.parent)
    try:
        free = not out.exists() or (out.is_file() and checkpoint.load(out).thresholds)
    except UserError:
        free = False
    if not free:
        raise UserError(f"{out} exists and is not an earlier result of tune. Choose another --out.")


def _sweep(
    segmenter: Segmenter, split: Split, index: int, goal: Goal, cuts: np.ndarray
) -> dict[str, np.ndarray]:
    """For each level, images × thresholds × (true, found, false)."""
    images = []
    with console.progress("Trying thresholds", len(split)) as bar:
        for number in range(len(split)):
            image, mask = split.load(number)
            lead = _lead(segmenter, image, index)
            images.append(list(_counts(split, number, mask.numpy(), lead, index, goal, cuts)))
            bar.advance()
    return {level: np.array([[cut[level] for cut in image] for image in images]) for level in images[0][0]}


def _lead(segmenter: Segmenter, image: Tensor, index: int) -> np.ndarray:
    """By how much the class's logit passes its strongest rival's."""
    lead, rivals = torch.empty(image.shape[1:]), torch.arange(len(segmenter.spec.classes)) != index
    for region, logits in segmenter.blocks(image):
        lead[region] = logits[index] - logits[rivals].amax(0)
    return lead.numpy()


def _counts(
    split: Split, image: int, mask: np.ndarray, lead: np.ndarray, index: int, goal: Goal, cuts: np.ndarray
) -> Iterator[dict[str, Counts]]:
    own, others = np.sort(lead[mask == index]), np.sort(lead[(mask != index) & (mask != IGNORE)])
    truth = None if goal.level == "pixel" else next(goal.matching.truths(split, image, mask, [index]))
    for cut in cuts.astype(np.float32):
        found, false = (len(leads) - int(leads.searchsorted(cut, "right")) for leads in (own, others))
        counts = {"pixel": Counts(len(own), found, false)}
        if truth is not None:
            matches = truth.match(lead > cut, goal.matching.least_iou)
            counts |= {"object": matches.objects, "image": matches.images}
        yield counts


def _choose(totals: np.ndarray, goal: Goal, split: str) -> int:
    """Of the thresholds that reach the goal, the best by the other score, and then the nearest to 0.5."""
    true, found, false = totals.T
    scores = {"recall": ratio(found, true), "precision": ratio(found, found + false)}
    wanted, other = np.nan_to_num(scores[goal.score]), np.nan_to_num(scores[OTHER[goal.score]])
    if not true.any():
        raise UserError(f"Every {goal.class_name} in '{split}' is smaller than --min-area. Lower it.")
    if wanted.max() < goal.least:
        raise UserError(
            f"No threshold gives {goal.class_name} a {goal.score} of {percent(goal.least)}% by {goal.level}s "
            f"on '{split}'. The most is {math.floor(wanted.max() * 1000) / 10}%. "
            "Ask for less, or train longer or on more labels."
            + " --min-area leaves out specks, and a lower --match-iou accepts a rougher outline."
            * (goal.level != "pixel")
        )
    return int(np.lexsort((-np.abs(LOGITS), wanted, other, wanted >= goal.least))[-1])


def _scores(counts: np.ndarray, level: str) -> dict[str, Any]:
    true, found, false = counts.T
    scores: dict[str, Any] = {"missed": int((true - found).sum()), "false": int(false.sum())}
    for name, totals in (("recall", true), ("precision", found + false)):
        scores[name] = or_null(float(ratio(found.sum(), totals.sum())))
        # Neighbouring pixels err together, so one image's say nothing of their spread.
        known = level != "pixel" or np.count_nonzero(totals) > 1
        scores[f"{name}_interval"] = share_interval(found, totals) if known else None
    return scores
