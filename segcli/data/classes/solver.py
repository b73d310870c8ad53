"""Settles the classes, and the rules that lead from the files' labels to them.

Each label gets a name: from a model, a class table, its shape or its own value. The user's settings then
rename and ignore, and the names that remain are numbered, or looked up among the model's classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes import doubts, shape_names
from segcli.data.classes.colors import default_color
from segcli.data.classes.label_names import LabelNames, name_values
from segcli.data.classes.mask_census import Census
from segcli.data.classes.mask_facts import MaskFacts
from segcli.data.classes.masks import RIM, STRAY_SHARE, UNCOVERED
from segcli.data.classes.model_names import name_by_model
from segcli.data.classes.names import find_class
from segcli.data.classes.object_numbers import MIN_TOUCHING
from segcli.data.classes.settings import IGNORED, Settings, as_label, chosen_colors, is_name, value_range
from segcli.data.classes.tables import ClassTable, Row, is_background, is_ignored
from segcli.data.limits import MAX_CLASSES
from segcli.data.notes import Notes
from segcli.data.spec import IGNORE, Color, DataSpec, Label, LabelRules, label_color
from segcli.errors import UserError, nearest
from segcli.wording import counted, some


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]
    colors: tuple[Color, ...]
    rules: LabelRules
    instances: bool = False
    """Whether a model learns to tell the objects of a class apart."""

    def pixel_counts(self, mask: MaskFacts) -> np.ndarray:
        """The pixels of each class, and last the ignored ones."""
        counts = [0] * len(self.names) + [mask.without_data]
        for label, pixels in zip(mask.read_by(self.rules.palette), mask.counts, strict=True):
            counts[IGNORE if (index := self.rules.class_of(label)) is None else index] += pixels
        if self.rules.rim_class is not None:
            counts[IGNORE] -= mask.rim
            counts[self.rules.rim_class] += mask.rim
        return np.array(counts, np.int64)

    def object_count(self, mask: MaskFacts) -> int | None:
        """None where the labels hold only classes."""
        if mask.shapes:
            return self.shapes_in(mask)[0]
        if mask.named or not self.rules.numbered:
            return 0 if mask.labels == [UNCOVERED] else None
        found = zip(mask.read_by(self.rules.palette), mask.pieces, strict=True)
        pieces = [count for label, count in found if self._is_object(label)]
        return max(pieces[0], 1) if len(pieces) == 1 else len(pieces)

    def shapes_in(self, mask: MaskFacts) -> tuple[int, int]:
        """The separate objects, and those of them that touch."""
        found = zip(mask.read_by(self.rules.palette), mask.shapes, strict=False)
        kept = [counts for label, counts in found if self._is_object(label)]
        return sum(count for count, _ in kept), sum(touching for _, touching in kept)

    def _is_object(self, label: Label) -> bool:
        index = self.rules.class_of(label)
        return label != 0 and index is not None and index != IGNORE and not is_background(self.names[index])


def solve_classes(
    census: Census,
    tables: Sequence[ClassTable],
    config: DataConfig,
    notes: Notes,
    model: DataSpec | None = None,
    init: DataSpec | None = None,
    own_data: bool = False,
) -> Classes:
    """With `model`, the classes are its own, and each of `tables` is held against them.

    `own_data` says that it was trained on these files. `init`, a model to fine-tune, orders shapes.
    """
    stated, files, table = Settings.of(config), census.of_kind(drawn=False), next(iter(tables), None)
    settings = stated.ignoring(census.no_data - {0})
    if settings != stated:
        no_data = some(sorted(census.no_data - {0}))
        notes.guess(f"Ignored, as the masks call it no data: {no_data} (data.ignore).")
    if model is not None:
        settings = settings.beyond(model)
        naming = name_by_model(census, tables, settings, model, own_data, notes)
    elif files.masks:
        naming = name_values(files, table, settings, notes)
    else:
        naming = shape_names.list_shapes(census, table, settings.partial, init, notes)
    if model is None:
        shape_names.name_shapes(census, naming, settings)
    if naming.unknown and (model or settings.rest is None):
        _report_unknown(census, naming, model is not None, notes)
    if any(mask.named or mask.bands for mask in census.masks) and not config.partial:
        shape_names.name_uncovered(census, naming, model, notes)
    if model is None and config.partial is None and not (files.masks or settings.rules or settings.rest):
        shape_names.ignore_slivers(census, naming, table, notes)
    names, rules = _number(naming, settings, not files.masks, model, notes)
    if model is not None:
        if config.partial and model.partial and not (own_data or rules.numbered):
            doubts.check_strokes(files, len(names), settings, notes)
        instances = model.instances and (own_data or not _hold_only_classes(census, rules))
        return Classes(model.classes, model.colors, rules, instances)
    instances = _has_instances(census, Classes(tuple(names), (), rules), config, notes)
    only_objects = not files.masks and not any(map(is_background, names))
    if instances and only_objects and any(mask.rim for mask in census.masks):
        # Without a background, the objects would grow until they fill the image.
        naming.rows = {"background": Row("background"), **naming.rows}
        names, rules = _number(naming, settings, True, None, Notes())
        rules = replace(rules, around_shapes=rules.table["background"])
        notes.guess(f"The {RIM} pixels around each object are background (data.instances).")
    _check_count(census, names, config, notes)
    if not notes.problems:
        doubts.check_labels(census, names, rules, settings, init, notes)
    colors = None if notes.problems else chosen_colors(config, len(names))
    return Classes(tuple(names), colors or _colors(len(names), naming, rules), rules, instances)


def _report_unknown(census: Census, naming: LabelNames, by_model: bool, notes: Notes) -> None:
    share = naming.unknown.total() / census.pixels
    labels = sorted(naming.unknown, key=lambda label: (-naming.unknown[label], str(label)))
    percent = f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
    found = (
        f"{census.file_with(labels[0], naming.rules.palette)} holds the label {labels[0]}, which "
        f"{naming.source} lacks. Such labels ({some(labels, 8)}) cover {percent} of the pixels"
    )
    if share < STRAY_SHARE and (by_model or census.recurring(naming.rules.palette).isdisjoint(labels)):
        notes.warnings.append(f"{found}, and are ignored.")
    else:
        cure = "List every label, from the background on (data.classes, or data.classes=none for no table)"
        cure = "Use masks with the model's labels" if by_model else cure
        notes.problems.append(
            f"{found}. {cure}, merge them (data.remap) or ignore them (data.ignore={labels[0]})."
        )
    naming.rows.update(dict.fromkeys(labels, Row(IGNORED)))


def _number(
    naming: LabelNames, settings: Settings, drawn: bool, model: DataSpec | None, notes: Notes
) -> tuple[list[str], LabelRules]:
    """Applies the settings that go by class name, and numbers the classes that remain."""
    rows, renames = naming.rows, {}
    known = list(dict.fromkeys(row.name for row in rows.values()))
    for source, target in settings.renames(any_text=drawn).items():
        if (index := find_class(source, known)) is not None:
            by_value, same = None if drawn else rows.get(as_label(target)), find_class(target, known)
            is_new = same is None or same == index
            renames[known[index]] = by_value.name if by_value else target if is_new else known[same or 0]
        elif model is None:
            hint = f" Did you mean {nearest(source, known)}?" if known else ""
            raise UserError(f"data.ignore or data.remap names {source}, which is no class.{hint}")
    if model is not None:
        kept = {name: index for index, name in enumerate(model.classes) if renames.get(name) != IGNORED}
        table = {label: kept.get(row.name, IGNORE) for label, row in rows.items()}
        added = {label: index for label, index in table.items() if index != naming.rules.class_of(label)}
        return list(model.classes), replace(naming.rules, table=naming.rules.table | added)

    rest = _rest_name(naming, settings.rest, drawn)
    spared = {naming.background() or naming.first().name, IGNORED, *renames.values()}
    if settings.rules and not drawn:
        spared |= {row.name for label, row in rows.items() if settings.translate(label) is not None}
    finals = {name: renames.get(name, name if rest is None or name in spared else rest) for name in known}
    void = [name for name in known if is_ignored(name) and name not in (IGNORED, *renames)]
    if void and settings.auto_ignore:
        notes.guess(f"Ignored because of its name: {some(void)} (data.ignore).")
        finals |= dict.fromkeys(void, IGNORED)
    ordered = [name for name, final in finals.items() if name == final] + list(finals.values())
    ordered += [rest] if rest and naming.unknown else []
    names = [name for name in dict.fromkeys(ordered) if name != IGNORED]
    numbers = {name: index for index, name in enumerate(names)}
    aliases = {name: numbers.get(final, IGNORE) for name, final in finals.items()}
    table = {label: aliases[row.name] for label, row in rows.items()}
    targets: dict[Label, int] = dict([*table.items(), *numbers.items()])
    spans = [(value_range(source), targets.get(as_label(to), IGNORE)) for source, to in settings.rules]
    ranges = tuple((*span, index) for span, index in spans if span)
    rest_class = None if rest is None else numbers.get(rest, IGNORE)
    if naming.objects is not None:
        rest_class = aliases[naming.objects]
        table = {label: index for label, index in table.items() if index != rest_class or is_name(label)}
    return names, replace(
        naming.rules, table=table, ranges=ranges, rest=rest_class, aliases=aliases, remap=settings.remap_text
    )


def _rest_name(naming: LabelNames, target: str | None, drawn: bool) -> str | None:
    """The class that `*` leads to: a table of two classes names the foreground itself."""
    names = list(dict.fromkeys(row.name for row in naming.rows.values() if row.name != IGNORED))
    if target in ("foreground", "1") and (len(names) == 2 or not naming.rules.named):
        return names[1] if naming.rules.named else "foreground"
    if target is not None and not drawn and as_label(target) in naming.rows:
        return naming.rows[as_label(target)].name
    return target


def _check_count(census: Census, names: list[str], config: DataConfig, notes: Notes) -> None:
    file, found = census.files[0], f"{counted(len(names), 'class')} ({some(names) or 'all is ignored'})"
    if len(names) > MAX_CLASSES:
        raise UserError(
            f"The masks, such as {file}, hold {len(names):,} different labels. If these number objects, set "
            f"data.remap=foreground. The limit is {MAX_CLASSES:,} classes."
        )
    if len(names) < 2:
        cure = "If one is ignored by mistake, set data.ignore=none; if these are no masks, set data.masks."
        if any(mask.without_data for mask in census.masks):
            cure += " Labels do not count where an image is transparent or has no data."
        if config.partial:
            cure = "Draw on the background too, or, if all the rest is background, set data.partial=false."
        notes.problems.append(f"The labels, such as {file}, hold {found}, but training needs two. {cure}")


def _hold_only_classes(census: Census, rules: LabelRules) -> bool:
    """In such masks objects that touch are one, and a model that parts them would count as wrong."""
    if any(mask.shapes or mask.numbered for mask in census.masks):
        return False
    values = max(len(mask.labels) for mask in census.masks)
    return values > 1 and (values == 2 or rules.rest is None or rules.threshold is not None)


def _has_instances(census: Census, classes: Classes, config: DataConfig, notes: Notes) -> bool:
    setting = str(config.instances).lower()
    numbered = classes.rules.numbered or any(mask.numbered for mask in census.masks)
    # Lines that cross are no objects that touch.
    shapes = [classes.shapes_in(mask) for mask in census.masks if setting == "true" or not mask.strokes]
    objects, touching = sum(count for count, _ in shapes), sum(count for _, count in shapes)
    if setting == "true" and not (numbered or objects):
        notes.problems.append(
            f"data.instances=true, but labels such as {census.files[0]} hold only classes. Give masks with a "
            "number for each object, a shape or a file for each, or drop the setting."
        )
    if setting != "auto":
        return setting == "true"
    if not numbered and touching >= max(MIN_TOUCHING * objects, 1):
        notes.guess(
            f"{touching / objects:.0%} of the objects touch another of their class, so the model learns to "
            "tell them apart (data.instances)."
        )
        return True
    return numbered


def _colors(count: int, naming: LabelNames, rules: LabelRules) -> tuple[Color, ...]:
    given: dict[int | None, Color] = {}
    for label, row in naming.rows.items():
        color = row.color or (label_color(label) if isinstance(label, str) and not rules.numbered else None)
        if color and color not in given.values():
            given.setdefault(rules.class_of(label), color)
    return tuple(given.get(index, default_color(index)) for index in range(count))
