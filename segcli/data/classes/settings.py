"""The settings that bear on classes, with `data.ignore`, `data.remap` and `data.colors` parsed."""

import re
from dataclasses import dataclass, replace
from typing import Any

from segcli.config.data import DataConfig
from segcli.data.classes.tables import parse_color, parse_integer
from segcli.data.spec import IGNORE, Color, DataSpec, Label, color_label, label_color
from segcli.errors import UserError

IGNORED = "ignore"
_LARGEST = 2**62


def as_label(text: str) -> Label:
    if (number := parse_integer(text)) is not None:
        return number
    color = parse_color(text)
    return color_label(color) if color else text


def is_name(label: Label) -> bool:
    return isinstance(label, str) and label_color(label) is None


def value_range(text: str) -> tuple[int, int] | None:
    """`2-5`, or `2-` for 2 and above."""
    match = re.fullmatch(r"([0-9]{1,18}) *- *([0-9]{0,18})", text)
    return (int(match[1]), int(match[2] or _LARGEST)) if match else None


def items_of(setting: Any, key: str) -> list[str]:
    if isinstance(setting, dict):
        pairs = [(name, *items_of([target], key)) for name, target in setting.items()]
        return [":".join(map(str, pair)) for pair in pairs]
    items = []
    for item in setting if isinstance(setting, list | tuple) else str(setting).strip("[]{}").split(","):
        if isinstance(item, dict):
            items += items_of(item, key)
        elif isinstance(item, list | tuple):
            if not (color := parse_color(item)):
                raise UserError(f"data.{key}: {list(item)} is not a colour. Use three numbers up to 255.")
            items.append("#" + bytes(color).hex())
        elif item is not None and str(item).strip():
            items.append(str(item).strip())
    return items


@dataclass(frozen=True)
class Settings:
    rules: tuple[tuple[str, str], ...]
    """FROM and TO as written. What data.ignore lists comes first, with the target `ignore`."""
    rest: str | None
    """The target of `*`."""
    auto_ignore: bool
    remap_text: str
    config: DataConfig
    partial: bool

    @classmethod
    def of(cls, config: DataConfig) -> "Settings":
        ignored = items_of(config.ignore, "ignore")
        listed = [item for item in ignored if item.lower() not in ("auto", "none", "null")]
        auto_ignore = bool(ignored) and not {"none", "null"} & {item.lower() for item in ignored}
        remap = [item for item in items_of(config.remap, "remap") if item.lower() != "none"]
        targets: dict[str, str] = {}
        for item in remap:
            written = "*:foreground" if item == "foreground" else item
            source, _, target = map(str.strip, written.rpartition(":"))
            if not source or not target:
                raise UserError(
                    f"data.remap: `{item}` is not FROM:TO. Write, say, data.remap=2:1,3-9:1,truck:car."
                )
            if targets.setdefault(source, target) != target:
                raise UserError(
                    f"data.remap sends {source} to both {targets[source]} and {target}. Keep one."
                )
        rest = targets.pop("*", None)
        rules = (*((item, IGNORED) for item in listed), *targets.items())
        return cls(rules, rest, auto_ignore, ",".join(remap), config, bool(config.partial))

    def ignoring(self, values: set[int]) -> "Settings":
        """With these values ignored too, unless conventions are off or a rule names them."""
        added = [(str(value), IGNORED) for value in sorted(values) if self.translate(value) is None]
        return replace(self, rules=(*self.rules, *added)) if self.auto_ignore else self

    def beyond(self, model: DataSpec) -> "Settings":
        """Without what the model's rules have built in."""
        built_in = self.remap_text == model.labels.remap
        rules = [rule for rule in self.rules if rule[1] == IGNORED or not built_in]
        if self.partial != model.partial:  # Its data.ignore counts as its own masks did.
            rules = [rule for rule in rules if model.labels.class_of(as_label(rule[0])) != IGNORE]
        return replace(self, rules=tuple(rules), rest=None if built_in else self.rest)

    @property
    def moves_values(self) -> bool:
        """Whether a rule gives a value or a colour a class."""
        return any(b != IGNORED and a not in self.renames(any_text=False) for a, b in self.rules)

    def translate(self, label: Label) -> Label | None:
        """Where a rule sends a mask's value or colour, or None if no rule names it."""
        for source, target in self.rules:
            span = value_range(source)
            if as_label(source) == label or (span and isinstance(label, int) and span[0] <= label <= span[1]):
                return as_label(target)
        return None

    def renames(self, any_text: bool) -> dict[str, str]:
        """The rules that start from a class name. With `any_text`, numbers are names too."""
        rules = reversed(self.rules)
        return {a: b for a, b in rules if any_text or (is_name(as_label(a)) and not value_range(a))}


def chosen_colors(config: DataConfig, count: int) -> tuple[Color, ...] | None:
    if config.colors is None:
        return None
    colors = [parse_color(item) for item in items_of(config.colors, "colors")]
    if None in colors or len(colors) != count:
        raise UserError(
            f"data.colors must give a colour, as #rrggbb or [r,g,b], for each of the {count} classes. "
            "data.colors=null chooses them for you."
        )
    return tuple(color for color in colors if color)
