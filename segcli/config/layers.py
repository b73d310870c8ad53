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
from segcli.config.values import as_typed, construct, keys_of, parse_yaml, unknown_key
from segcli.errors import UserError
from segcli.files import expand_home, on_missing_drive

GROUPS = ("model", "loss", "data", "experiment")
MAX_FILE_BYTES = 1 << 22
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
    """What the user asked for, weakest first."""
    layers: list[Layer] = []
    if file is not None:
        entries = _read(file)
        try:
            layers += _split_off_groups(entries)
        except UserError as error:
            raise UserError(f"{error} (This is in {file}.)") from None
    layers += _split_off_groups([_parse_override(override) for override in overrides])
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


def _parse_override(override: str) -> Layer:
    key, equals, text = override.partition("=")
    key = key.lstrip("+")
    if not equals or not key:
        hint = f" For a data folder, use --data {override}." if Path(override).is_dir() else ""
        raise UserError(f"'{override}' is not a setting. Write KEY=VALUE, such as train.epochs=10.{hint}")
    if key not in GROUPS and key not in set(keys_of(Config)):
        raise unknown_key(key, Config)
    quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    value = text[1:-1] if quoted else None if text == "null" else text
    section, _, name = key.partition(".")
    return {section: {name: value} if name else value}


def _split_off_groups(entries: Sequence[Layer]) -> list[Layer]:
    """Expand choices such as `model: basic`. Single settings form one layer after them, so that those win."""
    chosen: dict[str, str] = {}
    settings: Layer = {}
    for entry in entries:
        for key, value in entry.items():
            if isinstance(value, dict) and isinstance(settings.setdefault(key, {}), dict):
                settings[key].update(value)
            elif key in GROUPS:
                chosen[key] = as_typed(value)
            else:
                settings[key] = value
    return [_compose_groups(chosen), settings] if chosen else [settings]


def _compose_groups(chosen: Mapping[str, str]) -> Layer:
    import hydra
    from omegaconf import OmegaConf

    for group, choice in chosen.items():
        if group == "data" and choice not in choices(group) and expand_home(choice).is_dir():
            raise UserError(f"data={choice} names a preset, not a folder. Use --data {choice}.")
        one_of(group, choice, choices(group))
    with hydra.initialize_config_module("segcli.conf", version_base="1.3"):
        composed = hydra.compose("config", [f"{group}={choice}" for group, choice in chosen.items()])
    layer: Any = OmegaConf.to_container(composed, resolve=False)
    # A card is no setting. Its defaults only fill what every layer leaves open.
    layer.get("model", {}).pop("card", None)
    return layer


def _read(file: Path) -> list[Layer]:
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
    entries: list[Layer] = []
    for key, value in values.items():
        section, dot, name = str(key).partition(".")
        if dot and isinstance(values.get(section), dict) and name in values[section]:
            raise UserError(f"The config {file} sets {key} twice. Keep one of the two.")
        if dot or value is not None:
            entries.append({section: {name: value} if dot else value})
    return entries
