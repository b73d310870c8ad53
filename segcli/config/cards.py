"""The registry of models. Each has a file in `conf/model`, whose card says all that its module does not."""

from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any

import yaml

DEFAULT_MODEL, DEFAULT_MODEL_WITH_DATA = "mini", "resnet18"
# The settings that name a place, and the model that the first one given makes the default.
DEFAULT_MODEL_BY_PLACE = {
    "train.teacher": "mobile",
    "train.unlabelled": "dinov2",
    "data.root": DEFAULT_MODEL_WITH_DATA,
}


@dataclass(frozen=True)
class Recipe:
    """A model's part in working out the settings that the user left open."""

    lr_factor: float = 1.0  # times the optimiser's usual rate
    deep_supervision: float = 0.0
    smallest_crop: int = 224
    # The parts of a pretrained encoder that do not learn on a CPU. On a GPU, all of them learn.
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
    advice: str | None = None  # one line, for a run that got this model without asking for it


def choices(group: str) -> list[str]:
    """The names in one Hydra group."""
    files = (resources.files("segcli.conf") / group).iterdir()
    return sorted(file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml"))


@cache
def cards() -> dict[str, Card]:
    """Every model by its name. Read without Hydra, since opening a checkpoint needs them too."""
    found = {}
    for name in choices("model"):
        card = yaml.safe_load((resources.files("segcli.conf") / "model" / f"{name}.yaml").read_bytes())[
            "card"
        ]
        found[name] = Card(**card | {"recipe": Recipe(**card.get("recipe", {}))})
    return found
