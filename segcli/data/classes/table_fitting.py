"""Lays a class table over the labels that the masks hold."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from segcli.data.classes.masks import STRAY_SHARE
from segcli.data.classes.public_tables import VOC_COLORS, voc_color
from segcli.data.classes.settings import IGNORED, Settings, is_name
from segcli.data.classes.tables import ClassTable, Row, is_background
from segcli.data.spec import Label, color_label, label_color

BY_VALUE = "by value"
BY_COLOR = "by colour"
BY_POSITION = "numbered from 0"
BY_VOC_COLOR = "in the colours of Pascal VOC"
BY_SORTING = "in the order of the sorted labels"
AFTER_BACKGROUND = "after a background of 0"
_WAYS = (BY_VALUE, BY_COLOR, BY_POSITION, BY_VOC_COLOR, BY_SORTING, AFTER_BACKGROUND)


class TableFit(NamedTuple):
    rows: dict[Label, Row]
    """In the order of the classes."""
    how: str


def label_order(label: Label) -> tuple[int, int, int, int]:
    """Values by size and colours by red, green and blue, with a grey being both."""
    color = label_color(label)
    return (0, *color) if color else (label, 0, 0, 0) if isinstance(label, int) else (2**63, 0, 0, 0)


def translated(totals: Counter[Label], settings: Settings) -> Counter[Label]:
    """The totals after the user's rules, without the labels that those rules settle."""
    result: Counter[Label] = Counter()
    for label, count in totals.items():
        target = settings.translate(label)
        if target is None or not is_name(target):
            result[label if target is None else target] += count
    return result


def void_labels(labels: set[Label], indexed: bool) -> set[Label]:
    """The labels that mean "not labelled" by convention. `indexed` says that the rest are class indices."""
    void: set[Label] = {label for label in labels if isinstance(label, int) and label < 0}
    values = sorted(label for label in labels - void if isinstance(label, int))
    if len(values) < len(labels - void):
        colors = {label_color(label) for label in labels - void}
        border = (224, 224, 192)
        return void | ({color_label(border)} if border in colors and colors <= VOC_COLORS else set())
    if len(values) > 2 and values[-1] in (255, 65535) and values[-2] < values[-1] - 1:
        *others, last = values
        if indexed or 4 * len(others) > others[-1]:
            void.add(last)
    return void


def _fits(table: ClassTable, labels: set[Label], explicit: bool) -> Iterator[TableFit]:
    by_value, by_color = table.by_value, dict[Label, Row]()
    for row in table.rows:
        if row.color:
            by_color.setdefault(color_label(row.color), row)
    yield TableFit(dict(by_value.items()), BY_VALUE if table.has_values else BY_POSITION)
    if by_color:
        yield TableFit(by_color, BY_COLOR)
    if not table.has_colors and not all(isinstance(label, int) for label in labels):
        in_palette = {color_label(voc_color(v)): row for v, row in by_value.items() if 0 <= v < 256}
        yield TableFit(in_palette, BY_VOC_COLOR)
    ordered = sorted(labels, key=label_order)
    listed = [row for value, row in by_value.items() if value >= 0]
    if len(listed) == 1 and len(ordered) == 2 and not is_background(listed[0].name):
        listed.insert(0, Row("background"))
    elif table.has_values or table.has_colors:
        if ordered not in ([0, 255], [0, 65535]) or table.tentative:
            return
        if not table.has_values and not is_background(listed[0].name):
            listed.sort(key=lambda row: max(row.color or (0,)))
    # A list of names can stand for 0, 128, 255 or 1, 2, 3, but 0, 1, 7 is a mask with a mistake in it.
    elif {0, 1} <= labels and not explicit:
        return
    if len(listed) == len(ordered):
        yield TableFit(dict(zip(ordered, listed, strict=True)), BY_SORTING)


def _after_background(table: ClassTable, counts: Counter[Label]) -> Iterator[TableFit]:
    """Tables often list only the objects. That is believed where 0 covers most pixels and the rest fits."""
    if 2 * counts[0] <= counts.total() or any(is_background(row.name) for row in table.rows):
        return
    ways: list[dict[Label, Row]] = [
        {color_label(row.color): row for row in table.rows if row.color},
        {row.value: row for row in table.rows if row.value is not None},
    ]
    if not table.has_values and len(table.rows) in counts and len(table.rows) > 1:
        ways.append(dict(enumerate(table.rows, 1)))
    for rows in ways:
        if 0 not in rows and rows.keys() & counts.keys():
            yield TableFit({0: Row("background"), **rows}, AFTER_BACKGROUND)


def strays_of(fit: TableFit, totals: Counter[Label], settings: Settings) -> tuple[set[Label], set[Label]]:
    """The labels that the table lacks: those that are void by convention, and the others."""
    lacking = totals.keys() - fit.rows.keys()
    void = void_labels(set(totals), fit.how != BY_COLOR) if settings.auto_ignore else set()
    if settings.auto_ignore and fit.how in (BY_VALUE, BY_POSITION) and totals.keys() - {0, 255}:
        void |= {255} if 254 not in totals and len(fit.rows) > 1 else set()
    return lacking & void, lacking - void


def best_fit(
    table: ClassTable, totals: dict[str, Counter[Label]], settings: Settings
) -> tuple[str, TableFit, float]:
    """The palette mode and the fit that fit the masks best, and the share of pixels left unknown."""
    candidates = []
    explicit = any(target == IGNORED for _, target in settings.rules)
    for palette, counts in totals.items():
        pixels = max(counts.total(), 1)
        common = {label for label, count in counts.items() if count >= STRAY_SHARE * pixels / 10}
        for labels in (set(counts), common):
            void = void_labels(labels, False) if settings.auto_ignore else set()
            for fit in (*_fits(table, labels - void, explicit), *_after_background(table, counts)):
                share = sum(counts[label] for label in strays_of(fit, counts, settings)[1]) / pixels
                # A palette's indices are always small numbers, so they fit a list of colours by chance.
                counts_rows = fit.how in (BY_POSITION, AFTER_BACKGROUND) and not table.has_values
                chance = counts_rows and table.has_colors and palette == "index" and len(totals) > 1
                misfit = max(share * (share >= STRAY_SHARE), 0.5 * chance)
                # Tiny defects are under the stray share, but a fit that drops them leaves one class.
                lone = len(counts.keys() & fit.rows.keys()) < 2
                looseness = {BY_SORTING: 1, AFTER_BACKGROUND: 2}.get(fit.how, 0)
                rank = misfit, lone, looseness, share, _WAYS.index(fit.how)
                candidates.append((rank, (palette, fit, share)))
    return min(candidates, key=lambda candidate: candidate[0])[1]
