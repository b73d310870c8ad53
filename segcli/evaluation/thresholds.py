"""Finds the threshold at which a class reaches a wanted recall or precision.

A class wins a pixel where its probability, as a share of its own and the next likeliest class's, passes the
threshold. That equals a shift of its bias, so the threshold goes wherever the weights go.
The checkpoint records it, by which the shift is taken off again for probabilities.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from segcli import backends, checkpoint, console
from segcli.data import IGNORE, DataSpec, Split, background_of
from segcli.errors import UserError, nearest
from segcli.evaluation import job
from segcli.evaluation.intervals import percent, ratio, share_interval
from segcli.evaluation.objects import ImageObjects, Matching
from segcli.evaluation.scores import or_null
from segcli.evaluation.selection import Selection
from segcli.objects import ObjectMaps
from segcli.objects.matching import Counts
from segcli.prediction import Segmenter
from segcli.prediction.outputs import require_writable
from segcli.prediction.segmenter import Block
from segcli.wording import some

# The logits of the thresholds that are tried, which run from 0.00005 to 0.99995.
LOGITS = np.arange(-50, 51) / 5


@dataclass(frozen=True)
class Goal:
    class_name: str
    level: str
    """pixel, object or image."""
    score: str
    """recall or precision."""
    target: float
    matching: Matching


def tune(request: job.Request, goal: Goal, out: Path) -> dict[str, Any]:
    """Writes the tuned checkpoint, and returns the fields of `tune --json`."""
    loaded = checkpoint.load(request.model)
    index = _class_index(loaded.spec, goal)
    _require_free(out)
    name = loaded.spec.classes[index]
    config, segmenter, selection = job.open_checkpoint(request, loaded)
    if not selection.split.class_pixels[:, index].any():
        raise UserError(
            f"The split '{selection.name}' holds no {name}. Choose labelled images with --data or --split."
        )
    earlier = loaded.thresholds.get(name, 0.5)
    built_in = math.log(earlier / (1 - earlier))
    with backends.use(config.backend):
        counts, selection = _sweep(segmenter, selection, index, goal, LOGITS - built_in)
    totals = counts[goal.level].sum(0)
    _require_reachable(totals, goal, selection.name)
    chosen, before = _choose(totals, goal), int(np.abs(LOGITS - built_in).argmin())
    # A threshold flatters the images that chose it, so each is also scored at the one that the others choose.
    held_out = [_choose(totals - image, goal) for image in counts[goal.level]]

    def scores_at(places: int | list[int]) -> dict[str, Any]:
        return {level: _scores(each[range(len(each)), places]) for level, each in counts.items()}

    model = loaded.model.cpu()
    assert model.classifier.bias is not None
    with torch.no_grad():
        model.classifier.bias[index] += built_in - float(LOGITS[chosen])
    thresholds = loaded.thresholds | {name: _threshold(chosen)}
    tuned = replace(
        loaded, weights=model.state_dict(), thresholds=thresholds, scores={}, progress=None, training={}
    )
    tuned_on = {*loaded.spec.tuned_on, *(sample.look.hash for sample in selection.split.samples)}
    checkpoint.save(replace(tuned, spec=replace(loaded.listed_spec, tuned_on=tuple(sorted(tuned_on)))), out)
    return {
        "class": name,
        "level": goal.level,
        **selection.to_json(),
        "images": len(selection.split),
        "remarks": selection.remarks(),
        "out": str(out),
        "threshold": _threshold(chosen),
        "before": {"threshold": _threshold(before), **scores_at(before)},
        "after": {"threshold": _threshold(chosen), **scores_at(chosen)},
        "expected": scores_at(held_out) if np.count_nonzero(counts[goal.level][:, 0, 0]) > 1 else None,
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
    segmenter: Segmenter, selection: Selection, index: int, goal: Goal, cuts: np.ndarray
) -> tuple[dict[str, np.ndarray], Selection]:
    """For each level, images × thresholds × (true, found, false); and the images that those are."""
    images, own_answers, split = [], [], selection.split
    with console.progress("Trying thresholds", len(split)) as bar:
        for number in range(len(split)):
            image, mask = split.load(number)
            lead, answer = _lead(segmenter, image, index)
            if selection.is_own_answer(number, int(((answer != mask) & (mask != IGNORE)).sum())):
                own_answers.append(number)
            else:
                images.append(list(_counts(split, number, mask.numpy(), lead, index, goal, cuts)))
            bar.advance()
    selection = selection.without_predictions(own_answers)
    counts = {level: np.array([[cut[level] for cut in image] for image in images]) for level in images[0][0]}
    return counts, selection


class _Lead(NamedTuple):
    margin: np.ndarray
    """By how much the class's logit passes the highest other one."""
    runner_up: np.ndarray
    """That other class."""
    maps: ObjectMaps | None


def _lead(segmenter: Segmenter, image: Tensor, index: int) -> tuple[_Lead, Tensor]:
    """Also returns the model's answer."""
    margin, runner_up = torch.empty(image.shape[1:]), torch.empty(image.shape[1:], dtype=torch.int16)
    others = torch.arange(len(segmenter.spec.classes)) != index

    def look(block: Block) -> None:
        highest, place = block.logits[others].max(0)
        margin[block.region], runner_up[block.region] = (
            block.logits[index] - highest,
            place + (place >= index),
        )

    answer, maps = segmenter.gather(image, look)
    return _Lead(margin.numpy(), runner_up.numpy(), maps), answer


def _counts(
    split: Split,
    image: int,
    mask: np.ndarray,
    lead: _Lead,
    index: int,
    goal: Goal,
    cuts: np.ndarray,
) -> Iterator[dict[str, Counts]]:
    margin, runner_up, maps = lead
    own, others = np.sort(margin[mask == index]), np.sort(margin[(mask != index) & (mask != IGNORE)])
    objects = None if goal.level == "pixel" else ImageObjects(split, image, goal.matching.rules)
    truth = objects and next(objects.truths(mask, [index]))
    background = background_of(split.spec)
    rest = runner_up if maps else np.int16(index == 0 if background is None else background)
    for cut in cuts.astype(np.float32):
        found, false = (len(leads) - int(leads.searchsorted(cut, "right")) for leads in (own, others))
        counts = {"pixel": Counts(len(own), found, false)}
        if objects and truth:
            # Learnt objects take their commonest class. Connected parts need no other class.
            answer = np.where(margin > cut, index, rest)
            matches = truth.match(objects.of_class(answer, index, maps), goal.matching.min_iou(split.spec))
            counts |= {"object": matches.objects, "image": matches.images}
        yield counts


def _shares(totals: np.ndarray, goal: Goal) -> tuple[np.ndarray, np.ndarray]:
    """At each threshold, the goal's score and the other one."""
    true, found, false = totals.T
    recall, precision = np.nan_to_num([ratio(found, true), ratio(found, found + false)])
    return (recall, precision) if goal.score == "recall" else (precision, recall)


def _choose(totals: np.ndarray, goal: Goal) -> int:
    """Of the thresholds nearest to the goal, the best by the other score, then the nearest to 0.5."""
    wanted, other = _shares(totals, goal)
    return int(np.lexsort((-np.abs(LOGITS), wanted, other, np.minimum(wanted, goal.target)))[-1])


def _require_reachable(totals: np.ndarray, goal: Goal, split: str) -> None:
    wanted, _ = _shares(totals, goal)
    if not totals[:, 0].any():
        raise UserError(f"Every {goal.class_name} in '{split}' is smaller than --min-area. Lower it.")
    if wanted.max() < goal.target:
        raise UserError(
            f"No threshold gives {goal.class_name} a {goal.score} of {percent(goal.target)}% "
            f"by {goal.level}s on '{split}'. The most is {math.floor(wanted.max() * 1000) / 10}%. "
            "Ask for less, or train longer or on more labels."
            + " --min-area leaves out specks, and a lower --match-iou accepts a rougher outline."
            * (goal.level != "pixel")
        )


def _scores(counts: np.ndarray) -> dict[str, Any]:
    true, found, false = counts.T
    scores: dict[str, Any] = {"missed": int((true - found).sum()), "false": int(false.sum())}
    for name, totals in (("recall", true), ("precision", found + false)):
        scores[name] = or_null(float(ratio(found.sum(), totals.sum())))
        scores[f"{name}_interval"] = share_interval(found, totals)
    return scores
