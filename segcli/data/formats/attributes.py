"""Chooses the attribute that names a shape's class, in formats that leave that to the user."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from segcli.data.classes.tables import clean_name
from segcli.data.notes import Notes
from segcli.errors import UserError
from segcli.wording import some

_USUAL = ("classification", "class", "classname", "label", "category")


def squeezed(title: str) -> str:
    """The same for ClassName, class_name and "Class name"."""
    return re.sub(r"[\W_]", "", title).lower()


def class_attribute(
    records: Iterable[dict[str, Any]], choice: str, file: str, notes: Notes, also: Sequence[str] = ()
) -> str | None:
    """None if all shapes are of one class."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if choice != "auto" and choice not in keys:
        raise UserError(
            f"data.class_from={choice}, but the shapes in {file} have the attributes: "
            f"{some(keys, 10) or 'none'}."
        )
    usual = (key for wanted in (*_USUAL, *also) for key in keys if squeezed(key) == squeezed(wanted))
    chosen = next(usual, None) if choice == "auto" else choice
    if chosen is not None:
        notes.guesses.append(f"The attribute `{chosen}` names each shape's class (data.class_from).")
    elif keys:
        notes.warnings.append(
            f"All shapes in {file} are read as one class. If an attribute names their class "
            f"({some(keys, 10)}), choose it with data.class_from."
        )
    return chosen


def class_of(record: dict[str, Any], attribute: str | None) -> str:
    value = "object" if attribute is None else record.get(attribute)
    if isinstance(value, dict):
        # QuPath's classification, or the boxes that are ticked in VIA.
        parts = value.get("names") or [key for key, ticked in value.items() if ticked is True]
        value = value["name"] if isinstance(value.get("name"), str) else ": ".join(parts)
    # QuPath marks the classes that it does not measure with a star, as in Ignore*.
    return clean_name(("" if value is None else str(value)).strip().rstrip("*") or "unclassified")
