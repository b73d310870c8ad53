"""What becomes of labels that began as segcli's predictions."""

from segcli.config.data import DataConfig
from segcli.data.grouping import grouped
from segcli.data.notes import Notes, named
from segcli.data.samples import Sample
from segcli.errors import UserError


def one_label_each(samples: list[Sample], notes: Notes) -> list[Sample]:
    """Where an image or its copy has a predicted file and another, that of a person wins."""
    by_image = grouped((sample.image.digest, sample) for sample in samples)
    beaten: dict[int, str] = {}
    for group in by_image.values():
        if len(group) < 2 or not any(sample.mask.model_classes or sample.mask.untouched for sample in group):
            continue
        first, *others = sorted(group, key=lambda sample: sample.mask.untouched)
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
        notes.guess(f"Not used, as their images have other labels: {named(files, 'uncorrected prediction')}.")
    return [sample for sample in samples if id(sample) not in beaten]


def sort_out(samples: list[Sample], config: DataConfig, only_scoring: bool, notes: Notes) -> list[Sample]:
    """The images to use, with a word on those whose labels nobody has corrected."""
    names = [sample.name for sample in samples if sample.mask.untouched]
    which = named(names)
    if not names:
        return samples
    if config.predictions == "trust":
        notes.guess(f"Uncorrected predictions count as true labels: {which} (data.predictions).")
        return samples
    if config.predictions != "skip" and not only_scoring:
        notes.guess(
            f"Predictions that nobody has corrected train, and are never scored: {which} (data.predictions)."
        )
        return samples
    if len(names) == len(samples):
        raise UserError(
            f"Every label is a prediction that nobody has corrected, so none is left: {which}. Correct them, "
            "tick `checked` in LabelMe where they are right, or set data.predictions=trust."
        )
    notes.guess(f"Skipped, as predictions that nobody has corrected: {which} (data.predictions).")
    return [sample for sample in samples if not sample.mask.untouched]
