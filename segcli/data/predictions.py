"""What becomes of labels that began as segcli's predictions."""

from collections import defaultdict

from segcli.config.data import DataConfig
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

_CURE = "Correct them, tick `checked` in LabelMe where they are right, or set data.predictions="


def one_label_each(items: list[Sample], notes: Notes) -> list[Sample]:
    """Where an image or its copy has a predicted file and another, that of a person wins."""
    by_image = defaultdict(list)
    for item in items:
        by_image[item.image.digest].append(item)
    beaten: dict[int, str] = {}
    for group in by_image.values():
        if len(group) < 2 or not any(item.mask.model_classes or item.mask.untouched for item in group):
            continue
        first, *others = sorted(group, key=lambda item: item.mask.untouched)
        names = {first.name}
        for other in others:
            agree = (first.mask.digest, first.mask.labels) == (other.mask.digest, other.mask.labels)
            if other.mask.untouched and (other.name in names or not first.mask.untouched):
                beaten[id(other)] = other.label_file
            elif other.name in names or not (
                other.mask.untouched or agree or not (first.mask.model_classes or other.mask.model_classes)
            ):
                notes.problems.append(
                    f"{first.name} is labelled twice, in {first.label_file} and in {other.label_file}. "
                    "Keep the right one, and move the other out of the data folder."
                )
                beaten[id(other)] = ""
            names.add(other.name)
    if files := [file for file in beaten.values() if file]:
        notes.guesses.append(
            f"Not used, as their images have other labels: {counted(len(files), 'uncorrected prediction')} "
            f"({some(files, 3)})."
        )
    return [item for item in items if id(item) not in beaten]


def sort_out(items: list[Sample], config: DataConfig, only_scoring: bool, notes: Notes) -> list[Sample]:
    """The images to use, with a word on those whose labels nobody has corrected."""
    names = [item.name for item in items if item.mask.untouched]
    if not names:
        return items
    which, are_all = f"{counted(len(names), 'image')} ({some(names, 3)})", len(names) == len(items)
    if config.predictions == "trust":
        notes.guesses.append(f"Uncorrected predictions count as true labels: {which} (data.predictions).")
        return items
    if config.predictions == "skip" and are_all:
        raise UserError(f"Every label is an uncorrected prediction, so none is left: {which}. {_CURE}train.")
    if are_all:
        notes.warnings.append(
            f"Every label is a prediction that nobody has corrected: {which}. Scores then measure "
            f"agreement with the model that made them, not accuracy. {_CURE}trust."
        )
        return items
    if config.predictions == "skip":
        notes.guesses.append(f"Skipped, as uncorrected predictions: {which} (data.predictions).")
    elif only_scoring:
        notes.warnings.append(f"Not scored, as predictions that nobody has corrected: {which}. {_CURE}trust.")
    else:
        notes.warnings.append(
            f"Predictions that nobody has corrected label {which}. They are kept out of val and test. In "
            f"train they teach the model its own mistakes, and flatter any score. {_CURE}skip."
        )
        return items
    return [item for item in items if not item.mask.untouched]
