"""What `segcli audit` does: holds each image's labels against what the other images teach."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segcli import console, hub
from segcli.config.layers import given_layers, leaves_encoder_open
from segcli.data import Split, open_dataset
from segcli.errors import UserError
from segcli.labelling.expectations import Expectations
from segcli.labelling.features import better_model, pretrained_model
from segcli.labelling.mistakes import Judge, Mistake
from segcli.labelling.settings import settings
from segcli.models.base import SegNet
from segcli.wording import counted, some

MIN_IMAGES = 5
SUSPECT = 0.1  # the score from which an image is worth a look


@dataclass(frozen=True)
class Audit:
    expectations: Expectations
    ranked: list[tuple[int, Mistake]]
    """Each image's index and its likeliest mistake, the most urgent first."""

    @property
    def suspects(self) -> int:
        return sum(mistake.score >= SUSPECT for _, mistake in self.ranked)

    def to_json(self) -> dict[str, Any]:
        names = self.expectations.split.names
        images = [
            {"image": names[index], **mistake._asdict(), "score": round(mistake.score, 4)}
            for index, mistake in self.ranked
        ]
        return {"images": images, "suspects": self.suspects}


def audit_folder(data: Path, overrides: Sequence[str], time: str | None = None) -> Audit:
    """With `time`, it takes the best features that it can compute for every image in that time."""
    config = settings("audit", data, overrides)
    config = replace(config, train=replace(config.train, time=time))
    hub.check_early(config.model)
    dataset = open_dataset(config.data)
    for guess in dataset.guesses:
        console.note(guess)
    for warning in dataset.warnings:
        console.warn(warning)
    labelled = int(dataset.everything.class_pixels.any(1).sum())
    if labelled < MIN_IMAGES:
        raise UserError(
            f"{data} has {counted(labelled, 'labelled image')}, too few to check each against the others. "
            f"Label at least {MIN_IMAGES}, or look at them with `segcli check --preview FILE`."
        )
    holders = (dataset.everything.class_pixels > 0).sum(0)
    if lone := [name for name, count in zip(dataset.spec.titles, holders, strict=True) if count == 1]:
        console.warn(
            f"Only one image has {some(lone)}, so no other can confirm those labels, and they may be called "
            "wrong. Check the spelling, or label a few more."
        )
    split = dataset.everything
    model = pretrained_model(config, dataset.spec, split.sizes)
    if time is not None:
        model = better_model(model, config, split, leaves_encoder_open(given_layers(overrides, None, None)))
    return audit(split, model)


def audit(split: Split, model: SegNet) -> Audit:
    expectations, judge = Expectations(split, model), Judge(split)
    found: dict[int, Mistake] = {}

    def compare(indices: Sequence[int], label: str) -> None:
        with console.progress(label, len(indices)) as bar:
            for index in indices:
                found[index] = judge.likeliest(expectations.of(index))
                bar.advance()

    expectations.learn()
    compare(expectations.teachers, "First comparison")
    # A few wrong masks can outweigh all true examples of a small class, so the worst do not teach again.
    worst = sorted(found, key=lambda index: -found[index].score)[: len(found) // 4]
    if wrong := {index for index in worst if found[index].score >= SUSPECT}:
        expectations.learn(without=wrong)
        found.clear()
    compare([index for index in range(len(split)) if index not in found], "Comparing")
    return Audit(expectations, sorted(found.items(), key=lambda item: (-item[1].score, item[0])))
