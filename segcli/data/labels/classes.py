"""Settles the classes, and the rules that lead from a file's labels to them."""

from dataclasses import dataclass

from segcli.config.data import DataConfig
from segcli.data.display import default_color
from segcli.data.labels.census import Census
from segcli.data.labels.choices import IGNORED, Choices, as_label, chosen_colors, is_name, value_range
from segcli.data.labels.meanings import Meanings, name_shapes, name_values, report_unknown
from segcli.data.labels.tables import ClassTable, is_background, is_ignored
from segcli.data.limits import MAX_CLASSES
from segcli.data.masks import UNCOVERED
from segcli.data.notes import Notes, counted, some
from segcli.data.spec import IGNORE, Color, LabelRules, label_color
from segcli.errors import UserError, nearest

# More values than this, with no table to name them, are more likely objects than classes.
_MANY_VALUES = 40


@dataclass
class Classes:
    names: tuple[str, ...]
    colors: tuple[Color, ...]
    rules: LabelRules


def settle_classes(census: Census, table: ClassTable | None, config: DataConfig, notes: Notes) -> Classes:
    choices = Choices.of(config)
    drawn = has_shapes(census)
    if drawn:
        meanings = name_shapes(census, table, notes)
    else:
        meanings = name_values(census, table, config, choices, notes)
    if meanings.unknown and choices.rest is None:
        report_unknown(census, meanings, notes)
    names, rules = _merge(meanings, choices, drawn, census, notes)
    if len(names) < 2:
        notes.problems.append(
            f"The masks, such as {census.files[0]}, hold {counted(len(names), 'class')} ({some(names) or 'all is ignored'}), "
            "but training needs two. If one is ignored by mistake, set data.ignore=none; "
            "if these are not the masks, set data.masks."
        )
    elif len(names) > MAX_CLASSES or (len(names) > _MANY_VALUES and not meanings.named):
        problem = (
            f"The masks, such as {census.files[0]}, hold {len(names):,} different labels. If these number objects "
            "rather than classes, set data.remap=foreground; if they are classes, name them with data.classes."
        )
        if len(names) > MAX_CLASSES:
            raise UserError(f"{problem} The limit is {MAX_CLASSES:,} classes.")
        notes.warnings.append(problem)
    colors = chosen_colors(config, len(names)) if not notes.problems else None
    return Classes(tuple(names), colors or _colors(names, meanings, rules), rules)


def has_shapes(census: Census) -> bool:
    return all(mask.named for mask in census.masks)


def _merge(
    meanings: Meanings, choices: Choices, drawn: bool, census: Census, notes: Notes
) -> tuple[list[str], LabelRules]:
    """Applies the rules that go by class name, and numbers the classes that remain."""
    rows = meanings.rows
    known = list(dict.fromkeys(row.name for row in rows.values()))
    renames = choices.renames(any_text=drawn)
    if not drawn:
        renames = {a: rows[as_label(b)].name if as_label(b) in rows else b for a, b in renames.items()}
    for name in renames.keys() - {*known, *meanings.unknown}:
        raise UserError(
            f"data.ignore or data.remap names {name}, which is no class. Did you mean {nearest(name, known)}?"
        )
    background = next(
        (name for name in known if is_background(name)),
        rows[0].name if 0 in rows else known[0] if known else "",
    )
    rest = _rest_name(meanings, choices.rest, drawn)
    spared = {
        background,
        *(
            row.name
            for label, row in rows.items()
            if not drawn and choices.rules and choices.translate(label) is not None
        ),
        *renames.values(),
    }

    def final(name: str) -> str | None:
        if name not in renames and choices.auto_ignore and is_ignored(name):
            return None
        name = renames.get(name, name if rest is None or name in spared or name == IGNORED else rest)
        return None if name == IGNORED else name

    finals = {name: final(name) for name in known}
    kept = [name for name in known if finals[name] == name] + [name for name in finals.values() if name]
    names = list(dict.fromkeys(kept + ([rest] if rest and rest != IGNORED and meanings.unknown else [])))
    if silent := [name for name in known if finals[name] is None and name not in renames and name != IGNORED]:
        notes.guesses.append(f"Ignored because of its name: {some(silent)} (data.ignore).")
    numbers = {name: index for index, name in enumerate(names)}
    aliases = {name: numbers.get(target or "", IGNORE) for name, target in finals.items()} | numbers
    table = {label: numbers.get(finals[row.name] or "", IGNORE) for label, row in rows.items()}
    if any(mask.named for mask in census.masks):
        table.setdefault(UNCOVERED, max(aliases.get(background, 0), IGNORE))
    ranges = []
    for source, target in choices.rules:
        if span := value_range(source):
            label = as_label(target)
            ranges.append(
                (*span, aliases.get(target, IGNORE) if is_name(label) else table.get(label, IGNORE))
            )
    rest_class = None if rest is None else numbers.get(rest, IGNORE)
    rules = LabelRules(
        table,
        tuple(ranges),
        rest_class,
        meanings.palette,
        meanings.threshold,
        meanings.named,
        aliases,
        choices.remap_text,
    )
    return names, rules


def _rest_name(meanings: Meanings, target: str | None, drawn: bool) -> str | None:
    """The class that `*` leads to: a table of two classes names the foreground itself."""
    names = list(dict.fromkeys(row.name for row in meanings.rows.values() if row.name != IGNORED))
    if target in ("foreground", "1") and (len(names) == 2 or not meanings.named):
        return names[1] if meanings.named else "foreground"
    if target is not None and not drawn and as_label(target) in meanings.rows:
        return meanings.rows[as_label(target)].name
    return target


def _colors(names: list[str], meanings: Meanings, rules: LabelRules) -> tuple[Color, ...]:
    given: dict[int, Color] = {}
    for label, row in meanings.rows.items():
        color = row.color or (label_color(label) if isinstance(label, str) else None)
        if color and color not in given.values():
            given.setdefault(rules.table[label], color)
    return tuple(given.get(index, default_color(index)) for index in range(len(names)))
