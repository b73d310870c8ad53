"""The baselines: the same networks as anyone would write them, from stock modules and functions only."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segcli.models.vit import VitEncoder
from segcli.models.zoo.dinov2 import Dinov2
from segcli.models.zoo.mobile import Mobile
from segcli.models.zoo.resnet18 import PyramidSegNet


def _layers(block: Any) -> nn.Sequential:
    layers = nn.Sequential()
    for conv, norm in zip(block.convs, block.norms, strict=True):
        layers.extend([conv, norm, *([nn.ReLU(inplace=True)] if block.relu else [])])
    return layers


def _pool(x: Tensor) -> tuple[Tensor, Tensor]:
    return F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)


def _unpool_onto(added: Tensor, x: Tensor) -> Tensor:
    return F.max_unpool2d(x, _pool(added.detach())[1], [2, 2], output_size=list(added.shape[2:])) + added


class Features(nn.Module):
    """What `dinov2` computes once for each image. Its blocks are timm's, so it is its own stock form."""

    def __init__(self, model: Any, layout: torch.memory_format = torch.contiguous_format) -> None:
        super().__init__()
        self.encoder, self.layout = model.encoder, layout

    def forward(self, image: Tensor) -> Tensor:
        return self.encoder((image / 128 - 1).contiguous(memory_format=self.layout))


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
            x = stage(_unpool_onto(lateral(maps.pop()), narrow(x)))
        return self.classifier(x)


class _Mobile(_Pyramid):
    def __init__(self, model: Any, layout: torch.memory_format) -> None:
        super().__init__(model, layout)
        self.joins, self.context = (
            nn.ModuleList(map(_layers, part)) for part in (model.joins, model.context)
        )
        self.coarse_classifier = model.coarse_classifiers[0]

    def forward(self, image: Tensor) -> Tensor:
        maps = [self.standardize(image)]
        for stage in self.encoder:
            maps.append(stage(maps[-1]))
        x = self.bottom(maps.pop())
        for join, context in zip(self.joins, self.context, strict=True):
            x = context(join(maps.pop()) + F.interpolate(x, scale_factor=2, mode="bilinear"))
        coarse = F.interpolate(self.coarse_classifier(x), scale_factor=2, mode="bilinear")
        x = self.decoder[0](_unpool_onto(self.laterals[0](maps.pop()), self.narrow[0](x)))
        return self.classifier(x) + coarse


class _Dinov2(_Stock):
    """The decoder and the detail path, on features that are given."""

    def __init__(self, model: Any, layout: torch.memory_format) -> None:
        super().__init__(model, layout)
        self.stem, self.standardise, self.heads = model.stem, model.standardise, model.coarse_classifiers
        self.reduce, self.bottom, self.quarters = map(_layers, (model.reduce, model.bottom, model.quarters))
        self.detail = nn.ModuleList(_layers(stage.block) for stage in model.detail)
        self.narrow = nn.ModuleList(map(_layers, model.narrow))

    def forward(self, image: Tensor, features: Tensor) -> Tensor:
        x, switches = self.stem(self.standardize(image)), []
        for stage in self.detail:
            x, indices = _pool(kept := stage(x))
            switches.append((indices, kept))
        reduced = self.reduce(self.standardise(features))
        x = self.bottom(torch.cat([reduced, x], 1))
        logits, heads = self.heads[0](x), [*self.heads[1:], self.classifier]
        for narrow, stage, head in zip(self.narrow, self.decoder, heads, strict=True):
            indices, kept = switches.pop()
            x = stage(F.max_unpool2d(narrow(x), indices, [2, 2], output_size=list(kept.shape[2:])) + kept)
            if stage is self.decoder[0]:
                x = x + F.pixel_shuffle(self.quarters(reduced), 2)
            logits = head(x) + F.interpolate(logits, scale_factor=2, mode="bilinear")
        return logits


def stock_model(model: nn.Module, layout: torch.memory_format) -> nn.Module:
    """The same function as `model`, which must have the default options. It takes over `model`'s layers."""
    forms: dict[type, type] = {PyramidSegNet: _Pyramid, Mobile: _Mobile, Dinov2: _Dinov2, Features: Features}
    stock = forms.get(type(model), _Symmetric)(model, layout)
    for module in stock.modules():
        # Back from segcli's subclasses to torch's and timm's own classes.
        kind = next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("segcli"))
        if kind is not nn.Module:
            module.__class__ = kind
    if isinstance(stock, Features):
        # Anyone can turn on autocast, so the baseline has bfloat16 wherever the processor does.
        stock.encoder.__class__ = VitEncoder
        stock.encoder.prefer_16_bits()
    return stock.to(memory_format=layout)
