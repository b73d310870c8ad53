"""Builds a config from its layers: defaults, a file or a saved config, Hydra groups, then KEY=VALUE."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from segcli.config.cards import DEFAULT_MODEL_BY_PLACE, choices
from segcli.config.checks import one_of
from segcli.config.schema import Config
from segcli.config.values import GROUPS, construct, keys_of, read_settings, unknown_key
from segcli.errors import UserError
from segcli.files import expand_home, on_missing_drive

Layer = dict[str, Any]


def compose(
    overrides: Sequence[str] = (), *, file: Path | None = None, data_dir: Path | None = None
) -> Config:
    return _resolve(given_layers(overrides, file, data_dir), file)


def amend(
    config: Config, overrides: Sequence[str] = (), *, file: Path | None = None, data_dir: Path | None = None
) -> Config:
    """`config` with the user's settings laid over it."""
    return _resolve([asdict(config), *given_layers(overrides, file, data_dir)], file)


def from_saved(values: Mapping[str, Any]) -> Config:
    return construct(Config, values)


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)


def flatten(config: Config) -> dict[str, Any]:
    """The settings by their dotted keys."""
    nested = asdict(config)
    parts = {key: key.partition(".") for key in keys_of(Config)}
    return {key: nested[head][name] if name else nested[head] for key, (head, _, name) in parts.items()}


def given_layers(overrides: Sequence[str], file: Path | None, data_dir: Path | None) -> list[Layer]:
    """Weakest first: the groups and settings of the file, those of the command line, and any `data_dir`."""
    folder = None if file is None else expand_home(file).absolute().parent
    filed, filed_choices = ({}, {}) if file is None else read_settings(file)
    typed, chosen = _parse_overrides(overrides, folder)
    try:
        if file is not None and "defaults" in filed:
            # A choice on the command line takes the place of the one in the list.
            listed = {key for entry in filed["defaults"] or () if isinstance(entry, dict) for key in entry}
            replaced = {group: chosen.pop(group) for group in listed & chosen.keys()}
            filed = _compose_groups(replaced, folder, file.name)
        layers = [_compose_groups(filed_choices, folder), {k: v for k, v in filed.items() if v is not None}]
    except UserError as error:
        raise UserError(f"{error} (This is in {file}.)") from None
    layers += [_compose_groups(chosen, folder), typed]
    if data_dir is not None:
        layers.append({"data": {"root": str(data_dir)}})
    return layers


def given_value(layers: Sequence[Layer], key: str) -> Any:
    """What the strongest of `layers` says about `section.name`, unchecked, or None."""
    head, _, name = key.partition(".")
    sections = [layer.get(head) for layer in reversed(layers)]
    return next(
        (section[name] for section in sections if isinstance(section, dict) and name in section), None
    )


def leaves_encoder_open(layers: Sequence[Layer]) -> bool:
    return not any(given_value(layers, key) for key in ("model.encoder", "model.weights"))


def _resolve(layers: list[Layer], file: Path | None) -> Config:
    merged: Layer = {}
    for layer in copy.deepcopy(layers):
        for name, value in layer.items():
            section = merged.get(name)
            if not isinstance(section, dict) or not isinstance(value, dict):
                merged[name] = value
            elif "name" in section and value.get("name", section["name"]) != section["name"]:
                # One model's or loss's settings do not carry over to another.
                merged[name] = value
            else:
                section.update(value)
    model = merged.setdefault("model", {})
    for key, default in DEFAULT_MODEL_BY_PLACE.items():
        head, _, name = key.partition(".")
        if isinstance(model, dict) and isinstance(place := given_value([merged], key), str):
            # A run from Windows still opens here. Its folders are refused only when they are read.
            if not on_missing_drive(Path(place)):
                merged[head][name] = str(expand_home(place).resolve())
            model.setdefault("name", default)
    try:
        return construct(Config, merged)
    except UserError as error:
        if file is None:
            raise
        raise UserError(f"{error} (Settings came from {file} and the command line.)") from None


def _parse_overrides(overrides: Sequence[str], folder: Path | None) -> tuple[Layer, dict[str, str]]:
    """The single settings, and the choices of groups. Hydra's grammar would refuse a regex."""
    settings: Layer = {}
    chosen, keys = {}, set(keys_of(Config))
    for override in overrides:
        key, equals, text = override.lstrip("+").partition("=")
        if not equals or not key:
            hint = f" For a data folder, use --data {override}." if Path(override).is_dir() else ""
            raise UserError(f"'{override}' is not a setting. Write KEY=VALUE, such as train.epochs=10.{hint}")
        quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
        value = text[1:-1] if quoted else None if text == "null" else text
        if key in keys:
            section, _, name = key.rpartition(".")
            (settings.setdefault(section, {}) if section else settings)[name] = value
        elif key.isidentifier() and choices(key, folder):
            chosen[key] = value or text
        else:
            raise unknown_key(key, Config)
    return settings, chosen


def _compose_groups(chosen: dict[str, str], folder: Path | None, file: str | None = None) -> Layer:
    """Hydra takes a moment to load, so it is only asked where there is something to compose."""
    if not chosen and file is None:
        return {}
    from segcli.config.groups import compose_groups

    for group, choice in chosen.items():
        if group == "data" and choice not in choices(group, folder) and expand_home(choice).is_dir():
            raise UserError(f"data={choice} names a preset, not a folder. Use --data {choice}.")
        one_of(group, choice, choices(group, folder))
    if file is None:
        chosen = {group if group in GROUPS else f"+{group}": choice for group, choice in chosen.items()}
    return compose_groups(file or "segcli_groups", chosen, folder)
