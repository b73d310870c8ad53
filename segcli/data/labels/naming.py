"""Lays a class table over the labels that the masks hold."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from segcli.data.labels.choices import IGNORED, Choices, is_name
from segcli.data.labels.known import VOC_INDICES
from segcli.data.labels.tables import ClassTable, Row, is_background, is_ignored
from segcli.data.masks import STRAY_SHARE
from segcli.data.spec import Label, color_label, label_color


@dataclass
class Naming:
    rows: dict[Label, Row]
    """In the order of the classes."""
    how: str
    """Completes "the classes are those of the table, ..."."""


def label_order(label: Label) -> tuple[int, int, int, int]:
    """Values by size and colours by red, green and blue, with a grey being both."""
    color = label_color(label)
    return (0, *color) if color else (label, 0, 0, 0) if isinstance(label, int) else (2**63, 0, 0, 0)


def translated(totals: Counter[Label], choices: Choices) -> Counter[Label]:
    """The totals after the user's rules, without the labels that those rules settle."""
    result: Counter[Label] = Counter()
    for label, count in totals.items():
        target = choices.translate(label) if choices.rules else None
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
        return void | ({color_label(border)} if border in colors and colors <= VOC_INDICES.keys() else set())
    if len(values) > 2 and values[-1] in (255, 65535) and values[-2] < values[-1] - 1:
        *others, last = values
        if indexed or 4 * len(others) > others[-1]:
            void.add(last)
    return void


def _namings(table: ClassTable, labels: set[Label], explicit: bool) -> Iterator[Naming]:
    by_value = sorted(
        ((value, row) for value, row in zip(table.values(), table.rows, strict=True) if value is not None),
        key=lambda entry: entry[0],
    )
    if table.has_values:
        yield Naming(dict(by_value), "by value")
    if table.has_colors:
        rows: dict[Label, Row] = {}
        for row in table.rows:
            if row.color:
                rows.setdefault(color_label(row.color), row)
        yield Naming(rows, "by colour")
    if not table.has_values:
        yield Naming(dict(by_value), "numbered from 0")
    if not table.has_colors and not all(isinstance(label, int) for label in labels):
        palette = {index: color for color, index in VOC_INDICES.items()}
        in_palette = {color_label(palette[value]): row for value, row in by_value if value in palette}
        yield Naming(in_palette, "in the colours of Pascal VOC")
    ordered = sorted(labels, key=label_order)
    listed = [row for value, row in by_value if value >= 0]
    if len(listed) == 1 and len(ordered) == 2 and not is_background(listed[0].name):
        listed.insert(0, Row("background"))
    elif table.has_values or table.has_colors:
        if ordered not in ([0, 255], [0, 65535]) or table.built_in:
            return
        if not table.has_values and not is_background(listed[0].name):
            listed.sort(key=lambda row: max(row.color or (0,)))
    # A list of names can stand for 0, 128, 255 or 1, 2, 3, but 0, 1, 7 is a mask with a mistake in it.
    elif {0, 1} <= labels and not explicit:
        return
    if len(listed) == len(ordered):
        yield Naming(dict(zip(ordered, listed, strict=True)), "in the order of the sorted labels")


def strays_of(naming: Naming, totals: Counter[Label], choices: Choices) -> tuple[set[Label], set[Label]]:
    """The labels that the table lacks: those that are void by convention, and the others."""
    lacking = totals.keys() - naming.rows.keys()
    void = void_labels(set(totals), naming.how != "by colour") if choices.auto_ignore else set()
    if choices.auto_ignore and naming.how in ("by value", "numbered from 0") and totals.keys() - {0, 255}:
        void |= {255} if 254 not in totals and len(naming.rows) > 1 else set()
    return lacking & void, lacking - void


def best_naming(
    table: ClassTable, totals: dict[str, Counter[Label]], choices: Choices
) -> tuple[str, Naming, float]:
    """The palette mode and the naming that leave the smallest share of pixels unknown, and that share."""
    candidates = []
    explicit = any(target == IGNORED for _, target in choices.rules)
    for palette, counts in totals.items():
        whole = sum(counts.values())
        plenty = {label for label, count in counts.items() if count >= STRAY_SHARE * whole / 10}
        for labels in (set(counts), plenty):
            labels = labels - (void_labels(labels, False) if choices.auto_ignore else set())
            for naming in _namings(table, labels, explicit):
                share = sum(counts[label] for label in strays_of(naming, counts, choices)[1]) / max(whole, 1)
                doubt = ("by value", "by colour", "numbered from 0", naming.how).index(naming.how)
                # A palette's indices are always small numbers, so they fit a table of colours by mere chance.
                chance = doubt == 2 and table.has_colors and palette == "index" and "color" in totals
                rank = max(share, 0.5 * chance)
                candidates.append(
                    (rank if rank >= STRAY_SHARE else 0, doubt, len(candidates), palette, naming, share)
                )
    return min(candidates)[3:]


def describes(naming: Naming, totals: Counter[Label]) -> bool:
    """Whether any class of the table occurs in the masks at all."""
    return any(label in totals and not is_ignored(row.name) for label, row in naming.rows.items())
