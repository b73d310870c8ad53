"""Turns text from the command line, a YAML file or a checkpoint into the schema's types.

OmegaConf never sees these values. It would resolve `${...}`, and YAML's own typing would read
the class names `no` and `010` as false and 8.
"""

import dataclasses
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import yaml

from segcli.errors import UserError, nearest
from segcli.files import expand_home

T = TypeVar("T")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("", "~", "null", "Null", "NULL")
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a finite number", str: "text"}
MAX_REPEATED_CHARACTERS = 100_000
SWEEP_CALLS = ("range(", "choice(")
MAX_FILE_BYTES = 1 << 22
GROUPS = ("model", "loss", "data", "experiment")


class _MultiplyingAliases(yaml.MarkedYAMLError):
    """Aliases of aliases let a few lines stand for billions of values."""


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as text, except a plain null, and refuses a key that is given twice."""

    _repeated = 0

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        # An alias is built anew, so that it is counted at the size that later code will walk through.
        if node in self.constructed_objects:
            del self.constructed_objects[node]
            self._repeated += 1 + len(node.value)
            if self._repeated > MAX_REPEATED_CHARACTERS:
                raise _MultiplyingAliases(
                    problem=f"its aliases (*name) repeat over {MAX_REPEATED_CHARACTERS:,} characters. "
                    "Write out the values that you need",
                    problem_mark=node.start_mark,
                )
        return super().construct_object(node, deep)

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value in _NULLS else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_yaml(source: str | bytes) -> Any:
    try:
        return yaml.load(source, _TextLoader)
    except yaml.scanner.ScannerError as error:
        if "escape" in str(error.problem):
            error.problem = f"{error.problem}. Put text with backslashes, such as a path, in single quotes"
        raise


def read_settings(file: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """A YAML file's settings by section, and apart from them its choices, such as `model: basic`."""
    try:
        with expand_home(file).open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UserError(
                f"The config {file} is over {MAX_FILE_BYTES >> 20} MB. Give --config a YAML file."
            )
        values = parse_yaml(content)
    except OSError as error:
        raise UserError(
            f"Cannot read the config {file}: {error.strerror}. Give --config a YAML file."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"The config {file}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise UserError(f"The config {file} is not YAML text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise UserError(f"The config {file} holds no settings. See a run's config.yaml for the form.")
    choices = {key: as_typed(values.pop(key)) for key in GROUPS if isinstance(values.get(key), str | list)}
    settings = {key: value for key, value in values.items() if "." not in str(key)}
    for key in values.keys() - settings.keys():
        section, _, name = key.partition(".")
        given = settings[section] = settings.get(section) or {}
        if not isinstance(given, dict) or name in given:
            raise UserError(f"The config {file} sets {key} twice. Keep one of the two.")
        given[name] = values[key]
    return settings, choices


def as_typed(value: Any) -> str:
    """A setting's value as the command line takes it."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return f"[{','.join(map(_as_entry, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_as_entry(key)}: {_as_entry(item)}" for key, item in value.items()) + "}"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Settings from Python, as the command line takes them. They may be nested, as in a Hydra program."""
    if not isinstance(settings, Mapping):
        raise UserError(f"The settings are {settings!r}. Give a dict, such as {{'train.crop': 224}}.")
    overrides = []
    for key, value in settings.items():
        if isinstance(value, Mapping) and "." not in key:
            overrides += as_overrides({f"{key}.{name}": item for name, item in value.items()})
        else:
            overrides.append(f"{key}={as_typed(value)}")
    return overrides


def _as_entry(value: Any) -> str:
    needs_quotes = isinstance(value, str) and (value in _NULLS or not re.fullmatch(r"[\w.]+", value))
    return json.dumps(value, ensure_ascii=False) if needs_quotes else as_typed(value)


def keys_of(schema: type, prefix: str = "") -> Iterator[str]:
    for name, kind in get_type_hints(schema).items():
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            yield from keys_of(kind, f"{prefix}{name}.")
        else:
            yield prefix + name


def unknown_key(key: str, schema: type) -> UserError:
    keys = list(keys_of(schema))
    same_name = [known for known in keys if known.rpartition(".")[2] == key.rpartition(".")[2]]
    return UserError(f"There is no setting {key}. Did you mean {nearest(key, same_name or keys)}?")


def construct(schema: type[T], values: Mapping[str, Any], prefix: str = "", root: type | None = None) -> T:
    """An instance of the dataclass `schema`, from nested values that may still be text."""
    hints, root = get_type_hints(schema), root or schema
    arguments: dict[str, Any] = {}
    for name, value in values.items():
        key, kind = f"{prefix}{name}", hints.get(name)
        if kind is None:
            inner = f".{next(iter(value))}" if isinstance(value, Mapping) and value else ""
            raise unknown_key(key + inner, root)
        if isinstance(kind, type) and dataclasses.is_dataclass(kind):
            if not isinstance(value, Mapping):
                raise UserError(f"{key} is a section of settings, such as {next(keys_of(kind, key + '.'))}.")
            arguments[name] = construct(kind, value, f"{key}.", root)
            continue
        try:
            arguments[name] = _convert(value, kind)
        except _MultiplyingAliases as error:
            raise UserError(f"{key} is not possible: {error.problem}.") from None
        except (ValueError, OverflowError, RecursionError, yaml.YAMLError):
            shown = as_typed(value)
            several = shown.startswith(SWEEP_CALLS) or ("," in shown and shown[0] not in "[{")
            sweep = " To try several values, give them on the command line with -m." * several
            raise UserError(f"{key}={shown} is not possible: use {_describe(kind)}.{sweep}") from None
    return schema(**arguments)


def _convert(value: Any, kind: Any) -> Any:
    origin, members = get_origin(kind), get_args(kind)
    if origin is UnionType:
        # Text fits `str` whatever it says, so that is tried last.
        for member in sorted(members, key=lambda member: member is str):
            try:
                return _convert(value, member)
            except _MultiplyingAliases:
                raise
            except (ValueError, yaml.YAMLError):
                continue
    elif kind is Any:
        return _as_text(_unfold(value))
    elif kind is NoneType and value is None:
        return None
    elif origin is list and isinstance(value := _unfold(value), list | tuple):
        return [_convert(item, members[0]) for item in value]
    elif origin is dict and isinstance(value := _unfold(value), Mapping):
        return {_convert(key, members[0]): _convert(item, members[1]) for key, item in value.items()}
    elif kind in _DESCRIPTIONS and isinstance(value, str | int | float):
        return _convert_scalar(str(value), kind)
    raise ValueError(value)


def _convert_scalar(text: str, kind: type) -> Any:
    if kind is str:
        return text
    if kind is bool:
        if text.lower() in _BOOLEANS:
            return _BOOLEANS[text.lower()]
    elif kind is int and text.strip().lstrip("+-").isdigit():
        return int(text)
    elif math.isfinite(number := float(text)) and (kind is float or number.is_integer()):
        return kind(number)
    raise ValueError(text)


def _as_text(value: Any) -> Any:
    """One spelling for untyped settings, whichever layer they came from, so that equal ones compare equal."""
    if isinstance(value, Mapping):
        return {str(key): _as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_text(item) for item in value]
    return None if value is None else str(value)


def _unfold(value: Any) -> Any:
    """Read `[a,b]` and `{a: b}` from the command line."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        return parse_yaml(value)
    return value


def _describe(kind: Any) -> str:
    origin = get_origin(kind)
    if origin is UnionType:
        return " or ".join(_describe(member) for member in get_args(kind) if member is not NoneType)
    if origin is list:
        return f"a list in [ ], each entry {_describe(get_args(kind)[0])}"
    return _DESCRIPTIONS.get(kind, "a list in [ ] or a table in { }" if kind is Any else "a table in { }")
