"""Checks that the settings run on themselves."""

import difflib
import math
from collections.abc import Collection

from segcli.errors import UserError


def require(holds: bool, key: str, value: object, rule: str) -> None:
    if not holds:
        raise UserError(f"{key}={value} is not possible: {rule}.")


def one_of(key: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        names = [str(choice) for choice in choices]
        alike = difflib.get_close_matches(value.lower(), names, 1, 0.5) if isinstance(value, str) else []
        hint = f" Did you mean {alike[0]}?" if alike else ""
        raise UserError(f"{key}={value} is not one of {', '.join(names)}.{hint}")


def within(key: str, value: float | None, low: float, high: float = math.inf) -> None:
    """Accept None, which stands for an automatic value, or a finite number from `low` to `high`."""
    if value is not None:
        rule = f"use {low} or more" if high == math.inf else f"use a value from {low} to {high}"
        require(low <= value <= high and value != math.inf, key, value, rule)


def positive(key: str, value: float | None) -> None:
    if value is not None:
        require(0 < value < math.inf, key, value, "use a number above 0")
