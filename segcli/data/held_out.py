"""Keeps a model's validation images the same in later rounds, whatever is added, moved or renamed."""

from collections.abc import Iterable

from segcli.config.data import DataConfig
from segcli.data.spec import DataSpec

_KEY_LENGTH = 12
_SETTINGS = ("val_share", "split_seed", "groups", "fold", "folds")


def image_key(digest: str) -> str:
    return digest[:_KEY_LENGTH]


def keys_of(digests: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(map(image_key, digests))))


def split_settings(config: DataConfig) -> str:
    return " ".join(f"{key}={getattr(config, key)}" for key in _SETTINGS)


def pinned(config: DataConfig, spec: DataSpec | None, init: DataSpec | None) -> frozenset[str]:
    """The keys of the images to validate on. Empty where the settings ask for another split."""
    model = spec or (init if config.fold is None else None)
    if model is None or split_settings(config) not in (model.split_settings, split_settings(DataConfig())):
        return frozenset()
    return frozenset(model.held_out)
