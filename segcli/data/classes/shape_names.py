"""Names the labels of shapes, and what lies between them."""

import re

from segcli.data.classes.label_names import LabelNames
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import UNCOVERED
from segcli.data.classes.names import class_names, find_class
from segcli.data.classes.settings import IGNORED, Settings
from segcli.data.classes.tables import ClassTable, Row, class_key, is_background, is_ignored
from segcli.data.notes import Notes
from segcli.data.spec import DataSpec, LabelRules
from segcli.errors import UserError
from segcli.wording import some

_MAX_GAPS = 0.05


def list_shapes(
    census: Census, table: ClassTable | None, partial: bool, init: DataSpec | None, notes: Notes
) -> LabelNames:
    """The classes where all labels are shapes. `init` gives their order where no table does."""
    totals = census.totals("index")
    drawn = sorted(map(str, totals), key=lambda name: (_natural_order(name), -totals[name], name))
    if table and table.tentative and set(map(class_key, drawn)) - {class_key(r.name) for r in table.rows}:
        table = None
    stated = census.stated_classes
    listed = list(table.rows) if table else [Row(name) for name in (*stated, *drawn)]
    source = table.source if table else "the labels, sorted by name"
    spellings: dict[str, Row] = {}
    for row in listed:  # Only the user's own list may tell `a` from `A`.
        spellings.setdefault(row.name if source == "data.classes" else class_key(row.name), row)
    if respelt := {row.name for row in listed} - {row.name for row in spellings.values()}:
        notes.guess(f"Read as other spellings of a class: {some(sorted(respelt))} (data.classes).")
    rows = [row for row in spellings.values() if not is_background(row.name)]
    # Strokes have a background only if it is drawn, and a street scene's predictions have none.
    implied = census.has_uncovered or not (partial or stated)
    if implied or any(map(is_background, (*drawn, *stated))):
        rows.insert(0, next((row for row in listed if is_background(row.name)), Row("background")))
    order = stated or [row.name for row in listed if table and partial]
    order = class_names(init) if init and not table else order
    places = {class_key(name): place for place, name in enumerate(order)}
    if stated or any(class_key(name) in places for name in drawn if not is_background(name)):
        rows.sort(key=lambda row: places.get(class_key(row.name), len(places)))
        source = source if table else "the labels, in the order that they or the model give"
    which = "the background and those" if implied and not partial else "those"
    notes.guess(f"The classes are {which} of {source} (data.classes).")
    return LabelNames({row.name: row for row in rows}, LabelRules(named=True), source=source)


def _natural_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), class_key(name))


def name_shapes(census: Census, naming: LabelNames, settings: Settings) -> None:
    """Shapes join the classes by name."""
    shapes, stated = census.of_kind(drawn=True), census.stated_classes
    drawn, rows = shapes.totals("index"), list(naming.rows.values())
    names = [row.name for row in rows]
    named, renamed = naming.rules.named, settings.renames(any_text=True)
    zero = None if named or settings.partial else naming.rows.get(0)
    # Then a name that the masks lack is a new class, and not another name for one of their values.
    own = {class_key(row.name) for row in rows if row != zero and not is_ignored(row.name)}
    same_names = bool(stated) and not named and own <= {"background", *map(class_key, stated)}
    one_kind = len({class_key(str(label)) for label in drawn} - {"background"}) == 1
    for name in sorted(map(str, drawn), key=lambda name: find_class(name, [*stated, name]) or 0):
        if (index := find_class(name, names)) is not None:
            naming.rows[name] = rows[index]
        elif zero and is_background(name):
            naming.rows[name] = zero
        elif is_ignored(name) or name in renamed or same_names:
            naming.rows[name] = Row(name)
        elif named:
            naming.unknown[name] = drawn[name]
        elif one_kind and "foreground" in names:
            naming.rows[name] = rows[names.index("foreground")]
        else:
            raise UserError(
                f"{shapes.file_with(name, 'index')} calls a class {name}, but no table says which value of "
                "the masks that is. Name the masks' values in order, as in "
                f"'data.classes=[{','.join(stated) or 'background,cat,dog'}]'."
            )


def name_uncovered(census: Census, naming: LabelNames, model: DataSpec | None, notes: Notes) -> None:
    """What no shape or band covers is the background."""
    if model and (UNCOVERED in model.labels.table or not census.has_uncovered):
        return
    background = naming.background(model)
    if background is None and any(mask.bands for mask in census.masks) and census.has_uncovered and not model:
        naming.rows = {UNCOVERED: Row("background"), **naming.rows}
        return
    if background is None:
        background = model.classes[0] if model else naming.first().name
        shapes = census.of_kind(drawn=True).totals("index")
        drawn = {row.name for label, row in naming.rows.items() if label in shapes}
        # A class that is outlined where it occurs is not what lies between the outlines.
        if background in drawn or (model and model.partial):
            background = IGNORED
        if any(mask.objects and UNCOVERED in mask.labels for mask in census.masks):
            what = "ignored" if background == IGNORED else background
            notes.guess(f"No class is called background, so what no shape covers is {what}.")
    naming.rows[UNCOVERED] = Row(background)


def ignore_slivers(census: Census, naming: LabelNames, table: ClassTable | None, notes: Notes) -> None:
    """Outlines of everything in sight leave gaps between neighbours, which are no class."""
    drawn = census.totals("index")
    gaps, names = 1 - drawn.total() / census.pixels, [*map(str, drawn), *census.stated_classes]
    names += [row.name for row in table.rows] if table else []
    if 0 < gaps < _MAX_GAPS and len(drawn) > 2 and not any(map(is_background, names)):
        del naming.rows["background"]
        naming.rows[UNCOVERED] = Row(IGNORED)
        notes.guess(
            f"The {gaps:.1%} that no shape covers is ignored. If it is background, set data.partial=false."
        )
