"""Names labels by a model's classes, and refuses a class table that contradicts it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from segcli.data.classes import table_fitting
from segcli.data.classes.label_names import LabelNames
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import STRAY_SHARE, UNCOVERED
from segcli.data.classes.names import background_of, class_in, find_class
from segcli.data.classes.object_numbers import are_numbered
from segcli.data.classes.settings import IGNORED, Settings, as_label, is_name
from segcli.data.classes.strokes import renumbered, table_of_strokes
from segcli.data.classes.tables import ClassTable, Row, is_background, is_ignored
from segcli.data.notes import Notes
from segcli.data.spec import IGNORE, DataSpec, Label, brightness, color_label


def name_by_model(
    census: Census,
    tables: Sequence[ClassTable],
    settings: Settings,
    model: DataSpec,
    own_data: bool,
    notes: Notes,
) -> LabelNames:
    files, drawn = census.of_kind(drawn=False), census.of_kind(drawn=True).totals("index")
    if not files.masks:
        model = replace(model, labels=replace(model.labels, threshold=None))
    elif not own_data or settings.partial != model.partial:
        model = _for_these_files(files, settings, model, bool(tables), notes)
    totals = files.totals(model.labels.palette)
    if settings.partial and files.masks:
        tables = [table_of_strokes(table, files, settings, notes) for table in tables]
    classes = _value_classes(totals, tables, model, settings, notes)
    for name in map(str, drawn):
        index = model.labels.table.get(name, _class_called(name, model))
        if target := settings.renames(any_text=True).get(name, settings.rest if index is None else None):
            index = _class_called(target, model)
        classes[name] = model.labels.rest if index is None else index
    rows = {
        label: Row(IGNORED if index == IGNORE else model.classes[index])
        for label, index in classes.items()
        if index is not None
    }
    unknown = Counter({label: totals[label] + drawn[label] for label in classes.keys() - rows.keys()})
    return LabelNames(rows, model.labels, unknown, "the model's class table")


def _class_called(name: str, model: DataSpec) -> int | None:
    """Also by the name that a class had before it was merged."""
    if (index := class_in(model, name)) is not None:
        return index
    if (place := find_class(name, list(model.labels.aliases))) is not None:
        return list(model.labels.aliases.values())[place]
    if is_background(name) and not model.partial and len(model.classes) == 2:
        return 0
    return IGNORE if is_ignored(name) else None


def _for_these_files(
    files: Census, settings: Settings, model: DataSpec, has_table: bool, notes: Notes
) -> DataSpec:
    """The model's rules, for masks that may be saved in another way than its own were."""
    rules, background = model.labels, background_of(model)
    if len(model.classes) == 2 and background is not None and not settings.moves_values:
        automatic = replace(settings.config, instances="auto")
        if are_numbered(files, automatic, None) or (rules.numbered and not files.soft_cut("color")):
            # 255 is one number among others once they reach it.
            reached = 254 in files.totals("index")
            kept = {k: v for k, v in rules.table.items() if is_name(k) or (v == IGNORE and not reached)}
            rules = replace(rules, table=kept | {0: background}, threshold=None, palette="index")
            return replace(model, labels=replace(rules, rest=1 - background, numbered=True))
    if settings.partial != model.partial and not rules.numbered:
        rules = renumbered(files, model, has_table, settings, notes)
    modes = files.palette_modes(settings.config) if files.has_palettes else [rules.palette]
    is_binary = rules.numbered or rules.table.keys() - {UNCOVERED} == {0, 255}
    may_be_soft = str(settings.config.threshold) == "auto" and not settings.partial
    if is_binary and rules.threshold is None and may_be_soft:
        cut = files.soft_cut("color" if "color" in modes else modes[-1])
        rules = replace(rules, threshold=cut, palette="color" if cut else rules.palette)
    if rules.threshold is not None and {1} <= files.totals(rules.palette).keys() <= {0, 1}:
        rules = replace(rules, threshold=None)

    def unknown_pixels(mode: str) -> tuple[int, bool]:
        unknown = sum(count for label, count in files.totals(mode).items() if rules.class_of(label) is None)
        return unknown, mode != rules.palette

    return replace(model, labels=replace(rules, palette=min(modes, key=unknown_pixels)))


def _other_encoding(labels: set[Label], model: DataSpec) -> dict[Label, int]:
    """For masks of class indices where the model saw colours or shapes, and the reverse."""
    trained = model.labels.table.keys() - {UNCOVERED}
    if labels <= trained or model.labels.threshold is not None or model.labels.numbered:
        return {}
    if all(isinstance(label, int) for label in labels):
        saw_values = all(isinstance(label, int) for label in trained)
        return {} if saw_values else {index: index for index in range(len(model.classes))}
    by_color = {color_label(color): index for index, color in enumerate(model.colors)}
    saw_colors = any(isinstance(label, str) and not is_name(label) for label in trained)
    return by_color if labels <= by_color.keys() and not saw_colors else {}


def _value_classes(
    totals: Counter[Label], tables: Sequence[ClassTable], model: DataSpec, settings: Settings, notes: Notes
) -> dict[Label, int | None]:
    rules, renames = model.labels, settings.renames(any_text=False)
    own_names: list[tuple[str, dict[Label, Row]]] = []
    for table in tables if totals and rules.named and rules.threshold is None and not rules.numbered else ():
        _, fit, share = table_fitting.best_fit(table, {rules.palette: totals}, settings)
        # Matching names to sorted labels is a guess that fewer files can change.
        if share < STRAY_SHARE and fit.how != table_fitting.BY_SORTING:
            own_names.append((table.source, fit.rows))
    recoded = _other_encoding(set(totals), model)
    void = table_fitting.void_labels(set(totals), indexed=True) if settings.auto_ignore else set()
    classes: dict[Label, int | None] = {}
    for label in totals:
        called = [(source, rows[label].name) for source, rows in own_names if label in rows]
        index = recoded.get(label) if recoded else rules.class_of(label)
        target = settings.translate(label)
        if target is None:
            names = [name for _, name in called] or [n for i, n in enumerate(model.classes) if i == index]
            rest = settings.rest if label != 0 and label not in void else None
            written = next((renames[name] for name in names if name in renames), rest)
            target = None if written is None else as_label(written)
        if target is not None:
            index = _class_called(str(target), model) if is_name(target) else rules.class_of(target)
        elif called and (recoded or index is None):
            index = _class_called(called[-1][1], model)
        elif index is not None and index != IGNORE:
            notes.problems += [
                f"{source} calls the label {label} {name}, but the model learned it as "
                f"{model.classes[index]}. Send it to the right class (data.remap={label}:NAME), "
                "or set data.classes=none if that table is wrong."
                for source, name in called
                if index != _class_called(name, model)
            ]
        is_void = label in void and (index is None or brightness(label) < 0)
        classes[label] = IGNORE if is_void else index
    return classes
