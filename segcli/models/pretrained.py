"""Published encoder weights, from the Hugging Face hub or a local file."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from segcli.config.model import ModelConfig
from segcli.errors import UserError, first_line, nearest
from segcli.files import expand_home


def create_encoder(config: ModelConfig, in_channels: int) -> Any:
    """The timm model `config.encoder`. timm adapts its first layer to other channel counts."""
    import timm

    name = str(config.encoder)
    # Only plain names: a `hf-hub:` source would let a checkpoint's config reach the network.
    if ":" in name or not timm.is_model(name):
        raise UserError(
            f"model.encoder={name} is not a timm model. Did you mean {nearest(name, timm.list_models())}?"
        )
    create = partial(timm.create_model, name, in_chans=in_channels, features_only=True)
    try:
        with torch.random.fork_rng(devices=[], enabled=bool(config.pretrained)):
            untrained = create()
    except RuntimeError as error:
        raise UserError(f"model.encoder={name} cannot serve as an encoder: {error}") from error
    if not config.pretrained:
        return untrained
    if config.weights is not None:
        return _load_file(create, untrained, expand_home(config.weights), name)
    try:
        return create(pretrained=True)
    except Exception as error:  # the hub and its HTTP client share no base class
        raise UserError(
            f"Cannot get the pretrained weights of {name}: {first_line(error)}\n"
            f"Connect to the internet, or download model.safetensors from huggingface.co/timm/{name} and "
            "pass model.weights=FILE, or train from scratch with model.pretrained=false or model=mini."
        ) from error


def _load_file(create: Callable[..., nn.Module], untrained: nn.Module, file: Path, name: str) -> nn.Module:
    if not file.is_file():
        raise UserError(f"model.weights={file} is not a file. Point it at the encoder's model.safetensors.")
    wrong = f"model.weights={file} does not hold weights of {name}"
    try:
        encoder = create(pretrained=True, pretrained_cfg_overlay={"file": str(file)})
    except Exception as error:  # nor do the file readers
        raise UserError(f"{wrong}: {first_line(error)}") from error
    # timm skips missing keys in silence. Both were drawn from one seed, so those are the equal ones.
    for (key, loaded), drawn in zip(encoder.named_parameters(), untrained.parameters(), strict=True):
        if loaded.dim() == 4 and torch.equal(loaded, drawn):
            raise UserError(f"{wrong}: it lacks {key}. Set model.encoder to the model that the file is for.")
    return encoder
