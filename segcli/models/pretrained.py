"""Published encoder weights, from the Hugging Face hub or a local file."""

import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from segcli import hub
from segcli.config.model import ModelConfig
from segcli.errors import UserError, first_line, nearest
from segcli.files import expand_home
from segcli.startup import import_timm

# From the keys of the transformers library, in which DINOv2 is published, to timm's.
_TIMM_NAMES = {
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^layernorm": "norm",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def create_encoder(config: ModelConfig, in_channels: int) -> Any:
    """The feature pyramid of the timm model `config.encoder`. timm adapts it to other channel counts."""
    # timm would warn that the weights of ImageNet's classifier go unused.
    logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
    name = str(config.encoder)
    create = partial(_timm_model, name, in_chans=in_channels, features_only=True)
    try:
        with torch.random.fork_rng(devices=[], enabled=bool(config.pretrained)):
            untrained = create()
    except RuntimeError as error:
        raise UserError(f"model.encoder={name} cannot serve as an encoder: {error}") from error
    if not config.pretrained:
        return untrained
    return _load_file(create, untrained, _weights_file(config), name)


def create_transformer(config: ModelConfig) -> Any:
    """The timm vision transformer `config.encoder`, with DINOv2's weights in either naming."""
    name = str(config.encoder)
    vit = _timm_model(name, num_classes=0)
    if (
        type(vit) is not import_timm().models.VisionTransformer
        or vit.cls_token is None
        or vit.num_prefix_tokens != 1
        or (
            vit.no_embed_class
            or type(vit.norm_pre) is not nn.Identity
            or not isinstance(vit.norm, nn.LayerNorm)
        )
    ):
        raise UserError(
            f"model.encoder={name} is not a plain vision transformer with one class token. "
            f"Use one such as {config.card.defaults['encoder']}, or choose another model."
        )
    if not config.pretrained:
        return vit
    file = _weights_file(config)
    try:
        weights = _in_timm_names(safetensors.torch.load_file(file))
        vit.load_state_dict({key: weights[key] for key in vit.state_dict()})
    except (safetensors.SafetensorError, OSError, KeyError, RuntimeError) as error:
        cause = (
            f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[-1].strip()[:200]
        )
        raise UserError(
            f"{file} does not hold weights of {name} ({cause}). "
            "Download it again, or set model.encoder to the model that the file is for."
        ) from None
    return vit


def _in_timm_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    for pattern, replacement in _TIMM_NAMES.items():
        weights = {re.sub(pattern, replacement, key): tensor for key, tensor in weights.items()}
    for key in [key for key in weights if ".query." in key]:
        parts = [weights[key.replace("query", part)] for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = torch.cat(parts)
    return weights


def _timm_model(name: str, **options: Any) -> Any:
    timm = import_timm()
    # Only plain names: a `hf-hub:` source would let a checkpoint's config reach the network.
    if ":" in name or not timm.is_model(name):
        raise UserError(
            f"model.encoder={name} is not a timm model. Did you mean {nearest(name, timm.list_models())}?"
        )
    return timm.create_model(name, **options)


def _weights_file(config: ModelConfig) -> Path:
    if config.weights is None:
        published = import_timm().get_pretrained_cfg(name := str(config.encoder))
        return Path(hub.fetch(hub.repository(name) or (published and published.hf_hub_id) or f"timm/{name}"))
    file = expand_home(config.weights)
    if not file.is_file():
        raise UserError(f"model.weights={file} is not a file. Point it at the encoder's {hub.WEIGHTS}.")
    return file


def _load_file(create: Callable[..., nn.Module], untrained: nn.Module, file: Path, name: str) -> nn.Module:
    wrong = f"{file} does not hold weights of {name}"
    try:
        encoder = create(pretrained=True, pretrained_cfg_overlay={"file": str(file)})
    except Exception as error:  # The file readers share no base class.
        raise UserError(f"{wrong}: {first_line(error)}") from error
    # timm skips missing keys in silence. Both were drawn from one seed, so those are the equal ones.
    for (key, loaded), drawn in zip(encoder.named_parameters(), untrained.parameters(), strict=True):
        if loaded.dim() == 4 and torch.equal(loaded, drawn):
            raise UserError(f"{wrong}: it lacks {key}. Set model.encoder to the model that the file is for.")
    return encoder
