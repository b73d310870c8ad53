"""A frozen encoder's features, shared with training and kept from one round to the next."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike

from segcli import checkpoint, console, devices
from segcli.config import Config
from segcli.config.model import FASTER_MODEL
from segcli.data import DataSpec, Split
from segcli.errors import UserError
from segcli.features.cache import serve_from_cache
from segcli.models.base import SegNet
from segcli.training.features.choice import Chooser
from segcli.training.learning.learner import wants_16_bits
from segcli.training.planning import recipe


def pretrained_model(config: Config, spec: DataSpec, sizes: ArrayLike) -> SegNet:
    """The model that training on images of these sizes would start from. Only its encoder is of use."""
    config = recipe.complete(config, np.ceil(np.multiply(sizes, spec.scale)).astype(np.int64), 1)
    with torch.random.fork_rng(devices=[]):  # Weights that are not pretrained must repeat too.
        torch.default_generator.manual_seed(config.seed)
        model = checkpoint.build_model(config, spec, pretrained=True)
    if model.feature_stride is None:
        raise UserError(f"model={config.model.name} has no frozen features to learn from. Leave it out.")
    model.eval().requires_grad_(False).to(devices.pick(config.device))
    cache_features(model, config)
    return model


def better_model(model: SegNet, config: Config, split: Split, open_encoder: bool) -> SegNet:
    """The one that the labels favour, among those that can encode all of the split within `train.time`."""
    completed = recipe.complete(config, recipe.scaled_sizes(split, split.spec), 1)
    unlimited = replace(completed, model=replace(completed.model, predict_seconds=config.train.seconds or 1))
    chooser = Chooser(model, unlimited, split, model.normalize.mean.device, min_coverage=1)
    choice = chooser.choose(open_encoder, config.model.patch is None)
    console.note(f"Features: {choice.config.model.encoder} with patches of {choice.config.model.patch}")
    for reason in (line for line in choice.lines[1:] if FASTER_MODEL not in line):  # Nothing here predicts.
        console.note(f"  {reason}")
    return pretrained_model(choice.config, split.spec, split.sizes)


def cache_features(model: SegNet, config: Config) -> None:
    """Serves the features as training does, so that each finds the other's."""
    if wants_16_bits(config.train, model.normalize.mean.device):
        model.prefer_16_bits()
    serve_from_cache(model)
