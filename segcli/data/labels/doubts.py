"""Warnings about labels that can be read, but may not mean what they seem to."""

from collections import Counter
from itertools import pairwise

from segcli.data.labels.mask_census import Census
from segcli.data.masks import UNCOVERED
from segcli.data.notes import Notes
from segcli.data.spec import IGNORE, Label, LabelRules

_MOST_SLIVERS = 0.15
_LEAST_UNDRAWN = 0.95


def warn_of_doubts(census: Census, names: list[str], rules: LabelRules, notes: Notes) -> None:
    pixels: Counter[int | None] = Counter()
    totals = census.totals(rules.palette)
    for label, count in totals.items():
        pixels[rules.class_of(label)] += count
    whole = max(sum(sum(mask.counts) for mask in census.masks), 1)
    uncovered, background = 1 - totals.total() / whole, rules.table.get(UNCOVERED, IGNORE)
    classes = pixels.keys() - {IGNORE, None}
    if 0 < uncovered < _MOST_SLIVERS and background not in (IGNORE, *classes) and len(classes) > 1:
        notes.warnings.append(
            f"The shapes leave only {uncovered:.1%} of the pixels to {names[background]}. "
            f"If those are slivers between neighbours, set data.ignore={names[background]}."
        )
    if rules.class_of(0) in (IGNORE, None) or rules.threshold is not None:
        pass
    elif 0 in census.no_data:
        notes.warnings.append(
            "The masks call 0 no data, but it is read as a class, since it is usually the background. "
            "If it is unlabelled, set data.ignore=0."
        )
    elif not rules.named and len(classes) > 2 and totals[0] > _LEAST_UNDRAWN * whole:
        notes.warnings.append(
            f"The value 0 covers {totals[0] / whole:.0%} of the pixels, and is read as a class. If the masks "
            "are strokes and 0 is what nobody drew, set data.ignore=0."
        )
    if not rules.named and rules.threshold is None:
        _warn_of_close_greys(
            census, [label for label in totals if rules.class_of(label) != IGNORE], rules, notes
        )


def _warn_of_close_greys(census: Census, labels: list[Label], rules: LabelRules, notes: Notes) -> None:
    """Programs round differently, so one grey is saved as 127 by one and as 128 by the next."""
    greys = sorted(label for label in labels if isinstance(label, int))
    for low, high in pairwise(greys) if greys and 16 * len(greys) < greys[-1] else ():
        if low >= 32 and high - low <= 2 and rules.class_of(low) != rules.class_of(high):
            notes.warnings.append(
                f"The greys {low} ({census.file_with(low, rules.palette)}) and {high} "
                f"({census.file_with(high, rules.palette)}) are read as two classes. If they are one, set "
                f"data.remap={low}:{high}."
            )
