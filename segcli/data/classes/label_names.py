"""Gives every label in the masks a name, from the class table or for want of one."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from segcli.config.data import DataConfig
from segcli.data.classes import table_fitting
from segcli.data.classes.mask_census import Census
from segcli.data.classes.masks import STRAY_SHARE, UNCOVERED
from segcli.data.classes.remap_settings import IGNORED, RemapSettings, as_label, is_name
from segcli.data.classes.strokes import table_of_strokes
from segcli.data.classes.tables import (
    UNNAMED_BACKGROUND,
    ClassTable,
    Row,
    class_key,
    is_background,
    is_ignored,
    plain,
)
from segcli.data.notes import Notes
from segcli.data.spec import Label, brightness, color_label, label_color
from segcli.errors import UserError
from segcli.wording import counted, some


@dataclass
class LabelNames:
    """What each label is called, before the user's merging. The order is that of the classes."""

    rows: dict[Label, Row]
    named: bool
    palette: str = "index"
    threshold: int | None = None
    unknown: Counter[Label] = field(default_factory=Counter)
    source: str = ""


def _natural_order(name: str) -> tuple[str, str]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(9), plain(name)), name


def name_shapes(
    census: Census, table: ClassTable | None, partial: bool, earlier: Sequence[str], notes: Notes
) -> LabelNames:
    """`earlier` are the classes of a model to fine-tune. They give the order where no table does."""
    totals = census.totals("index")
    drawn = sorted(map(str, totals), key=_natural_order)
    if table and table.tentative and not {plain(row.name) for row in table.rows} >= set(map(plain, drawn)):
        table = None
    predicted, source = census.model_classes, "the labels, sorted by name"
    if table:
        listed, source = list(table.rows), table.source
    else:
        names = [*predicted, *(name for name in drawn if plain(name) not in map(plain, predicted))]
        listed = [Row(name) for name in names]
    background = next((row for row in listed if is_background(row.name)), Row("background"))
    rows: dict[Label, Row] = {UNCOVERED: background, **{row.name: row for row in listed}}
    by_plain_name = {plain(row.name): row for row in (background, *listed)}
    # Strokes have a background only if it is drawn, and a street scene's predictions have none.
    has_background = (
        census.has_uncovered or any(map(is_background, (*drawn, *predicted))) or not (partial or predicted)
    )
    if not has_background:
        rows = {label: row for label, row in rows.items() if row != background}
    order = (
        earlier
        if earlier and not table
        else predicted or ([row.name for row in listed] if table and partial else [])
    )
    places = {class_key(name): place for place, name in enumerate(order)}
    if any(class_key(name) in places for name in drawn if not is_background(name)) or predicted:
        rows = dict(sorted(rows.items(), key=lambda item: places.get(class_key(item[1].name), len(places))))
        source = source if table else "the labels, in the model's order"
    unknown: Counter[Label] = Counter()
    for name in drawn:
        if name not in rows and (plain(name) in by_plain_name or is_ignored(name)):
            rows[name] = by_plain_name.get(plain(name), Row(name))
        elif name not in rows:
            unknown[name] = totals[name]
    if len(by_plain_name) < len({background.name, *(row.name for row in listed)}):
        alike = [row.name for row in listed if by_plain_name[plain(row.name)].name != row.name]
        notes.warnings.append(
            f"Some class names differ only in spelling ({some(alike)}). data.remap merges classes."
        )
    which = "those" if partial or not has_background else "the background and those"
    notes.guesses.append(f"The classes are {which} of {source} (data.classes).")
    return LabelNames(rows, True, unknown=unknown, source=source)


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
    naming.threshold = threshold
    if not (remap.rules or census.has_palettes or config.partial) and (table is None or len(table.rows) <= 2):
        _refuse_erased_foreground(census, naming, totals[naming.palette], notes)
    if census.has_palettes:
        how = "index" if naming.palette == "index" else "colour"
        notes.guesses.append(f"Palette masks are read by {how} (data.palette).")
    # So far the labels are those after the user's rules. Lead the files' own labels to them.
    targets = (
        {label: remap.translate(label) for label in (*naming.rows, *raw[naming.palette])}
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
        notes.warnings.append(
            f"{lossy[0]}: a JPEG mask, so some of its {levels} values may come from compression. "
            "If 0 is the background and all else one class, set data.threshold=1."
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
            f"{census.file_with(others[0], naming.palette)}. If 255 is the foreground, set "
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
        (notes.guesses if table.tentative else notes.warnings).append(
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
        notes.warnings.append(
            f"{table.source} names no class for 0, which is read as the background. {other} "
            "If the masks are strokes, set data.partial=true."
        )
    rows = {**fit.rows, **_void_rows(void, notes)}
    return LabelNames(
        rows, True, palette, unknown=Counter({label: counts[label] for label in unknown}), source=table.source
    )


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
        notes.warnings.append(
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
    return LabelNames(
        rows | _void_rows(void, notes) | dict.fromkeys(blended | specks, Row(IGNORED)), False, palette
    )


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


def report_unknown(census: Census, naming: LabelNames, notes: Notes, cure: str | None = None) -> None:
    share = sum(naming.unknown.values()) / sum(sum(mask.counts) for mask in census.masks)
    labels = [label for label, _ in sorted(naming.unknown.items(), key=lambda item: (-item[1], str(item[0])))]
    percent = f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
    found = (
        f"{census.file_with(labels[0], naming.palette)} holds the label {labels[0]}, which "
        f"{naming.source} lacks. Such labels ({some(labels, 8)}) cover {percent} of the pixels"
    )
    if share < STRAY_SHARE:
        notes.warnings.append(f"{found}, and are ignored.")
    else:
        cure = (
            cure
            or "List every label in the table, from the background on (data.classes, or "
            "data.classes=none for no table)"
        )
        notes.problems.append(
            f"{found}. {cure}, merge them (data.remap) or ignore them (data.ignore={labels[0]})."
        )
    naming.rows.update(dict.fromkeys(labels, Row(IGNORED)))
