"""The classes of partial labels, in which 0 stands for what nobody drew."""

from collections.abc import Collection
from dataclasses import replace

from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import UNCOVERED
from segcli.data.classes.settings import IGNORED, Settings
from segcli.data.classes.table_fitting import void_labels
from segcli.data.classes.tables import ClassTable, is_background, is_ignored
from segcli.data.notes import Notes
from segcli.data.spec import IGNORE, DataSpec, Label, LabelRules
from segcli.wording import some

_BLACK = (0, 0, 0)


def drawn_values(labels: Collection[Label]) -> set[int]:
    void = void_labels(set(labels), indexed=False)
    return {label for label in labels if isinstance(label, int) and label not in void}


def table_of_strokes(table: ClassTable, census: Census, settings: Settings, notes: Notes) -> ClassTable:
    """The table without its class for 0. A bare list of names then counts from 1."""
    labels, rows = census.totals("index"), table.rows
    if 0 in labels:  # Black strokes on a transparent layer.
        return table
    values = drawn_values(labels)
    by_color = table.has_colors and (census.has_palettes or not values.issuperset(labels.keys() - {255}))
    if by_color:
        rows = tuple(row for row in rows if row.color != _BLACK)
    elif not table.has_values and values and max(values) <= len(rows):
        could_be_zero = max(values) < len(rows)
        first = 0 if could_be_zero and (is_ignored(rows[0].name) or is_background(rows[0].name)) else 1
        if first == 0 and is_background(rows[0].name):
            names = [row.name for row in rows]
            numbered = ", ".join(f"{value}: {name}" for value, name in enumerate(names, 1))
            notes.doubt(
                f"{table.source} starts with {names[0]}, but strokes count from 1.",
                {
                    f"if 1 is {names[0]}": f"'data.classes={{{numbered}}}'",
                    f"if 1 is {names[1]}": f"'data.classes=[{','.join(names[1:])}]'",
                },
            )
        notes.guess(f"The names in {table.source} count from {first} (data.partial).")
        rows = tuple(replace(row, value=value) for value, row in enumerate(rows, first))
        for row in rows:
            if row.value and settings.translate(row.value) == IGNORED and not is_ignored(row.name):
                notes.guess(
                    f"Strokes count from 1, so data.ignore drops {row.name}, which is {row.value}. "
                    "data.ignore=auto keeps it."
                )
    return replace(table, rows=tuple(row for row in rows if row.value != 0) or table.rows)


def renumbered(
    census: Census, spec: DataSpec, has_table: bool, settings: Settings, notes: Notes
) -> LabelRules:
    """The rules for full masks where the model saw strokes, or the reverse."""
    rules, count, partial, labels = spec.labels, len(spec.classes), settings.partial, census.totals("index")
    values, first = (
        {value for value in drawn_values(labels) if settings.translate(value) is None},
        int(partial),
    )
    are_no_indices = not values or (max(values) >= count + first and 0 not in values)
    drawn = {label: index for label, index in rules.table.items() if label != UNCOVERED}
    if not partial and count == 2 and values == {0, 255}:
        numbers: dict[Label, int] = {0: 0, 255: 1}
    elif are_no_indices or any(isinstance(label, str) for label in labels):
        # They are the model's own values or colours.
        return replace(rules, table=drawn)
    elif partial and all(rules.class_of(value) not in (None, IGNORE) for value in values):
        own = ",".join(f"{value}:{spec.classes[rules.class_of(value) or 0]}" for value in sorted(values))
        in_order = ",".join(f"{value}:{spec.classes[min(value, count) - 1]}" for value in sorted(values))
        if own != in_order and max(values) < count and 0 not in values and not has_table:
            notes.doubt(
                f"No stroke has the value {count}, so {census.files[0]} may count from 0 or from 1.",
                {
                    "if as the model's masks do": f"'data.remap={own}'",
                    "if from 1": f"'data.remap={in_order}'",
                },
            )
        return rules
    else:
        numbers = {index + first: index for index in range(count)}
    listed = some((f"{value} is {spec.titles[index]}" for value, index in numbers.items()), 3)
    notes.guess(f"The masks number the classes in the model's order: {listed} (data.remap).")
    others: dict[Label, int] = {label: index for label, index in drawn.items() if isinstance(label, str)}
    return replace(rules, table=others | numbers, ranges=(), threshold=None, palette="index")
