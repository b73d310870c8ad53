"""Reads labels by a checkpoint's class table, and refuses those that contradict it."""

from collections import Counter
from dataclasses import replace

from segcli.config.data import DataConfig
from segcli.data.classes import table_fitting
from segcli.data.classes.class_list import has_shapes
from segcli.data.classes.label_names import LabelNames, report_unknown
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import STRAY_SHARE, UNCOVERED
from segcli.data.classes.remap_settings import IGNORED, RemapSettings, as_label, is_name
from segcli.data.classes.strokes import renumbered, table_of_strokes
from segcli.data.classes.tables import ClassTable, is_background, is_ignored, plain
from segcli.data.notes import Notes
from segcli.data.spec import IGNORE, DataSpec, Label, LabelRules, color_label


def rules_for(
    census: Census, table: ClassTable | None, config: DataConfig, spec: DataSpec, notes: Notes
) -> LabelRules:
    """The checkpoint's rules, with whatever these files need added. On its own data, just those rules."""
    rules, remap = spec.labels, RemapSettings.of(config)
    files, other_form = census.of_kind(drawn=False), config.partial != spec.partial
    if table and config.partial and files.masks:
        table = table_of_strokes(table, files, remap, notes)
    if other_form:
        # The model's data.ignore counts as its own masks did.
        remap = replace(
            remap, rules=tuple(r for r in remap.rules if spec.labels.class_of(as_label(r[0])) != IGNORE)
        )
        rules = renumbered(files, spec, config.partial, remap, notes)
    if remap.remap_text == rules.remap:  # The rules have it built in.
        remap = replace(remap, rules=tuple(rule for rule in remap.rules if rule[1] == IGNORED), rest=None)
    remap = remap.ignoring(census.no_data - {0})
    by_name = {
        plain(name): index
        for name, index in (*rules.aliases.items(), *zip(spec.classes, range(len(spec.classes)), strict=True))
    }
    background = next((index for name, index in by_name.items() if is_background(name)), 0)
    if not spec.partial and (has_shapes(census) or not rules.named):
        by_name.setdefault("background", background)
    if has_shapes(census):
        rules = replace(rules, threshold=None)
        totals = census.totals("index")
        classes = {label: _shape_class(str(label), rules, remap, by_name) for label in totals}
    else:
        rules = _for_these_files(files, config, rules)
        totals = files.totals(rules.palette)
        classes = _value_classes(totals, table, replace(spec, labels=rules), remap, by_name, notes)
        drawn = census.of_kind(drawn=True).totals("index")
        classes |= {label: _shape_class(str(label), rules, remap, by_name) for label in drawn}
        totals += drawn
    unknown = Counter({label: totals[label] for label, index in classes.items() if index is None})
    if unknown:
        naming = LabelNames({}, True, rules.palette, unknown=unknown, source="the model's class table")
        report_unknown(census, naming, notes, cure="Use masks with the model's labels")
    added = {
        label: IGNORE if index is None else index
        for label, index in classes.items()
        if index is None or index != rules.class_of(label)
    }
    if census.has_uncovered and UNCOVERED not in rules.table:
        # The first class of strokes is no background, unless it is called so.
        added[UNCOVERED] = background if not spec.partial or any(map(is_background, by_name)) else IGNORE
    return replace(rules, table={**rules.table, **added})


def _shape_class(name: str, rules: LabelRules, remap: RemapSettings, by_name: dict[str, int]) -> int | None:
    target = remap.renames(any_text=True).get(name)
    if target is None and name in rules.table:
        return rules.table[name]
    if target is None and plain(name) not in by_name and not is_ignored(name):
        target = remap.rest
    name = target or name
    return by_name.get(plain(name), IGNORE if is_ignored(name) else rules.rest)


def _for_these_files(census: Census, config: DataConfig, rules: LabelRules) -> LabelRules:
    modes = census.palette_modes(config) if census.has_palettes else [rules.palette]
    if (
        rules.threshold is None
        and rules.table.keys() - {UNCOVERED} == {0, 255}
        and str(config.threshold) == "auto"
        and not config.partial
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


def _own_names(
    table: ClassTable | None, totals: Counter[Label], rules: LabelRules, remap: RemapSettings
) -> dict[Label, str]:
    """What the data's own table calls each label."""
    if table is None or not rules.named or rules.threshold is not None:
        return {}
    _, fit, share = table_fitting.best_fit(table, {rules.palette: totals}, remap)
    # Matching names to sorted labels is a guess that fewer files can change.
    if share >= STRAY_SHARE or fit.how == table_fitting.BY_SORTING:
        return {}
    return {label: row.name for label, row in fit.rows.items()}


def _other_encoding(labels: set[Label], spec: DataSpec) -> dict[Label, int]:
    """For masks of class indices where the model saw colours or shapes, and the reverse."""
    trained = spec.labels.table.keys() - {UNCOVERED}
    if labels <= trained:
        return {}
    if all(isinstance(label, int) for label in labels):
        saw_values = all(isinstance(label, int) for label in trained)
        return {} if saw_values else {index: index for index in range(len(spec.classes))}
    by_color = {color_label(color): index for index, color in enumerate(spec.colors)}
    saw_colors = any(isinstance(label, str) and not is_name(label) for label in trained)
    return by_color if labels <= by_color.keys() and not saw_colors else {}


def _value_classes(
    totals: Counter[Label],
    table: ClassTable | None,
    spec: DataSpec,
    remap: RemapSettings,
    by_name: dict[str, int],
    notes: Notes,
) -> dict[Label, int | None]:
    rules, renames = spec.labels, remap.renames(any_text=False)
    own = _own_names(table, totals, rules, remap)
    recoded = _other_encoding(set(totals), spec) if rules.threshold is None else {}
    void = table_fitting.void_labels(set(totals), indexed=True) if remap.auto_ignore else set()

    def named(name: str) -> int | None:
        return by_name.get(plain(name), IGNORE if is_ignored(name) else None)

    classes: dict[Label, int | None] = {}
    for label in totals:
        target = remap.translate(label)
        if target is None:
            target = renames.get(own.get(label, ""))
        if target is None and remap.rest is not None and label != 0 and label not in void:
            target = as_label(remap.rest)
        index = recoded.get(label) if recoded else rules.class_of(label)
        if target is not None:
            index = named(str(target)) if is_name(target) else rules.class_of(target)
        elif table and label in own and (recoded or index is None):
            index = named(own[label])
        elif table and label in own and index not in (None, IGNORE, named(own[label])):
            notes.problems.append(
                f"{table.source} calls the label {label} {own[label]}, but the model learned it as "
                f"{spec.classes[index or 0]}. Send it to the right class (data.remap={label}:NAME), "
                "or set data.classes=none if that table is wrong."
            )
        if index is None:
            index = IGNORE if label in void else None
        elif index != IGNORE and renames.get(spec.classes[index]) == IGNORED:
            index = IGNORE
        classes[label] = index
    return classes
