"""A frozen transformer's blocks in 16-bit integers, which only AMX's bfloat16 can beat."""

from typing import Any

import torch
from timm import layers
from timm.models import vision_transformer
from torch import Tensor, nn

from segcli import backends
from segcli.backends.conv import launch as kernels
from segcli.models import vit
from segcli.models.fused.rules import handles, observed


class VitEncoder(vit.VitEncoder):
    def prefer_16_bits(self, bfloat16: bool = True) -> None:
        super().prefer_16_bits(bfloat16)
        if (bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")) or not backends.native_enabled():
            return
        blocks = (block for name in vit.STAGES for block in self.get_submodule(name).children())
        if all(map(_is_plain, blocks)) and kernels.has_transformer():
            self.cpu_precision = "int16"

    def through(self, stage: nn.Module, x: Tensor) -> Tensor:
        learns = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *stage.parameters()))
        if self.cpu_precision == "int16" and learns and vit.cpu_has_bfloat16():
            with torch.autocast("cpu", torch.bfloat16):
                return stage(x)
        if self.cpu_precision != "int16" or learns or not handles(x[None]) or observed(*stage.modules()):
            return super().through(stage, x)
        for block in stage.children():
            x = _run(block, x)
        return x


def _run(block: Any, x: Tensor) -> Tensor:
    parts = block.norm1, block.attn.qkv, block.attn.proj, block.norm2, block.mlp.fc1, block.mlp.fc2
    affines = [(part.weight, part.bias) for part in parts]
    gains = block.ls1.gamma, block.ls2.gamma
    return kernels.transformer_block(x.contiguous(), affines, gains, block.attn.num_heads, block.norm1.eps)


def _is_plain(block: Any) -> bool:
    """Whether it is DINOv2's kind of block, with nothing that the kernel leaves out."""
    if (type(block), type(getattr(block, "mlp", None))) != (vision_transformer.Block, layers.Mlp):
        return False
    width, act = block.norm1.weight.numel(), block.mlp.act
    return (
        {name for name, _ in block.named_parameters()} == _PARAMETERS
        and isinstance(block.norm1, nn.LayerNorm)
        and type(act) in (nn.GELU, layers.GELU)
        and getattr(act, "approximate", "none") == "none"
        and width % 32 == block.mlp.fc1.out_features % 32 == width // block.attn.num_heads % 4 == 0
    )


_PARAMETERS = {"ls1.gamma", "ls2.gamma"} | {
    f"{layer}.{name}"
    for layer in ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
    for name in ("weight", "bias")
}
