"""Published encoder weights, from the Hugging Face hub or a local file."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from segcli.config.model import ModelConfig
from segcli.errors import UserError, nearest


def create_encoder(config: ModelConfig, in_channels: int, **options: Any) -> Any:
    """The timm model `config.encoder`. timm adapts its first layer to other channel counts."""
    import timm

    name = str(config.encoder)
    # Only plain names: a `hf-hub:` source would let a checkpoint's config reach the network.
    if ":" in name or not timm.is_model(name):
        raise UserError(f"model.encoder={name} is not a timm model. Did you mean {nearest(name, timm.list_models())}?")
    options["in_chans"] = in_channels
    if not config.pretrained:
        try:
            return timm.create_model(name, **options)
        except RuntimeError as error:
            raise UserError(f"model.encoder={name} cannot serve as an encoder: {error}") from error
    if config.weights is not None:
        file = Path(config.weights).expanduser()
        if not file.is_file():
            raise UserError(f"model.weights={file} is not a file. Point it at the encoder's model.safetensors.")
        options["pretrained_cfg_overlay"] = {"file": str(file)}
    try:
        return timm.create_model(name, pretrained=True, **options)
    except Exception as error:  # the hub, its HTTP client and the file readers share no base class
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        if config.weights is not None:
            raise UserError(f"model.weights={config.weights} does not hold weights of {name}: {cause}") from error
        raise UserError(
            f"Cannot get the pretrained weights of {name}: {cause}\n"
            f"Connect to the internet, or download model.safetensors from huggingface.co/timm/{name} and pass "
            "model.weights=FILE, or train from scratch with model.pretrained=false or model=mini."
        ) from error


@torch.no_grad()
def load_vgg(encoder: nn.Module, config: ModelConfig, in_channels: int) -> None:
    """Copy a batch-normalised VGG's convolutions into `encoder`, in order."""
    source = create_encoder(config, in_channels, features_only=True)
    convs, norms = ([m for m in source.modules() if isinstance(m, kind)] for kind in (nn.Conv2d, nn.BatchNorm2d))
    our_convs = [module for module in encoder.modules() if isinstance(module, nn.Conv2d)]
    our_norms = [module for module in encoder.modules() if isinstance(module, nn.BatchNorm2d)]
    if [conv.weight.shape for conv in convs] != [conv.weight.shape for conv in our_convs] or not norms:
        raise UserError(
            f"The weights of {config.encoder} do not fit model=vgg16 with model.widths={config.widths}. "
            "Leave model.encoder and model.widths at their defaults, or set model.pretrained=false."
        )
    for conv, norm, our_conv, our_norm in zip(convs, norms, our_convs, our_norms, strict=True):
        our_conv.weight.copy_(conv.weight)
        # Our convolutions have no bias; batch norm absorbs it exactly.
        our_norm.load_state_dict(norm.state_dict() | {"running_mean": norm.running_mean - conv.bias})
