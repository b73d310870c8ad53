"""Reads labels by a checkpoint's class table, and refuses those that contradict it."""

from collections import Counter
from dataclasses import replace

from segcli.config.data import DataConfig
from segcli.data.labels import naming as namings
from segcli.data.labels.census import Census
from segcli.data.labels.choices import IGNORED, Choices, as_label, is_name
from segcli.data.labels.classes import has_shapes
from segcli.data.labels.meanings import Meanings, report_unknown
from segcli.data.labels.tables import ClassTable, is_background, is_ignored, plain
from segcli.data.masks import STRAY_SHARE, UNCOVERED
from segcli.data.notes import Notes
from segcli.data.spec import IGNORE, DataSpec, Label, LabelRules, color_label


def rules_for(
    census: Census, table: ClassTable | None, config: DataConfig, spec: DataSpec, notes: Notes
) -> LabelRules:
    """The checkpoint's rules, with whatever these files need added. On its own data, just those rules."""
    rules, choices = spec.labels, Choices.of(config)
    if choices.remap_text == rules.remap:  # The rules have it built in.
        choices = replace(
            choices, rules=tuple(rule for rule in choices.rules if rule[1] == IGNORED), rest=None
        )
    by_name = {
        plain(name): index
        for name, index in (*rules.aliases.items(), *zip(spec.classes, range(len(spec.classes)), strict=True))
    }
    if has_shapes(census):
        rules = replace(rules, threshold=None)
        totals = census.totals("index")
        classes = {label: _shape_class(str(label), rules, choices, by_name) for label in totals}
    else:
        rules = _for_these_files(census, config, rules)
        totals = census.totals(rules.palette)
        classes = _value_classes(census, totals, table, replace(spec, labels=rules), choices, by_name, notes)
    unknown = Counter({label: totals[label] for label, index in classes.items() if index is None})
    if unknown:
        meanings = Meanings({}, True, rules.palette, unknown=unknown, source="the model's class table")
        report_unknown(census, meanings, notes, cure="Use masks with the model's labels")
    added = {
        label: IGNORE if index is None else index
        for label, index in classes.items()
        if index is None or index != rules.class_of(label)
    }
    if any(mask.named for mask in census.masks) and UNCOVERED not in rules.table:
        added[UNCOVERED] = next((index for name, index in by_name.items() if is_background(name)), 0)
    return replace(rules, table={**rules.table, **added})


def _shape_class(name: str, rules: LabelRules, choices: Choices, by_name: dict[str, int]) -> int | None:
    target = choices.renames(any_text=True).get(name)
    if target is None and name in rules.table:
        return rules.table[name]
    if target is None and plain(name) not in by_name and not is_ignored(name):
        target = choices.rest
    name = target or name
    return by_name.get(plain(name), IGNORE if is_ignored(name) else rules.rest)


def _for_these_files(census: Census, config: DataConfig, rules: LabelRules) -> LabelRules:
    modes = census.palette_modes(config) if census.has_palettes else [rules.palette]
    if (
        rules.threshold is None
        and rules.table.keys() - {UNCOVERED} == {0, 255}
        and str(config.threshold) == "auto"
    ):
        cut = census.soft_cut(modes[-1] if "color" not in modes else "color")
        rules = replace(rules, threshold=cut, palette="color" if cut else rules.palette)
    if rules.threshold is not None and set(census.totals(rules.palette)) <= {0, 1}:
        rules = replace(rules, threshold=None if 1 in census.totals(rules.palette) else rules.threshold)

    def unknown_pixels(mode: str) -> tuple[int, bool]:
        totals = census.totals(mode)
        return sum(
            count for label, count in totals.items() if rules.class_of(label) is None
        ), mode != rules.palette

    return replace(rules, palette=min(modes, key=unknown_pixels))


def _value_classes(
    census: Census,
    totals: Counter[Label],
    table: ClassTable | None,
    spec: DataSpec,
    choices: Choices,
    by_name: dict[str, int],
    notes: Notes,
) -> dict[Label, int | None]:
    rules = spec.labels
    own: dict[Label, str] = {}
    if table and rules.named and rules.threshold is None:
        _, naming, share = namings.best_naming(table, {rules.palette: totals}, choices)
        # Matching names to sorted labels is a guess that fewer files can change.
        if share < STRAY_SHARE and "sorted" not in naming.how:
            own = {label: row.name for label, row in naming.rows.items()}
    renames = choices.renames(any_text=False)
    plain_indices = not any(
        isinstance(label, int) and label > 0 for label in rules.table if rules.table[label] != IGNORE
    ) or any(isinstance(label, str) for label in rules.table if label != UNCOVERED)
    plain_indices &= (
        all(isinstance(label, int) for label in totals) and not totals.keys() <= rules.table.keys()
    )
    by_color = {color_label(color): index for index, color in enumerate(spec.colors)}
    in_color = (
        not all(isinstance(label, int) for label in totals)
        and totals.keys() <= by_color.keys() | rules.table.keys()
    )
    void = namings.void_labels(set(totals), indexed=True) if choices.auto_ignore else set()
    classes: dict[Label, int | None] = {}
    for label in totals:
        target = choices.translate(label)
        if target is None and label in own:
            target = renames.get(own[label])
        if target is None and choices.rest is not None and label != 0 and label not in void:
            target = as_label(choices.rest)
        index = rules.class_of(label if target is None else target)
        if target is not None and is_name(target):
            index = IGNORE if target == IGNORED else by_name.get(plain(str(target)))
        elif target is None and label in own:
            stated = by_name.get(plain(own[label]), IGNORE if is_ignored(own[label]) else None)
            if index is not None and index != IGNORE and stated != index and not plain_indices and table:
                notes.problems.append(
                    f"{table.source} calls the label {label} {own[label]}, but the model learned it as "
                    f"{spec.classes[index]}. Relabel the masks, send it to the right class (data.remap={label}:NAME), "
                    "or set data.classes=none if that table is wrong."
                )
            index = stated if index is None or plain_indices else index
        elif target is None and plain_indices and isinstance(label, int):
            index = label if 0 <= label < len(spec.classes) else None
        elif index is None and in_color:
            index = by_color.get(label)
        if index is None and label in void:
            index = IGNORE
        if index is not None and index != IGNORE and renames.get(spec.classes[index]) == IGNORED:
            index = IGNORE
        classes[label] = index
    return classes
