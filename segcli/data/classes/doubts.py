"""Warnings about labels that can be read, but may not mean what they seem to."""

from collections import Counter
from itertools import pairwise

from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import UNCOVERED
from segcli.data.classes.tables import is_background, plain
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
    if 0 in census.no_data and rules.class_of(0) not in (IGNORE, None) and rules.threshold is None:
        notes.warnings.append(
            "The masks call 0 no data, but it is read as a class, since it is usually the background. "
            "If it is unlabelled, set data.ignore=0."
        )
    if not rules.named and rules.threshold is None:
        _warn_of_close_greys(
            census, [label for label in totals if rules.class_of(label) != IGNORE], rules, notes
        )


def warn_of_strokes(census: Census, rules: LabelRules, table_lacks_some: bool, notes: Notes) -> None:
    """Where the labels look like strokes, though they are read as covering every pixel."""
    census = census.where(lambda mask: not mask.model_classes)  # Predictions are complete in any case.
    totals = census.totals(rules.palette)
    whole = max(sum(sum(mask.counts) for mask in census.masks), 1)
    undrawn = 1 - (totals.total() - totals[0]) / whole
    strokes = sum((Counter(mask.strokes) for mask in census.masks), Counter[str]())
    shapes = [str(label) for label in census.of_kind(drawn=True).totals("index")]
    zero, drawn = rules.class_of(0), {rules.class_of(label) for label in totals if label != 0} - {IGNORE}
    # Small objects leave as much blank, so a table that calls 0 the background, and fits, is believed.
    zero_is_stated = rules.named and "background" in map(plain, rules.aliases) and not table_lacks_some
    if len(strokes) > 1 and 2 * strokes.total() > sum(mask.objects for mask in census.masks):
        sign = "Most shapes are lines or points, and the pixels around them are read as background"
    elif undrawn > _LEAST_UNDRAWN and any(map(is_background, shapes)) and len(shapes) > 1:
        sign = (
            f"Some background is drawn, but the {undrawn:.0%} that no shape covers is read as background too"
        )
    elif (
        totals[0] > _LEAST_UNDRAWN * whole
        and zero not in (IGNORE, None)
        and rules.threshold is None
        and len(drawn) + table_lacks_some > 1
        and not zero_is_stated
    ):
        sign = f"The value 0 covers {totals[0] / whole:.0%} of the pixels, and is read as a class"
    else:
        return
    notes.warnings.append(
        f"{sign}. If the labels are strokes and the rest is unknown, set data.partial=true."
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
