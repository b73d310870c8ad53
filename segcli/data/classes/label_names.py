"""Gives every label in the masks a name, from the class table or for want of one."""

from collections import Counter
from dataclasses import dataclass, field, replace

from segcli.config.data import DataConfig
from segcli.data.classes import table_fitting
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import RIM, STRAY_SHARE
from segcli.data.classes.names import background_of
from segcli.data.classes.object_numbers import are_numbered
from segcli.data.classes.remap_settings import IGNORED, RemapSettings, as_label, is_name, value_range
from segcli.data.classes.strokes import table_of_strokes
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


def name_values(
    census: Census, table: ClassTable | None, config: DataConfig, remap: RemapSettings, notes: Notes
) -> LabelNames:
    modes = census.palette_modes(config)
    if (
        table
        and table.tentative
        and not any(is_name(as_label(row.name)) for row in table.rows if row.name != UNNAMED_BACKGROUND)
    ):
        table = None  # It came with the predictions of a model whose classes have no names.
    if table is None and (bands := max(mask.bands for mask in census.masks)):
        table = ClassTable(tuple(Row(f"band {band + 1}", band) for band in range(bands)), "the masks' bands")
    listed = [row for row in table.rows if not is_ignored(row.name)] if table else []
    merges = bool(remap.rest) or any(value_range(source) for source, _ in remap.rules)
    in_question = (len(listed) <= 2 or (table and table.tentative)) and (merges or not remap.moves_values)
    numbered = bool(in_question) and are_numbered(census, config, None if merges or table else notes)
    if numbered and table and len(listed) > 2:  # A table that was found by chance names them, or yields.
        numbered = table_fitting.best_fit(table, {modes[0]: census.totals(modes[0])}, remap)[2] >= STRAY_SHARE
    if numbered and not remap.moves_values:
        return _name_objects(census, listed if len(listed) <= 2 else [], config, remap, notes)
    if table and config.partial:
        table = table_of_strokes(table, census, remap, notes)
    same = _indices_among_greys(census, remap, notes) if config.palette == "auto" else {}
    modes = ["index"] if same else modes
    soft_mode = "color" if "color" in modes else "index"
    threshold = _threshold(census, soft_mode, table, config, remap, notes)
    raw = {mode: census.totals(mode) for mode in modes}
    if threshold is not None:
        cut: Counter[Label] = Counter({0: 0, 255: 0})
        for label, count in raw[soft_mode].items():
            cut[255 if brightness(label) >= threshold else 0] += count
        raw = {soft_mode: cut}
        same = {}
    elif not same and _same_foreground(census, raw[next(iter(raw))], table, config, remap, notes):
        same = {255: 1}
    totals = {mode: table_fitting.translated(counts, remap) for mode, counts in raw.items()}
    for counts in totals.values():
        for source, target in same.items():
            counts[target] += counts.pop(source, 0)

    naming = _by_table(table, totals, config, remap, notes) if table else None
    if naming is None:
        naming = _by_sorting(census, table, totals, remap, notes)
    numbered = numbered and threshold is None and 0 in naming.rows
    naming.rules = replace(naming.rules, threshold=threshold, numbered=numbered)
    if not (remap.rules or census.has_palettes or config.partial) and (table is None or len(table.rows) <= 2):
        _refuse_erased_foreground(census, naming, totals[naming.rules.palette], notes)
    if census.has_palettes:
        how = "index" if naming.rules.palette == "index" else "colour"
        notes.guesses.append(f"Palette masks are read by {how} (data.palette).")
    # So far the labels are those after the user's rules. Lead the files' own labels to them.
    targets = (
        {label: remap.translate(label) for label in (*naming.rows, *raw[naming.rules.palette])}
        if remap.rules
        else {}
    )
    moved = {label: target for label, target in targets.items() if target is not None} | same
    rows = {}
    for label, row in naming.rows.items():
        if label not in moved:
            rows[label] = row
        rows.update({source: row for source, target in moved.items() if target == label})
    for source, target in sorted(moved.items(), key=lambda move: table_fitting.label_order(move[0])):
        if is_name(target):
            rows[source] = next((row for row in naming.rows.values() if row.name == target), Row(str(target)))
    naming.rows = rows
    return naming


def _name_objects(
    census: Census, listed: list[Row], config: DataConfig, remap: RemapSettings, notes: Notes
) -> LabelNames:
    """Object numbers make two classes, which a table of one or two names may name."""
    names = [
        row.name for row in sorted(listed, key=lambda row: (not is_background(row.name), row.value or 0))
    ]
    background = names[0] if len(names) == 2 else "background"
    objects = names[-1] if names and not is_background(names[-1]) else "foreground"
    labels = set(census.totals("index"))
    void = table_fitting.void_labels(labels, indexed=False) if remap.auto_ignore else set()
    rows: dict[Label, Row] = {0: Row(background), 1: Row(objects), **_void_rows(void, notes)}
    rows |= {label: Row(IGNORED) for label in labels if remap.translate(label) == IGNORED}
    rim = f" The {RIM} pixels around each are background, and the rest is unknown." * bool(config.partial)
    notes.guesses.append(
        f"The masks' values number objects, so the classes are {background} and {objects}.{rim} "
        "If each value is a class, set data.class_from=values."
    )
    return LabelNames(rows, LabelRules(named=bool(listed), numbered=True), objects=objects)


def _refuse_jpeg_colors(census: Census, palette: str, remap: RemapSettings) -> None:
    lossy = [file for file, mask in zip(census.files, census.masks, strict=True) if mask.lossy]
    if not lossy or remap.rules:
        return
    colors = [label for label in census.totals(palette) if isinstance(label, str)]
    if len(colors) > 64 and census.soft_cut(palette) is None:
        raise UserError(
            f"{lossy[0]}: a JPEG mask of several colours, which compression has blurred into hundreds. "
            "Export the masks again from the labelling tool, as PNG. "
            "Converting these files does not restore them."
        )


def _threshold(
    census: Census,
    palette: str,
    table: ClassTable | None,
    config: DataConfig,
    remap: RemapSettings,
    notes: Notes,
) -> int | None:
    setting = str(config.threshold).lower()
    if setting != "auto":
        return int(setting) if setting.isdigit() else None
    _refuse_jpeg_colors(census, palette, remap)
    if table and not table.tentative and sum(not is_ignored(row.name) for row in table.rows) > 2:
        return None
    if not config.partial and (cut := census.soft_cut(palette)) is not None:
        notes.guesses.append(
            "The masks have two classes with edges blurred by JPEG or anti-aliasing. They are cut at the "
            f"middle: levels from {cut} up are foreground (data.threshold)."
        )
        return cut
    lossy = [file for file, mask in zip(census.files, census.masks, strict=True) if mask.lossy]
    levels = len(census.totals(palette)) if lossy and not table and not remap.rules else 0
    if 2 < levels <= 8:
        notes.doubt(
            f"{lossy[0]}: a JPEG mask, so some of its {levels} values may come from compression.",
            {"if all but 0 is one class": "data.threshold=1", "if each is a class": "data.threshold=none"},
        )
    elif levels > 8:
        raise UserError(
            f"{lossy[0]}: a JPEG mask that does not look like two classes, and whose values compression has "
            "blurred. Export the masks as PNG, cut them in two with data.threshold, or give ranges such as "
            "data.remap=0-63:0,64-191:1,192-:2."
        )
    return None


def _indices_among_greys(census: Census, remap: RemapSettings, notes: Notes) -> dict[Label, Label]:
    """Predicted masks hold class indices under a palette, where the user's own hold greys such as 255."""
    indices = {label for mask in census.masks if mask.colors is not None for label in mask.labels}
    greys = {label for mask in census.masks if mask.colors is None for label in mask.labels}
    shown = set(census.palette_colors().values())
    if remap.rules or indices <= greys or indices & greys != {0} or shown <= greys:
        return {}
    if not all(isinstance(label, int) for label in greys) or not indices <= set(range(len(greys))):
        return {}
    same: dict[Label, Label] = {grey: index for index, grey in enumerate(sorted(greys)) if grey != index}
    if same.keys() & set(range(len(greys))):
        return {}
    pairs = some(f"{index} is {grey}" for grey, index in same.items())
    notes.guesses.append(
        f"Palette masks number the classes that the others hold as greys: {pairs} (data.remap)."
    )
    return same


def _same_foreground(
    census: Census,
    totals: Counter[Label],
    table: ClassTable | None,
    config: DataConfig,
    remap: RemapSettings,
    notes: Notes,
) -> bool:
    """Whether some masks mark their foreground with 1 and the others with 255."""
    if (
        totals.keys() != {0, 1, 255}
        or remap.rules
        or not remap.auto_ignore
        or (table and len(table.rows) > 2)
    ):
        return False
    if any({1, 255} <= set(mask.labels) for mask in census.masks) or census.has_palettes:
        return False
    if all(mask.one_bit for mask in census.masks if 255 in mask.labels):
        return True
    notes.problems.append(
        f"{census.file_with(1, 'index')} holds 1 and {census.file_with(255, 'index')} holds 255, but no mask "
        "holds both. If both are foreground, set data.remap=255:1; if 255 is unlabelled, set data.ignore=255."
    )
    return False


def _refuse_erased_foreground(
    census: Census, naming: LabelNames, totals: Counter[Label], notes: Notes
) -> None:
    """A few stray 1s must not turn masks of 0 and 255 into classes 0 and 1, with 255 ignored."""
    if naming.rows.get(255) != Row(IGNORED) or 255 in naming.unknown or notes.problems:
        return
    others = [label for label in totals if label not in (0, 255)]
    pixels = sum(totals[label] for label in others)
    if others and pixels < min(totals[255] / 100, STRAY_SHARE * totals.total()):
        notes.problems.append(
            f"The masks hold 0 and 255, apart from {counted(pixels, 'pixel')} of {some(others)}, as in "
            f"{census.file_with(others[0], naming.rules.palette)}. If 255 is the foreground, set "
            "data.threshold=128; if it is unlabelled, set data.ignore=255."
        )


def _by_table(
    table: ClassTable,
    totals: dict[str, Counter[Label]],
    config: DataConfig,
    remap: RemapSettings,
    notes: Notes,
) -> LabelNames | None:
    palette, fit, share = table_fitting.best_fit(table, totals, remap)
    counts = totals[palette]
    foreign = not table_fitting.describes(fit, counts) and not all(isinstance(label, int) for label in counts)
    if share >= STRAY_SHARE and config.classes == "auto" and (foreign or table.tentative):
        notes.guesses.append(
            f"{table.source} is not used for class names: its classes do not fit the masks. "
            "Give the right table with data.classes."
        )
        return None
    void, unknown = table_fitting.strays_of(fit, counts, remap)
    notes.guesses.append(f"The classes are those of {table.source}, {fit.how} (data.classes).")
    if fit.how == table_fitting.AFTER_BACKGROUND:
        other, last = "If it is unlabelled, set data.ignore=0.", len(table.rows)
        if not table.has_values and not table.has_colors:
            other = f"If the names start at 0 and {last} is unlabelled, set data.ignore={last}."
        notes.guesses.append(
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
    remap: RemapSettings,
    notes: Notes,
) -> LabelNames:
    """Without a table, each label is a class. A table that does not fit may still know the void colour."""
    palette, counts = next(iter(totals.items()))
    shown = census.palette_colors() if palette == "index" else {}
    indexed = any(index != color for index, color in shown.items())
    specks = _specks(census, palette, counts, indexed) if remap.rest is None else set()
    unknown = Counter({label: counts[label] for label in specks})
    counts = counts - unknown if specks else counts
    void: set[Label] = set()
    if remap.auto_ignore:
        void = table_fitting.void_labels(set(counts), indexed)
        void_rows = [row for row in unfit.rows if is_ignored(row.name)] if unfit else []
        void |= counts.keys() & {color_label(row.color) for row in void_rows if row.color}
    in_color = not all(isinstance(label, int) for label in counts)
    blended = census.blended_colors(palette) & counts.keys() if in_color and remap.rest is None else set()
    if blended:
        notes.guesses.append(
            f"Ignored as blends along edges: {counted(len(blended), 'colour')} that never fill an area, "
            f"as in {census.file_with(min(blended, key=str), palette)}. data.classes can list the real ones."
        )
    labels = sorted(counts.keys() - void - blended, key=table_fitting.label_order)
    names = [str(label) for label in labels]
    if labels[:1] == [0] and (len(labels) <= 2 or remap.rest):
        names[0] = "background"
        if len(labels) == 2:
            names[1] = "foreground"
    colors = [shown.get(label, label) for label in labels]
    has_hues = not all(isinstance(color, int) for color in colors)
    rows = {
        label: Row(name, color=label_color(color) if has_hues else None)
        for label, name, color in zip(labels, names, colors, strict=True)
    }
    if remap.rest is None:
        notes.guesses.append(
            f"There is no class table, so the {'colours' if in_color else 'values'} {some(labels, 12)} "
            "are the classes (data.classes)."
        )
    if specks:
        strays = sorted(specks, key=table_fitting.label_order)
        notes.warnings.append(
            f"Ignored as stray: {counted(unknown.total(), 'pixel')} labelled {some(strays, 8)}, as in "
            f"{census.file_with(strays[0], palette)}. If they are classes, list all with data.classes."
        )
    rows |= _void_rows(void, notes) | dict.fromkeys(blended | specks, Row(IGNORED))
    return LabelNames(rows, LabelRules(palette=palette))


def _specks(census: Census, palette: str, counts: Counter[Label], indexed: bool) -> set[Label]:
    """Stray labels, as long as two classes remain without them."""
    specks = census.specks(palette) & counts.keys()
    rest = counts.keys() - specks
    # Among hundreds of object numbers, a small one is no stray.
    if (
        len(rest) < 2
        or len(rest) > 40
        or sum(counts[label] for label in specks) >= STRAY_SHARE * counts.total()
    ):
        return set()
    # Whether 255 is then the foreground or unlabelled is for the user to say.
    return set() if rest == {0, 255} and 255 in table_fitting.void_labels(set(counts), indexed) else specks


def _void_rows(void: set[Label], notes: Notes) -> dict[Label, Row]:
    if void:
        notes.guesses.append(
            f"Pixels labelled {some(sorted(void, key=table_fitting.label_order))} are ignored (data.ignore)."
        )
    return dict.fromkeys(void, Row(IGNORED))
