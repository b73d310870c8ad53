"""Keeping parts of the encoder as they are, which saves their backward pass."""

from collections.abc import Sequence

from segcli.config import Config
from segcli.errors import UserError
from segcli.models.base import SegNet


def freeze(model: SegNet, config: Config) -> None:
    names, encoder = config.train.freeze or [], model.get_submodule("encoder")
    parts = dict(encoder.named_children())
    if unknown := [name for name in names if name not in parts]:
        raise UserError(
            f"train.freeze names {unknown[0]}, which is no part of this encoder. "
            f"Choose from {', '.join(parts)}, or train all of it with train.freeze=[]."
        )
    for name in names:
        parts[name].requires_grad_(False)
    order = list(parts)
    if order[-1] in names and config.model.encoder_addition and _follows_a_map(order, encoder):
        # The layers before it still learn through the map that the decoder adds.
        parts[order[-1]].register_forward_pre_hook(lambda _, inputs: inputs[0].detach())


def _follows_a_map(order: Sequence[str], encoder: object) -> bool:
    """Whether the last part's input is one of a timm encoder's feature maps."""
    return len(order) > 1 and order[-2] in getattr(encoder, "return_layers", ())
