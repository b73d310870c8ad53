"""Which images a model may be scored on: none that it has learnt from, and none that it has labelled."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segcli.config.data import DataConfig
from segcli.data import Dataset, Split
from segcli.errors import UserError
from segcli.wording import counted

EVERYTHING = "all"
SPLIT_SPELLINGS = {"valid": "val", "validation": "val"}
_PREDICTION_CURE = (
    "Correct them, tick `checked` in LabelMe where they are right, or set data.predictions=trust."
)


@dataclass(frozen=True)
class Selection:
    name: str
    split: Split
    trusted: bool
    """Whether the labels are known not to be the model's own answers."""
    learnt: int = 0
    """The images in `split` that the model has learnt from. Only the split train keeps them."""
    learnt_left_out: int = 0
    predictions_left_out: int = 0
    tuned: int = 0
    """The images in `split` that chose the model's thresholds. They stay only where there are no others."""
    tuned_left_out: int = 0

    def is_own_answer(self, index: int, wrong_pixels: int) -> bool:
        """Nobody draws as a model does to the pixel. But strokes and empty images may well be all right."""
        sample = self.split.samples[index]
        is_checked = bool(sample.mask.model_classes) and not sample.mask.untouched
        has_outlines = int(np.count_nonzero(self.split.class_pixels[index])) > 1 and not sample.is_strokes
        return not wrong_pixels and has_outlines and not is_checked and not self.trusted

    def without_predictions(self, indices: Collection[int]) -> "Selection":
        kept = sorted(set(range(len(self.split))) - set(indices))
        if not self.split.class_pixels[kept].any():
            raise UserError(
                f"Every label of the split '{self.name}', such as {self.split.samples[0].label_file}, is a "
                f"model's prediction to the pixel, so none is left to score. {_PREDICTION_CURE}"
            )
        left_out = self.predictions_left_out + len(indices)
        return replace(self, split=self.split.subset(kept), predictions_left_out=left_out)

    def without_tuned(self) -> "Selection":
        tuned_on = set(self.split.spec.tuned_on)
        kept = [index for index, sample in enumerate(self.split.samples) if sample.look.hash not in tuned_on]
        tuned = len(self.split) - len(kept)
        if not self.split.class_pixels[kept].any():
            return replace(self, tuned=tuned)
        return replace(self, split=self.split.subset(kept), tuned_left_out=self.tuned_left_out + tuned)

    def remarks(self) -> list[str]:
        """What belongs beside any score of these images."""
        remarks = {
            "The model has learnt from {} here, so these scores say nothing of new ones.": self.learnt,
            "Left out, as the model has learnt from them: {}.": self.learnt_left_out,
            "The threshold was tuned on {} here, so its goal is met by construction.": self.tuned,
            "Left out, as the threshold was tuned on them: {}.": self.tuned_left_out,
            "Left out, as their labels are a model's prediction to the pixel: {}. "
            + _PREDICTION_CURE: self.predictions_left_out,
        }
        return [remark.format(counted(images, "image")) for remark, images in remarks.items() if images]

    def to_json(self) -> dict[str, Any]:
        left_out = {"learnt": self.learnt_left_out, "predictions": self.predictions_left_out}
        left_out["tuned"] = self.tuned_left_out
        uncorrected = all(sample.mask.untouched for sample in self.split.samples)
        kept = {"learnt": self.learnt, "tuned": self.tuned}
        return {"split": self.name, **kept, "left_out": left_out, "uncorrected": uncorrected}


def select(
    dataset: Dataset, config: DataConfig, name: str | None, *, other_data: bool, has_model: bool = True
) -> Selection:
    """By default val, or all of `other_data` that brings no validation split."""
    splits = {**dataset.splits, EVERYTHING: dataset.everything}
    name = (name or (EVERYTHING if other_data and not dataset.own_val else "val")).lower()
    name = SPLIT_SPELLINGS.get(name, name)
    if name not in splits:
        found = ", ".join(f"{key} ({len(split)})" for key, split in splits.items())
        raise UserError(f"The data has no labelled split '{name}'. Give --split one of: {found}.")
    split = splits[name]
    unlearnt = dataset.unlearnt(split)
    learnt = len(split) - len(unlearnt)
    # Labels that were there at training are older than the model.
    trusted = config.predictions == "trust" or (has_model and not dataset.changes)
    if name == "train":
        selection = Selection(name, split, trusted, learnt=learnt)
    elif len(unlearnt):
        selection = Selection(name, unlearnt, trusted, learnt_left_out=learnt)
    else:
        raise UserError(
            f"The model has learnt from every image of the split '{name}' ({learnt:,}), so none is left to "
            "score. Give other labelled images with --data, or see how well it learnt with --split train."
        )
    if not selection.split.class_pixels.any():
        raise UserError(
            f"Every pixel of the split '{name}' is ignored. Choose another --split or data.ignore."
        )
    samples = enumerate(selection.split.samples)
    return selection.without_predictions([index for index, each in samples if each.is_unchecked(config)])
