"""The registry of models. Each has a file in `conf/model`, whose card says all that its module does not."""

from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

DEFAULT_MODEL, DEFAULT_MODEL_WITH_DATA = "mini", "dinov2"
OFFLINE_MODELS = ("dinov2", "resnet18", "mobile", "mini")  # best first; the last needs no weights
CONF = Path(str(resources.files("segcli.conf")))
# The settings that name a place, and the model that the first one given makes the default.
DEFAULT_MODEL_BY_PLACE = {
    "train.teacher": "mobile",
    "train.unlabelled": DEFAULT_MODEL_WITH_DATA,
    "data.root": DEFAULT_MODEL_WITH_DATA,
}


@dataclass(frozen=True)
class Recipe:
    """A model's part in working out the settings that the user left open."""

    lr_factor: float = 1.0  # times the optimiser's usual rate
    deep_supervision: float = 0.0
    smallest_crop: int = 224
    # The parts of a pretrained encoder that do not learn on a CPU, or for a transformer anywhere.
    frozen_in_short_runs: list[str] = field(default_factory=list)
    frozen_in_long_runs: list[str] = field(default_factory=list)
    tuned_for_other_bands: list[str] = field(default_factory=list)  # with images neither grey nor RGB
    freezing_needs_default: list[str] = field(default_factory=list)  # of these `model.*` settings


@dataclass(frozen=True)
class Card:
    network: str  # the class, a `SegNet`
    summary: str  # for `train --help`
    defaults: dict[str, Any]  # for the `model.*` settings that are left at None
    offers: list[str] = field(default_factory=list)  # any_depth, any_pooling, patch, valid_padding
    recipe: Recipe = Recipe()


def choices(group: str, folder: Path | None = None) -> list[str]:
    """The names in one Hydra group: ours, and those in the user's `folder`."""
    return sorted({file.stem for each in (CONF, folder or CONF) for file in (each / group).glob("*.yaml")})


@cache
def model_files() -> dict[str, dict[str, Any]]:
    """Read once, for Hydra too. Opening a checkpoint needs them, and should not wait for Hydra to load."""
    return {name: yaml.safe_load((CONF / "model" / f"{name}.yaml").read_bytes()) for name in choices("model")}


@cache
def cards() -> dict[str, Card]:
    """Every model by its name."""
    found = {name: file["card"] for name, file in model_files().items()}
    return {name: Card(**card | {"recipe": Recipe(**card.get("recipe", {}))}) for name, card in found.items()}
