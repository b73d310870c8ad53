"""The paper's SegNet (arXiv 1511.00561): VGG-16 with batch norm, and its mirror image."""

import torch
from torch import nn

from segcli.config.model import ModelConfig
from segcli.errors import UserError
from segcli.models.base import Normalize
from segcli.models.pretrained import create_encoder
from segcli.models.symmetric import SymmetricSegNet


class Vgg16(SymmetricSegNet):
    depths = (2, 2, 3)
    mirrored_classifier = True

    def __init__(self, config: ModelConfig, normalize: Normalize, num_classes: int) -> None:
        super().__init__(config, normalize, num_classes)
        if config.pretrained:
            _load_vgg(self.encoder, config, self.in_channels)


@torch.no_grad()
def _load_vgg(encoder: nn.Module, config: ModelConfig, in_channels: int) -> None:
    """Copy a batch-normalised VGG's convolutions into `encoder`, in order."""
    source = create_encoder(config, in_channels)
    convs, norms = (
        [m for m in source.modules() if isinstance(m, kind)] for kind in (nn.Conv2d, nn.BatchNorm2d)
    )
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
        state = norm.state_dict()
        our_norm.load_state_dict(state | {"running_mean": state["running_mean"] - conv.bias})
