"""Train, measure and deploy segmentation models. Importing this package does not import torch."""

import importlib
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from segcli.prediction import Predictor

__version__ = "0.1.0"
__all__ = ["load", "models", "nn", "ops"]


def load(path: str | PathLike[str], **options: Any) -> "Predictor":
    """Open a run folder or a checkpoint for prediction: `segcli.load(path).predict(image)`."""
    from segcli.prediction import Predictor

    return Predictor.load(path, **options)


def __getattr__(name: str) -> ModuleType:
    if name in ("backends", "models", "nn", "ops"):
        return importlib.import_module(f"segcli.{name}")
    raise AttributeError(f"module 'segcli' has no attribute {name!r}")
