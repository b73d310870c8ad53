"""The networks. `build` is the public way to make one."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import torch

from segcli.config.model import ModelConfig
from segcli.models.base import Normalize, SegNet
from segcli.models.fused import accelerate
from segcli.objects import flows

__all__ = ["build"]


def build(
    name: str,
    num_classes: int,
    in_channels: int = 3,
    *,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    pixel_max: float = 255.0,
    instances: bool = False,
    **options: Any,
) -> SegNet:
    """Make the model that `model=NAME` trains.

    `options` are the `model.*` settings. The model standardises its input by the per-channel `mean` and
    `std` (by default it leaves it as it is); `pixel_max` is the value of white, which LRN needs.
    With `instances`, the maps of `objects.flows` follow the classes' logits.
    """
    config = ModelConfig(name=name, **options)
    if num_classes < 1 or in_channels < 1:
        raise ValueError(
            f"num_classes and in_channels must be at least 1, not {num_classes} and {in_channels}."
        )
    mean = [0.0] * in_channels if mean is None else mean
    std = [1.0] * in_channels if std is None else std
    if not len(mean) == len(std) == in_channels:
        raise ValueError(f"mean and std need one value for each of the {in_channels} channels.")
    normalize = Normalize(mean, std, pixel_max, bool(config.lrn))
    outputs = num_classes + instances * len(flows.MAPS)
    model: SegNet = pkgutil.resolve_name(config.card.network)(config, normalize, outputs)
    if instances:
        model.num_classes, model.object_thresholds = num_classes, torch.tensor(flows.Thresholds())
    return accelerate(model)
