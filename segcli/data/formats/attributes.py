"""Chooses the attribute that names a shape's class, in formats that leave that to the user."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from segcli.data.classes.tables import clean_name
from segcli.data.formats.csv_table import squeezed
from segcli.data.notes import Notes
from segcli.errors import UserError
from segcli.wording import some

CLASS_TITLES = ("classification", "class", "classname", "label", "category")
_NEVER_CLASSES = re.compile(r"(osm|uu|gu|f|object|image)?id|objecttype|islocked|colou?r|measurements|area")
_MAX_VALUES = 30


def class_attribute(
    records: Iterable[dict[str, Any]], choice: str, file: str, notes: Notes, also: Sequence[str] = ()
) -> str | None:
    """None if all shapes are of one class. A `*` among `also` takes an attribute that is the only one."""
    values: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        for key in record:
            if len(values[key]) <= _MAX_VALUES:
                values[key][class_of(record, key)] += 1
    if choice not in ("auto", "none", *values):
        raise UserError(
            f"data.class_from={choice}, but the shapes in {file} have the attributes: "
            f"{some(values, 10) or 'none'}."
        )
    if choice != "auto":
        return choice if choice in values else None
    wanted = (*CLASS_TITLES, *also, *(values if len(values) == 1 and "*" in also else ()))
    if chosen := next((key for title in wanted for key in values if squeezed(key) == squeezed(title)), None):
        notes.guess(f"The attribute `{chosen}` names each shape's class (data.class_from).")
    elif likely := [key for key, counts in values.items() if _could_be_classes(key, counts)]:
        notes.doubt(
            f"The shapes in {file} do not say which attribute names their class.",
            {f"if it is `{key}` ({some(values[key], 3)})": f"data.class_from={key}" for key in likely[:5]}
            | {"if all are one class": "data.class_from=none"},
        )
    elif values:
        notes.guess(f"All shapes in {file} are one class (data.class_from: {some(values, 10)}).")
    return chosen


def _could_be_classes(key: str, counts: Counter[str]) -> bool:
    """A few words, or a few numbers that recur."""
    is_text = any(re.search(r"[^\W\d_]{2}", value) for value in counts)
    recur = 2 * len(counts) <= counts.total() and not any("." in value for value in counts)
    return (
        1 < len(counts) <= _MAX_VALUES and (is_text or recur) and not _NEVER_CLASSES.fullmatch(squeezed(key))
    )


def class_of(record: dict[str, Any], attribute: str | None) -> str:
    value = "object" if attribute is None else record.get(attribute)
    if isinstance(value, dict):
        # QuPath's classification, or the boxes that are ticked in VIA.
        parts = value.get("names") or [key for key, ticked in value.items() if ticked is True]
        parts = parts if isinstance(parts, list) else [parts]
        value = value["name"] if isinstance(value.get("name"), str) else ": ".join(map(str, parts))
    # QuPath marks the classes that it does not measure with a star, as in Ignore*.
    return clean_name(("" if value is None else str(value)).strip().rstrip("*").strip() or "unclassified")
