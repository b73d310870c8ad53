"""Labels that can be read, but may not mean what they seem to. Each doubt names a setting for each answer."""

from collections import Counter
from itertools import compress, pairwise

from segcli.config.data import DataConfig
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import STRAY_SHARE, UNCOVERED
from segcli.data.classes.settings import Settings
from segcli.data.classes.strokes import drawn_values
from segcli.data.classes.tables import is_background
from segcli.data.notes import Notes, named
from segcli.data.spec import IGNORE, DataSpec, LabelRules, brightness
from segcli.wording import counted

_MAX_SLIVERS = 0.15
_MIN_UNDRAWN = 0.95
_MIN_SURROUNDING = 0.75
_MIN_ELONGATION = 2.2
_AS_THEY_STAND = "data.class_from=values"


def check_labels(
    census: Census,
    names: list[str],
    rules: LabelRules,
    settings: Settings,
    init: DataSpec | None,
    notes: Notes,
) -> None:
    # Predictions and painted labels say what they are.
    census = census.where(lambda mask: not mask.model_classes and mask.complete is None)
    config, files = settings.config, census.of_kind(drawn=False)
    if config.partial is None and not rules.numbered and census.masks:
        _undrawn(census, names, rules, init is not None and init.partial, notes)
    if 0 in files.no_data and rules.class_of(0) not in (IGNORE, None) and rules.threshold is None:
        notes.guess(
            "The masks call 0 no data, but it is read as a class, since it is usually the background. "
            "If it is unlabelled, set data.ignore=0."
        )
    if rules.numbered or config.partial or not files.masks:
        return
    if len(names) == 2 and not settings.moves_values and not settings.rest:
        _inverted(files, rules, notes)
    if not rules.named and rules.threshold is None and config.class_from != "values":
        _close_greys(files, rules, notes)
        _lone_values(files, rules, notes)


def _undrawn(census: Census, names: list[str], rules: LabelRules, after_strokes: bool, notes: Notes) -> None:
    """Whether what nobody drew is background."""
    totals = census.totals(rules.palette)
    blank = rules.class_of(0) if totals[0] else rules.table.get(UNCOVERED)
    if blank is None or blank == IGNORE:
        return
    undrawn = 1 - (totals.total() - totals[0]) / census.pixels
    drawn = {rules.class_of(label) for label in totals if label != 0} - {IGNORE}
    strokes = sum((Counter(mask.strokes) for mask in census.masks), Counter[str]())
    # Cracks are as thin as strokes, so a table that calls 0 the background is believed.
    unexplained = rules.threshold is None and not (rules.named and is_background(names[blank]))
    like_strokes = unexplained and _are_thin(census) if totals[0] else blank in drawn
    answer = "data.partial=true"
    if len(strokes) > 1 and 2 * strokes.total() > sum(mask.objects for mask in census.masks):
        sign = "Most shapes are lines or points"
    elif len(drawn) > 1 and undrawn > _MIN_UNDRAWN and like_strokes:
        sign = "The labels look like strokes"
    elif after_strokes and undrawn > 0.5:
        sign = "The model of --init learnt from strokes"
    elif len(drawn) > 1 and 0 < undrawn < _MAX_SLIVERS and not totals[0] and blank not in drawn:
        sign, answer = "The shapes may leave only slivers between neighbours", f"data.ignore={names[blank]}"
    else:
        return
    notes.doubt(
        f"{sign}: nothing is drawn on {undrawn:.1%} of the pixels, as in {census.files[0]}.",
        {"if those are unlabelled": answer, "if they are background": "data.partial=false"},
    )


def _are_thin(census: Census) -> bool:
    """Outlines against areas: a square gives 1, a disc 1.3, and a line a quarter of its length in widths."""
    outlines = area = 0.0
    for mask in census.of_kind(drawn=False).masks:
        if drawn := sorted(zip(mask.counts, mask.pieces, strict=True))[:-1]:
            outlines += mask.outline**2 / 16 / sum(max(pieces, 1) for _, pieces in drawn)
            area += sum(count for count, _ in drawn)
    return outlines > _MIN_ELONGATION * area


def _inverted(files: Census, rules: LabelRules, notes: Notes) -> None:
    """Objects lie in their background. A foreground that surrounds them was probably drawn as white paper."""
    totals = files.totals(rules.palette)
    if rules.threshold is None and not (0 in totals and totals.keys() <= {0, 255, 65535}):
        return
    white, black, mixed = [], [], 0
    for file, mask in zip(files.files, files.masks, strict=True):
        bright = [brightness(label) >= (rules.threshold or 1) for label in mask.read_by(rules.palette)]
        share = sum(compress(mask.counts, bright)) / max(sum(mask.counts), 1)
        has_holes = len(bright) == 2 and mask.pieces[bright[1]] < 1
        if 0.9 < share < 1 or (share > _MIN_SURROUNDING and has_holes):
            white.append(file)
        elif 0 < share < 1 - _MIN_SURROUNDING:
            black.append(file)
        else:
            mixed += 0 < share < 1
    top = 255 if rules.threshold else max(map(brightness, totals))
    if len(white) > 3 * (len(black) + mixed) and not rules.named:
        notes.doubt(
            f"White surrounds black in masks such as {white[0]}.",
            {
                "if the objects are black": f"data.remap=0:1,{top}:0",
                "if they are white": f"data.remap={top}:1",
            },
        )
    elif len(white) > 1 and len(black) > 1 and not mixed:
        fewer = min(white, black, key=len)
        notes.doubt(
            f"{named(fewer, 'mask')} look inverted: white surrounds black in "
            f"{len(white):,}, black surrounds white in {len(black):,}, and none lies between. "
            "Invert those that are wrong.",
            {"to leave them out": "data.exclude", "if all are right": f"data.remap={top}:1"},
        )


def _close_greys(files: Census, rules: LabelRules, notes: Notes) -> None:
    """Programs round differently, so one grey is saved as 127 by one and as 128 by the next."""
    totals = files.totals(rules.palette)
    greys = sorted(label for label in totals if isinstance(label, int) and rules.class_of(label) != IGNORE)
    for low, high in pairwise(greys) if greys and 16 * len(greys) < greys[-1] else ():
        is_close = 32 <= low < high <= 255 and (high - low <= 2 or low >= 248)
        if is_close and rules.class_of(low) != rules.class_of(high):
            notes.doubt(
                f"The greys {low} ({files.file_with(low, rules.palette)}) and {high} "
                f"({files.file_with(high, rules.palette)}) are nearly the same.",
                {"if they are one class": f"data.remap={low}:{high}", "if two": _AS_THEY_STAND},
            )


def _lone_values(files: Census, rules: LabelRules, notes: Notes) -> None:
    totals = files.totals(rules.palette)
    classes = Counter(rules.class_of(label) for label in totals)
    for label in sorted(files.lone(rules.palette), key=str)[:3]:
        is_own_class = rules.class_of(label) != IGNORE and classes[rules.class_of(label)] == 1
        if is_own_class and len(classes) > 2 and totals[label] < STRAY_SHARE * totals.total():
            notes.doubt(
                f"Only {files.file_with(label, rules.palette)} holds the label {label}, on "
                f"{counted(totals[label], 'pixel')}.",
                {"if it is a slip": f"data.ignore={label}", "if it is a class": _AS_THEY_STAND},
            )


def are_full_masks(census: Census, model: DataSpec, config: DataConfig) -> bool:
    """Whether masks that a model of strokes has read as strokes can only be full ones, which count from 0."""
    if not (model.partial and config.partial) or Settings.of(config).translate(0) is not None:
        return False
    files = census.of_kind(drawn=False).where(lambda mask: not mask.model_classes and mask.complete is None)
    values, classes = set(files.totals("index")), len(model.classes)
    if not any(mask.without_data for mask in files.masks):
        return False
    if classes == 2:  # Nobody scores strokes of one class.
        return values in ({1}, {255})
    mostly_drawn = any(sum(mask.counts) > mask.without_data > 0 for mask in files.masks)
    return mostly_drawn and drawn_values(values) <= set(range(1, classes)) and 1 in values


def check_strokes(files: Census, classes: int, settings: Settings, notes: Notes) -> None:
    """A model of strokes passes its setting on, by which a full mask would lose its class 0."""
    if settings.translate(0) is not None:
        return
    files = files.where(lambda mask: not mask.model_classes and mask.without_data > 0)
    full = files.where(lambda mask: sum(mask.counts) > mask.without_data).files
    if full or (files.masks and drawn_values(files.totals("index")) == set(range(1, classes))):
        notes.doubt(
            f"The model learnt from strokes, but {(full or files.files)[0]} looks like a full mask.",
            {"if 0 is a class": "data.partial=false", "if it is what nobody drew": "data.ignore=0"},
        )
