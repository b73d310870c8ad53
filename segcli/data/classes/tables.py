"""Class tables, whichever file they came from."""

import re
import unicodedata
from dataclasses import dataclass

from segcli.data.limits import MAX_CLASSES
from segcli.data.spec import Color
from segcli.errors import UserError

UNNAMED_BACKGROUND = "_background_"
"""What predictions call a background that has only a value."""
_IGNORED_NAMES = frozenset({"void", "unlabeled", "unlabelled", "ignore"})
_HEX = re.compile(r"(?:#|0x)([0-9a-f]{6})(?:[0-9a-f]{2})?", re.IGNORECASE)
_TRIPLE = re.compile(
    r"(?:rgba?)?[(\[]? *(\d{1,3})[ ,;]+(\d{1,3})[ ,;]+(\d{1,3})(?:[ ,;]+[\d.]+)? *[)\]]?", re.I
)


class NotATableError(UserError):
    """The file holds something else, as opposed to a table with a mistake in it."""


@dataclass(frozen=True)
class Row:
    name: str
    value: int | None = None
    color: Color | None = None


@dataclass(frozen=True)
class ClassTable:
    rows: tuple[Row, ...]
    source: str
    tentative: bool = False
    """A public set's table, taken on the strength of file names. It yields if the masks disagree."""

    def __post_init__(self) -> None:
        if not self.rows:
            raise NotATableError(f"{self.source}: names no classes. List one on each line.")
        if len({row.name for row in self.rows}) > MAX_CLASSES:
            raise UserError(f"{self.source}: lists more than the limit of {MAX_CLASSES:,} classes.")
        names: dict[int, str] = {}
        for row in self.rows:
            if row.value is not None and names.setdefault(row.value, row.name) != row.name:
                raise UserError(
                    f"{self.source}: the value {row.value} is both {names[row.value]} and {row.name}. "
                    "Keep one."
                )

    @property
    def has_values(self) -> bool:
        return any(row.value is not None for row in self.rows)

    @property
    def has_colors(self) -> bool:
        return any(row.color is not None for row in self.rows)

    @property
    def names(self) -> list[str]:
        """Without those that mean "not labelled"."""
        return [row.name for row in self.rows if not is_ignored(row.name)]

    @property
    def by_value(self) -> dict[int, Row]:
        """In the order of the values."""
        rows = {value: row for value, row in zip(self.values(), self.rows, strict=True) if value is not None}
        return dict(sorted(rows.items()))

    def values(self) -> list[int | None]:
        """The stated values, or else positions. LabelMe's leading `__ignore__` counts as -1."""
        if self.has_values:
            return [row.value for row in self.rows]
        first = -1 if self.rows[0].name == "__ignore__" else 0
        return list(range(first, first + len(self.rows)))


def clean_name(name: object) -> str:
    if not isinstance(name, str | int | float) or not str(name).strip():
        raise ValueError("a class has no name")
    return unicodedata.normalize("NFC", " ".join(str(name).split()))


def class_key(name: str) -> str:
    """The same for every spelling of a class's name."""
    key = unicodedata.normalize("NFKC", name).casefold().replace("_", " ").strip().rstrip(".,;") or name
    return "background" if key == "bg" else key


def is_ignored(name: str) -> bool:
    return class_key(name) in _IGNORED_NAMES


def is_background(name: str) -> bool:
    return class_key(name) == "background"


def parse_integer(text: object) -> int | None:
    if not isinstance(text, str | int | float):
        return None
    match = re.fullmatch(r"([-+]?[0-9]{1,18})(?:[.,]0+)?", str(text).strip().replace("\u2212", "-"))
    return int(match[1]) if match else None


def parse_color(value: object) -> Color | None:
    """`#rrggbb`, `r,g,b` in any brackets, or a list of three numbers."""
    if isinstance(value, dict):
        value = [value.get(key) for key in "rgb"]
    if isinstance(value, list | tuple):
        value = ",".join(str(parse_integer(part)) for part in value[:3]) if len(value) in (3, 4) else None
    if not isinstance(value, str):
        return None
    if match := _HEX.fullmatch(value.strip()):
        red, green, blue = bytes.fromhex(match[1])
    elif match := _TRIPLE.fullmatch(value.strip()):
        red, green, blue = map(int, match.groups())
    else:
        return None
    return (red, green, blue) if max(red, green, blue) <= 255 else None
