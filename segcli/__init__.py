"""Train, measure and deploy segmentation models. Importing this package does not import torch."""

import importlib
from collections.abc import Mapping, Sequence
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

from segcli import machine
from segcli.errors import JobError, UserError

if TYPE_CHECKING:
    from segcli.api import Model

__version__ = "0.1.0"
__all__ = [
    "JobError",
    "UserError",
    "check",
    "cross_validate",
    "load",
    "models",
    "nn",
    "ops",
    "sweep",
    "train",
]

machine.shorten_spinning()


def load(path: str | PathLike[str], **options: Any) -> "Model":
    """Open a run folder, a checkpoint or an ONNX export: `segcli.load(path).predict(image)`."""
    from segcli.api import Model

    return Model.load(path, **options)


def train(
    data: str | PathLike[str] | None,
    *,
    out: str | PathLike[str] | None = None,
    time: str | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    config: str | PathLike[str] | None = None,
) -> "Model":
    """Train as `segcli train` does, and return the best model. `settings` holds what KEY=VALUE would."""
    from segcli import api

    return api.train(api.request(data, out, time, settings, resume, config))


def sweep(
    data: str | PathLike[str] | None, choices: Mapping[str, Sequence[Any]], **options: Any
) -> list[dict[str, Any]]:
    """Train every combination of `choices`, with the options of `train`, and return the runs, best first."""
    from segcli import api
    from segcli.training.planning.sweep import combinations_of, compared
    from segcli.training.series import Series

    request = api.request(data, **options)
    api.train_series(series := Series.sweep(request, combinations_of(request.overrides, choices)))
    return compared(series.finished)


def cross_validate(data: str | PathLike[str] | None, folds: int = 5, **options: Any) -> dict[str, Any]:
    """The fields of `segcli train --folds N --json`. It takes the options of `train`."""
    from segcli import api
    from segcli.training.series import Series

    api.train_series(series := Series.folds(api.request(data, **options), folds))
    return series.pool_folds()


def check(data: str | PathLike[str], settings: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The fields of `segcli check --json`. Raises UserError if nothing in the folder can be read."""
    from segcli.config import compose
    from segcli.config.values import as_overrides
    from segcli.data import inspect, summary
    from segcli.files import expand_home

    dataset, notes = inspect(compose(as_overrides(settings or {}), data_dir=expand_home(data)).data)
    if dataset is None:
        notes.raise_problems()
    return summary(dataset, notes)


def __getattr__(name: str) -> ModuleType:
    if name in ("backends", "models", "nn", "ops"):
        return importlib.import_module(f"segcli.{name}")
    raise AttributeError(f"module 'segcli' has no attribute {name!r}")
