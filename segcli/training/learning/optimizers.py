"""Which optimiser moves each parameter, and at what share of the rate."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from segcli.config import TrainConfig
from segcli.models.block import ConvBlock
from segcli.training.learning.muon import Muon
from segcli.training.learning.supervision import Supervised

# Muon's cost grows with the cube of the width, and beyond this would rival the step's own.
WIDEST_FOR_MUON = 256


def make_optimizers(
    network: Supervised, config: TrainConfig, pretrained: bool, fused: bool
) -> list[Optimizer]:
    """Each parameter group has a `share`, by which the rate is to be multiplied."""
    slow = network.model.pretrained_parameters() if pretrained else {}
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]

    def grouped(parameters: list[nn.Parameter]) -> list[dict[str, Any]]:
        groups: dict[tuple[float, float | None], list[nn.Parameter]] = {}
        for parameter in parameters:
            share = config.encoder_lr * slow[parameter] if parameter in slow else 1.0
            # Decaying biases and batch-norm scales only costs accuracy.
            decay = config.weight_decay if parameter.dim() > 1 else 0.0
            groups.setdefault((share, decay), []).append(parameter)
        return [
            {"params": members, "share": key[0], "weight_decay": key[1]} for key, members in groups.items()
        ]

    if config.optimizer == "sgd":
        sgd = torch.optim.SGD(grouped(trained), momentum=config.momentum, fused=fused)
        if config.momentum:
            # Fused SGD would leave these uninitialised if the loss scaler skipped the first step.
            for parameter in trained:
                sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [sgd]
    suited = network.model.tuned_by_muon() | (_narrow_filters(network) - set(slow))
    filters = suited if config.optimizer == "muon" else set()
    for_muon = [parameter for parameter in trained if parameter in filters]
    others = [parameter for parameter in trained if parameter not in filters]
    adamw = torch.optim.AdamW(grouped(others), betas=(config.momentum, 0.999), fused=fused)
    return [adamw, Muon(grouped(for_muon), config.momentum)] if for_muon else [adamw]


def _narrow_filters(network: nn.Module) -> set[nn.Parameter]:
    blocks = [module for module in network.modules() if isinstance(module, ConvBlock)]
    return {
        weight for block in blocks for weight in block.convs.parameters() if len(weight) <= WIDEST_FOR_MUON
    }
