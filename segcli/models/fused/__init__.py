"""The CPU fast path: the same functions as the plain modules, on the kernels of `backends.conv`."""

import sys
from typing import TypeVar

from torch import nn

from segcli import console
from segcli.models import block, vit
from segcli.models.fused import blocks, modules, rules

__all__ = ["accelerate"]

M = TypeVar("M", bound=nn.Module)


def accelerate(model: M) -> M:
    """Give each layer its fused form, in place. Those add no state, so checkpoints stay the same."""
    if missing := rules.missing_torch_name():
        console.warn(f"This torch lacks {missing}, so convolutions run on plain torch, which is slower.")
        return model
    forms: dict[type, type] = {
        block.ConvBlock: blocks.ConvBlock,
        block.EncoderBlock: blocks.EncoderBlock,
        block.DecoderBlock: blocks.DecoderBlock,
        block.Classifier: blocks.Classifier,
        block.AddEnlarged: blocks.AddEnlarged,
        nn.Conv2d: modules.Conv2d,
        nn.BatchNorm2d: modules.BatchNorm2d,
        nn.MaxPool2d: modules.MaxPool2d,
        nn.Sequential: modules.Sequential,
    }
    if "timm" in sys.modules:  # It takes seconds to import, and some models do without it.
        from segcli.models.fused import encoders, transformer

        forms |= encoders.FORMS | {vit.VitEncoder: transformer.VitEncoder}
    _replace(model, forms)
    return model


def _replace(module: nn.Module, forms: dict[type, type]) -> None:
    module.__class__ = forms.get(type(module), type(module))
    if not isinstance(module, block.ConvBlock):  # which runs its layers itself
        for child in module.children():
            _replace(child, forms)
