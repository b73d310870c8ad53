"""Settles the classes, and the rules that lead from a file's labels to them."""

from dataclasses import dataclass

from segcli.config.data import DataConfig
from segcli.data.classes.background import class_names
from segcli.data.classes.colors import default_color
from segcli.data.classes.doubts import warn_of_doubts, warn_of_strokes
from segcli.data.classes.label_names import LabelNames, name_shapes, name_values, report_unknown
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import UNCOVERED
from segcli.data.classes.remap_settings import (
    IGNORED,
    RemapSettings,
    as_label,
    chosen_colors,
    is_name,
    value_range,
)
from segcli.data.classes.tables import ClassTable, Row, is_background, is_ignored, plain
from segcli.data.limits import MAX_CLASSES
from segcli.data.notes import Notes
from segcli.data.spec import IGNORE, Color, DataSpec, Label, LabelRules, label_color
from segcli.errors import UserError, nearest
from segcli.wording import counted, some

# More values than this, with no table to name them, are more likely objects than classes.
_MANY_VALUES = 40


@dataclass
class Classes:
    names: tuple[str, ...]
    colors: tuple[Color, ...]
    rules: LabelRules


def settle_classes(
    census: Census, table: ClassTable | None, config: DataConfig, notes: Notes, init: DataSpec | None = None
) -> Classes:
    remap = RemapSettings.of(config)
    drawn = has_shapes(census)
    if drawn:
        naming = name_shapes(census, table, config.partial, class_names(init) if init else (), notes)
    else:
        stated = remap.ignoring(census.no_data - {0})
        if stated != remap:
            notes.guesses.append(
                f"Ignored, as the masks call it no data: {some(sorted(census.no_data - {0}))} (data.ignore)."
            )
        remap = stated
        naming = name_values(census.of_kind(drawn=False), table, config, remap, notes)
        _add_shapes(census, naming, config.partial, notes)

    if drawn:  # A name that the table lacks is known once a rule says what to do with it.
        for name in sorted(naming.unknown.keys() & remap.renames(any_text=True).keys()):
            naming.rows[name] = Row(str(name))
            del naming.unknown[name]
    if naming.unknown and remap.rest is None:
        report_unknown(census, naming, notes)
    names, rules = _merge(naming, remap, drawn, census, notes)
    if config.partial:
        rules.table.pop(UNCOVERED, None)
    if len(names) < 2 and config.partial:
        notes.problems.append(
            f"The strokes, such as {census.files[0]}, mark {counted(len(names), 'class')} ({some(names)}), "
            "but training needs two. Draw on the background too, or, if all the rest is background, "
            "set data.partial=false."
        )
    elif len(names) < 2:
        notes.problems.append(
            f"The masks, such as {census.files[0]}, hold {counted(len(names), 'class')} "
            f"({some(names) or 'all is ignored'}), but training needs two. If one is ignored by mistake, "
            "set data.ignore=none; if these are not the masks, set data.masks."
        )
    elif len(names) > MAX_CLASSES or (len(names) > _MANY_VALUES and not naming.named):
        problem = (
            f"The masks, such as {census.files[0]}, hold {len(names):,} different labels. If these number "
            "objects, set data.remap=foreground; if they are classes, name them with data.classes."
        )
        if len(names) > MAX_CLASSES:
            raise UserError(f"{problem} The limit is {MAX_CLASSES:,} classes.")
        notes.warnings.append(problem)
    if not config.partial:
        warn_of_strokes(census, rules, bool(naming.unknown), notes)
    warn_of_doubts(census, names, rules, notes)
    colors = chosen_colors(config, len(names)) if not notes.problems else None
    return Classes(tuple(names), colors or _colors(names, naming, rules), rules)


def has_shapes(census: Census) -> bool:
    return all(mask.named for mask in census.masks)


def _add_shapes(census: Census, naming: LabelNames, partial: bool, notes: Notes) -> None:
    """Shapes among mask files, and pixels in none of a mask's bands, join the classes by name."""
    by_name = {plain(row.name): row for row in naming.rows.values()}
    background = next((row for row in by_name.values() if is_background(row.name)), None)
    if any(mask.bands for mask in census.masks) and census.has_uncovered:
        naming.rows = {UNCOVERED: background or Row("background"), **naming.rows}
    shapes = census.of_kind(drawn=True)
    drawn, predicted = shapes.totals("index"), [plain(name) for name in census.model_classes]
    background = background or (None if naming.named or partial else naming.rows.get(0))
    # Then a name that the masks lack is a new class, and not another name for one of their values.
    same_names = bool(predicted) and all(
        plain(row.name) in predicted or row == background or is_ignored(row.name) for row in by_name.values()
    )
    objects = [label for label in drawn if not is_background(str(label))]
    for label, count in sorted(
        drawn.items(), key=lambda item: [*predicted, plain(str(item[0]))].index(plain(str(item[0])))
    ):
        name = str(label)
        if plain(name) in by_name or is_ignored(name):
            naming.rows[label] = by_name.get(plain(name), Row(name))
        elif background and is_background(name):
            naming.rows[label] = background
        elif same_names and not naming.named:
            naming.rows[label] = Row(name)
        elif len(objects) == 1 and not naming.named and "foreground" in by_name:
            naming.rows[label] = by_name["foreground"]
        elif naming.named:
            naming.unknown[label] = count
        else:
            listed = ",".join(census.model_classes) or "background,cat,dog"
            raise UserError(
                f"{shapes.file_with(label, 'index')} calls a class {name}, but no table says which value of "
                f"the masks that is. Name the masks' values in order, as in 'data.classes=[{listed}]'."
            )
    if background is None and naming.named and any(m.objects and UNCOVERED in m.labels for m in shapes.masks):
        notes.warnings.append(
            f"No class is called background, so what no shape covers is {_background(naming.rows)}. "
            "If it is unlabelled, cover it with a shape called `ignore`."
        )


def _renames(naming: LabelNames, remap: RemapSettings, drawn: bool) -> dict[str, str]:
    known = list(dict.fromkeys(row.name for row in naming.rows.values()))
    renames = {}
    for source, target in remap.renames(any_text=drawn).items():
        if source not in known:
            hint = f" Did you mean {nearest(source, known)}?" if known else ""
            raise UserError(f"data.ignore or data.remap names {source}, which is no class.{hint}")
        numbered = None if drawn else naming.rows.get(as_label(target))
        renames[source] = numbered.name if numbered else target
    return renames


def _background(rows: dict[Label, Row]) -> str:
    named = [row.name for row in rows.values() if is_background(row.name)]
    return named[0] if named else rows.get(0, next(iter(rows.values()), Row(IGNORED))).name


def _merge(
    naming: LabelNames, remap: RemapSettings, drawn: bool, census: Census, notes: Notes
) -> tuple[list[str], LabelRules]:
    """Applies the rules that go by class name, and numbers the classes that remain."""
    rows, renames = naming.rows, _renames(naming, remap, drawn)
    background, rest = _background(rows), _rest_name(naming, remap.rest, drawn)
    spared = {background, IGNORED, *renames.values()}
    if remap.rules and not drawn:
        spared |= {row.name for label, row in rows.items() if remap.translate(label) is not None}
    finals, by_convention = {}, []
    for name in dict.fromkeys(row.name for row in rows.values()):
        if name not in renames and name != IGNORED and remap.auto_ignore and is_ignored(name):
            finals[name] = IGNORED
            by_convention.append(name)
        else:
            finals[name] = renames.get(name, name if rest is None or name in spared else rest)
    if by_convention:
        notes.guesses.append(f"Ignored because of its name: {some(by_convention)} (data.ignore).")

    ordered = [name for name, final in finals.items() if name == final] + list(finals.values())
    if rest and naming.unknown:
        ordered.append(rest)
    names = [name for name in dict.fromkeys(ordered) if name != IGNORED]
    numbers = {name: index for index, name in enumerate(names)}
    aliases = {name: numbers.get(final, IGNORE) for name, final in finals.items()}
    table = {label: aliases[row.name] for label, row in rows.items()}
    if any(mask.named for mask in census.masks):
        table.setdefault(UNCOVERED, aliases.get(background, IGNORE))
    ranges = [
        (
            *span,
            numbers.get(target, IGNORE) if is_name(as_label(target)) else table.get(as_label(target), IGNORE),
        )
        for source, target in remap.rules
        if (span := value_range(source))
    ]
    return names, LabelRules(
        table=table,
        ranges=tuple(ranges),
        rest=None if rest is None else numbers.get(rest, IGNORE),
        palette=naming.palette,
        threshold=naming.threshold,
        named=naming.named,
        aliases=aliases,
        remap=remap.remap_text,
    )


def _rest_name(naming: LabelNames, target: str | None, drawn: bool) -> str | None:
    """The class that `*` leads to: a table of two classes names the foreground itself."""
    names = list(dict.fromkeys(row.name for row in naming.rows.values() if row.name != IGNORED))
    if target in ("foreground", "1") and (len(names) == 2 or not naming.named):
        return names[1] if naming.named else "foreground"
    if target is not None and not drawn and as_label(target) in naming.rows:
        return naming.rows[as_label(target)].name
    return target


def _colors(names: list[str], naming: LabelNames, rules: LabelRules) -> tuple[Color, ...]:
    given: dict[int, Color] = {}
    for label, row in naming.rows.items():
        color = row.color or (label_color(label) if isinstance(label, str) else None)
        if color and color not in given.values():
            given.setdefault(rules.table[label], color)
    return tuple(given.get(index, default_color(index)) for index in range(len(names)))
