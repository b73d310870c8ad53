"""Gives every label in the masks a name, from the class table or for want of one."""

from collections import Counter
from dataclasses import dataclass, field, replace

from segcli.data.classes import table_fitting
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import RIM, STRAY_SHARE
from segcli.data.classes.names import background_of
from segcli.data.classes.object_numbers import are_numbered
from segcli.data.classes.settings import IGNORED, Settings, as_label, is_name, value_range
from segcli.data.classes.strokes import table_of_strokes
from segcli.data.classes.table_fitting import label_order, void_labels
from segcli.data.classes.tables import UNNAMED_BACKGROUND, ClassTable, Row, is_background, is_ignored
from segcli.data.notes import Notes
from segcli.data.spec import DataSpec, Label, LabelRules, brightness, color_label, label_color
from segcli.errors import UserError
from segcli.wording import counted, some


@dataclass
class LabelNames:
    """What each label is called, before the user's merging. The order is that of the classes."""

    rows: dict[Label, Row]
    rules: LabelRules
    """How the files are read, as far as that is known."""
    unknown: Counter[Label] = field(default_factory=Counter)
    source: str = ""
    objects: str | None = None
    """The class of every other value, where the values number objects."""

    def first(self) -> Row:
        return self.rows.get(0) or next(iter(self.rows.values()), Row(IGNORED))

    def background(self, model: DataSpec | None = None) -> str | None:
        if model is not None:
            return None if (index := background_of(model)) is None else model.classes[index]
        unnamed = self.first().name if self.rules.numbered or not self.rules.named else None
        return next((row.name for row in self.rows.values() if is_background(row.name)), unnamed)


def name_values(census: Census, table: ClassTable | None, settings: Settings, notes: Notes) -> LabelNames:
    if table and table.tentative and {n for n in table.names if is_name(as_label(n))} <= {UNNAMED_BACKGROUND}:
        table = None  # It came with the predictions of a model whose classes have no names.
    if table is None and (bands := max(mask.bands for mask in census.masks)):
        table = ClassTable(tuple(Row(f"band {band + 1}", band) for band in range(bands)), "the masks' bands")
    numbered = _are_objects(census, table, settings, notes)
    if numbered and not settings.moves_values:
        return _name_objects(census, table, settings, notes)
    if table and settings.partial:
        table = table_of_strokes(table, census, settings, notes)
    modes = census.palette_modes(settings.config)
    soft_mode = "color" if "color" in modes else "index"
    threshold = _threshold(census, soft_mode, table, settings, notes)
    if threshold is None and not settings.rules and (same := _same_values(census, table, settings, notes)):
        modes, settings = ["index"], replace(settings, rules=tuple((str(a), str(b)) for a, b in same.items()))
    found = {mode: census.totals(mode) for mode in modes}
    if threshold is not None:
        bright = sum(count for label, count in found[soft_mode].items() if brightness(label) >= threshold)
        found = {soft_mode: Counter({0: census.totals(soft_mode).total() - bright, 255: bright})}
    totals = {mode: table_fitting.translated(counts, settings) for mode, counts in found.items()}
    naming = _by_table(table, totals, settings, notes) if table else None
    naming = naming or _by_sorting(census, table, totals, settings, notes)
    palette, numbered = naming.rules.palette, numbered and threshold is None and 0 in naming.rows
    is_open = not (settings.rules or settings.partial) and (table is None or len(table.rows) <= 2)
    if census.has_palettes:
        how = "index" if palette == "index" else "colour"
        notes.guess(f"Palette masks are read by {how} (data.palette).")
    elif naming.rows.get(255) == Row(IGNORED) and is_open:
        _doubt_255(census, totals[palette], notes)
    rules = replace(naming.rules, threshold=threshold, numbered=numbered)
    return replace(naming, rows=_before_remap(naming.rows, found[palette], settings), rules=rules)


def _before_remap(named: dict[Label, Row], labels: Counter[Label], settings: Settings) -> dict[Label, Row]:
    """Names go to the labels that the user's rules give. This leads the files' own labels to them."""
    moved = {label: to for label in (*named, *labels) if (to := settings.translate(label)) is not None}
    rows = {}
    for label, row in named.items():
        if label not in moved:
            rows[label] = row
        rows.update({source: row for source, target in moved.items() if target == label})
    for source in sorted(moved, key=label_order):
        if is_name(target := moved[source]):
            rows[source] = next((row for row in named.values() if row.name == target), Row(str(target)))
    return rows


def _are_objects(census: Census, table: ClassTable | None, settings: Settings, notes: Notes) -> bool:
    """The values may number objects, unless a table or the user's rules give each a class."""
    merges = bool(settings.rest) or any(value_range(source) for source, _ in settings.rules)
    if settings.moves_values and not merges:
        return False
    if table and not _names_one_kind(table):
        # A table that was found by chance yields if it does not fit.
        misfit = table_fitting.best_fit(table, {"index": census.totals("index")}, settings)[2]
        if not table.tentative or misfit < STRAY_SHARE:
            return False
    return are_numbered(census, settings.config, None if merges else notes)


def _names_one_kind(table: ClassTable) -> bool:
    """Of two names in a file, the first may be another kind of object."""
    kinds = [name for name in table.names if not is_background(name)]
    return len(kinds) < 2 or (len(table.names) == 2 and table.source == "data.classes")


def _name_objects(census: Census, table: ClassTable | None, settings: Settings, notes: Notes) -> LabelNames:
    listed = table.names if table and _names_one_kind(table) else []
    *others, objects = sorted(listed, key=is_background, reverse=True) or ["foreground"]
    background, labels = next(iter(others), "background"), set(census.totals("index"))
    objects = "foreground" if is_background(objects) else objects
    void = void_labels(labels, indexed=False) if settings.auto_ignore else set()
    rows: dict[Label, Row] = {0: Row(background), 1: Row(objects), **_void_rows(void, notes)}
    rows |= {label: Row(IGNORED) for label in labels if settings.translate(label) == IGNORED}
    rim = f" The {RIM} pixels around each are background, and the rest is unknown." * settings.partial
    notes.guess(
        f"The masks' values number objects, so the classes are {background} and {objects}.{rim} "
        "If each value is a class, set data.class_from=values."
    )
    return LabelNames(rows, LabelRules(named=bool(listed), numbered=True), objects=objects)


def _threshold(
    census: Census, palette: str, table: ClassTable | None, settings: Settings, notes: Notes
) -> int | None:
    if (setting := str(settings.config.threshold).lower()) != "auto":
        return int(setting) if setting.isdigit() else None
    cut, labels = census.soft_cut(palette), census.totals(palette)
    jpeg = "" if settings.rules else next(iter(census.where(lambda mask: mask.lossy).files), "")
    if jpeg and cut is None and sum(isinstance(label, str) for label in labels) > 64:
        raise UserError(
            f"{jpeg}: a JPEG mask of several colours, which compression has blurred into hundreds. Export "
            "the masks again from the labelling tool, as PNG. Converting these files does not restore them."
        )
    if cut is not None and not settings.partial and (not table or table.tentative or len(table.names) <= 2):
        notes.guess(
            "The masks have two classes with edges blurred by JPEG or anti-aliasing. They are cut at the "
            f"middle: levels from {cut} up are foreground (data.threshold)."
        )
        return cut
    if jpeg and not table and len(labels) > 8:
        raise UserError(
            f"{jpeg}: a JPEG mask that does not look like two classes, and whose values compression has "
            "blurred. Export the masks as PNG, cut them in two with data.threshold, or give ranges such as "
            "data.remap=0-63:0,64-191:1,192-:2."
        )
    if jpeg and not table and len(labels) > 2:
        notes.doubt(
            f"{jpeg}: a JPEG mask, so some of its {len(labels)} values may come from compression.",
            {"if all but 0 is one class": "data.threshold=1", "if each is a class": "data.threshold=none"},
        )
    return None


def _same_values(
    census: Census, table: ClassTable | None, settings: Settings, notes: Notes
) -> dict[Label, int]:
    """Some masks may hold class indices, as predictions do, where others hold greys such as 255."""
    if not census.has_palettes:
        whites = census.where(lambda mask: 255 in mask.labels).masks
        is_binary = census.totals("index").keys() == {0, 1, 255} and (not table or len(table.rows) <= 2)
        return {255: 1} if is_binary and settings.auto_ignore and all(m.one_bit for m in whites) else {}
    indices, shown = set(census.palette_colors()), set(census.palette_colors().values())
    greys = set(census.where(lambda mask: mask.colors is None).totals("index"))
    if settings.config.palette != "auto" or indices <= greys or indices & greys != {0} or shown <= greys:
        return {}
    if not all(isinstance(label, int) for label in greys) or not indices <= set(range(len(greys))):
        return {}
    same = {grey: index for index, grey in enumerate(sorted(greys)) if grey != index}
    if same.keys() & set(range(len(greys))):
        return {}
    pairs = some(f"{index} is {grey}" for grey, index in same.items())
    notes.guess(f"Palette masks number the classes that others hold as greys: {pairs} (data.remap).")
    return same


def _doubt_255(census: Census, totals: Counter[Label], notes: Notes) -> None:
    """Beside class indices 255 is void by convention, but it may be the foreground of other masks."""
    others = [label for label in totals if label not in (0, 255)]
    pixels = sum(totals[label] for label in others)
    if others == [1] and not any({1, 255} <= set(mask.labels) for mask in census.masks):
        sign, answer = "and no mask holds both", "data.remap=255:1"
    elif others and pixels < min(totals[255] / 100, STRAY_SHARE * totals.total()):
        sign, answer = f"on only {counted(pixels, 'pixel')}", "data.threshold=128"
    else:
        return
    notes.doubt(
        f"{census.file_with(255, 'index')} holds 255, but {census.file_with(others[0], 'index')} holds "
        f"{others[0]}, {sign}.",
        {"if 255 is the foreground": answer, "if it is unlabelled": "data.ignore=255"},
    )


def _by_table(
    table: ClassTable, totals: dict[str, Counter[Label]], settings: Settings, notes: Notes
) -> LabelNames | None:
    palette, fit, share = table_fitting.best_fit(table, totals, settings)
    counts = totals[palette]
    occurs = any(label in counts and not is_ignored(row.name) for label, row in fit.rows.items())
    foreign = not occurs and not all(isinstance(label, int) for label in counts)
    if share >= STRAY_SHARE and settings.config.classes == "auto" and (foreign or table.tentative):
        notes.guess(
            f"{table.source} is not used for class names: its classes do not fit the masks. "
            "Give the right table with data.classes."
        )
        return None
    void, unknown = table_fitting.strays_of(fit, counts, settings)
    notes.guess(f"The classes are those of {table.source}, {fit.how} (data.classes).")
    if fit.how == table_fitting.AFTER_BACKGROUND:
        other, last = "If it is unlabelled, set data.ignore=0.", len(table.rows)
        if not table.has_values and not table.has_colors:
            other = f"If the names start at 0 and {last} is unlabelled, set data.ignore={last}."
        notes.guess(
            f"{table.source} names no class for 0, which is read as the background. {other} "
            "If the masks are strokes, set data.partial=true."
        )
    rows = {**fit.rows, **_void_rows(void, notes)}
    lacking = Counter({label: counts[label] for label in unknown})
    return LabelNames(rows, LabelRules(palette=palette, named=True), lacking, table.source)


def _by_sorting(
    census: Census,
    unfit: ClassTable | None,
    totals: dict[str, Counter[Label]],
    settings: Settings,
    notes: Notes,
) -> LabelNames:
    """Without a table, each label is a class. A table that does not fit may still know the void colour."""
    palette, counts = next(iter(totals.items()))
    shown = census.palette_colors() if palette == "index" else {}
    indexed = any(index != color for index, color in shown.items())
    specks = _specks(census, palette, counts, indexed) if settings.rest is None else set()
    unknown = Counter({label: counts[label] for label in specks})
    counts = counts - unknown if specks else counts
    void: set[Label] = set()
    if settings.auto_ignore:
        void = void_labels(set(counts), indexed)
        void_rows = [row for row in unfit.rows if is_ignored(row.name)] if unfit else []
        void |= counts.keys() & {color_label(row.color) for row in void_rows if row.color}
    in_color = not all(isinstance(label, int) for label in counts)
    blended = census.blended_colors(palette) & counts.keys() if in_color and settings.rest is None else set()
    if blended:
        notes.guess(
            f"Ignored as blends along edges: {counted(len(blended), 'colour')} that never fill an area, "
            f"as in {census.file_with(min(blended, key=str), palette)}. data.classes can list the real ones."
        )
    labels = sorted(counts.keys() - void - blended, key=label_order)
    names = [str(label) for label in labels]
    if labels[:1] == [0] and (len(labels) <= 2 or settings.rest):
        names[0] = "background"
        if len(labels) == 2:
            names[1] = "foreground"
    colors = [shown.get(label, label) for label in labels]
    has_hues = not all(isinstance(color, int) for color in colors)
    rows = {
        label: Row(name, color=label_color(color) if has_hues else None)
        for label, name, color in zip(labels, names, colors, strict=True)
    }
    if settings.rest is None:
        notes.guess(
            f"There is no class table, so the {'colours' if in_color else 'values'} {some(labels, 12)} "
            "are the classes (data.classes)."
        )
    if specks:
        strays = sorted(specks, key=label_order)
        notes.warnings.append(
            f"Ignored as stray: {counted(unknown.total(), 'pixel')} labelled {some(strays, 8)}, as in "
            f"{census.file_with(strays[0], palette)}. If they are classes, list all with data.classes."
        )
    rows |= _void_rows(void, notes) | dict.fromkeys(sorted(blended | specks, key=label_order), Row(IGNORED))
    return LabelNames(rows, LabelRules(palette=palette))


def _specks(census: Census, palette: str, counts: Counter[Label], indexed: bool) -> set[Label]:
    """Stray labels, as long as two classes remain without them."""
    specks = census.specks(palette) & counts.keys()
    rest = counts.keys() - specks
    # Among hundreds of object numbers, a small one is no stray.
    if not 2 <= len(rest) <= 40 or sum(counts[label] for label in specks) >= STRAY_SHARE * counts.total():
        return set()
    # Whether 255 is then the foreground or unlabelled is for the user to say.
    return set() if rest == {0, 255} and 255 in void_labels(set(counts), indexed) else specks


def _void_rows(void: set[Label], notes: Notes) -> dict[Label, Row]:
    if void:
        notes.guess(f"Pixels labelled {some(sorted(void, key=label_order))} are ignored (data.ignore).")
    return dict.fromkeys(void, Row(IGNORED))
