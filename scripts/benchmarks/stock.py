"""The baselines: the same networks as anyone would write them, from stock modules and functions only."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.models.zoo.resnet18 import PyramidSegNet


def _layers(block: Any) -> nn.Sequential:
    layers = nn.Sequential()
    for conv, norm in zip(block.convs, block.norms, strict=True):
        layers.extend([conv, norm, *([nn.ReLU(inplace=True)] if block.relu else [])])
    return layers


def _pool(x: Tensor) -> tuple[Tensor, Tensor]:
    return F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)


class _Stock(nn.Module):
    def __init__(self, model: Any, layout: torch.memory_format) -> None:
        super().__init__()
        self.lrn, self.mean, self.std = model.normalize.lrn, model.normalize.mean, model.normalize.std
        self.layout = layout
        self.decoder = nn.ModuleList(_layers(stage.block) for stage in model.decoder)
        self.classifier = model.classifier

    def standardize(self, image: Tensor) -> Tensor:
        x = F.local_response_norm(image, 5) if self.lrn else image
        return ((x - self.mean) / self.std).contiguous(memory_format=self.layout)


class _Symmetric(_Stock):
    def __init__(self, model: Any, layout: torch.memory_format) -> None:
        super().__init__(model, layout)
        self.encoder = nn.ModuleList(_layers(stage.block) for stage in model.encoder)

    def forward(self, image: Tensor) -> Tensor:
        x, switches = self.standardize(image), []
        for stage in self.encoder:
            size = list(x.shape[2:])
            x, indices = _pool(stage(x))
            switches.append((indices, size))
        for stage in self.decoder:
            indices, size = switches.pop()
            x = stage(F.max_unpool2d(x, indices, [2, 2], output_size=size))
        return self.classifier(x)


class _Pyramid(_Stock):
    def __init__(self, model: Any, layout: torch.memory_format) -> None:
        super().__init__(model, layout)
        self.encoder, self.bottom = model.encoder, _layers(model.bottom)
        self.laterals = nn.ModuleList(_layers(stage.block) for stage in model.laterals)
        self.narrow = nn.ModuleList(map(_layers, model.narrow))

    def forward(self, image: Tensor) -> Tensor:
        maps = self.encoder(self.standardize(image))
        x = self.bottom(maps.pop())
        for lateral, narrow, stage in zip(self.laterals, self.narrow, self.decoder, strict=True):
            added = lateral(maps.pop())
            indices = _pool(added.detach())[1]
            x = stage(F.max_unpool2d(narrow(x), indices, [2, 2], output_size=list(added.shape[2:])) + added)
        return self.classifier(x)


def stock_model(model: nn.Module, layout: torch.memory_format) -> nn.Module:
    """The same function as `model`, which must have the default options. It takes over `model`'s layers."""
    stock = (_Pyramid if isinstance(model, PyramidSegNet) else _Symmetric)(model, layout)
    for module in stock.modules():
        # Back from segcli's subclasses to torch's and timm's own classes.
        module.__class__ = next(
            kind for kind in type(module).__mro__ if not kind.__module__.startswith("segcli")
        )
    return stock.to(memory_format=layout)
