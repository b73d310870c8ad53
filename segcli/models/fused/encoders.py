"""The fused forms of timm's encoders and blocks. Layers can be swapped, so each call reads them anew."""

from typing import Any

from timm import layers
from timm.models import _efficientnet_blocks, _features, resnet
from torch import Tensor, nn

from segcli.models.fused.chain import run_chain
from segcli.models.fused.rules import handles


class FeatureListNet(_features.FeatureListNet):
    def forward(self, x: Tensor) -> Any:
        if self.grad_checkpointing or self.concat or not handles(x):
            return super().forward(x)
        maps: list[Any] = []
        pending: list[nn.Module] = []
        for name, layer in self.items():
            pending.append(layer)
            if name in self.return_layers:
                x, pending = run_chain(pending, x), []
                maps.append(x[0] if isinstance(x, tuple | list) else x)
        return maps


class BasicBlock(resnet.BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        if not handles(x) or self.se is not None or self.drop_path is not None:
            return super().forward(x)
        y = run_chain([self.conv1, self.bn1, self.drop_block, self.act1, self.aa, self.conv2, self.bn2], x)
        y += x if self.downsample is None else self.downsample(x)
        return self.act2(y)


class ConvNormAct(layers.ConvNormAct):
    def fused_steps(self) -> list[Any]:
        return [self.conv, self.bn] if self.aa is None else [self.conv, self.bn, self.aa]


class ConvBnAct(_efficientnet_blocks.ConvBnAct):
    def fused_steps(self) -> list[Any] | None:
        return None if self.has_skip else [self.conv, self.bn1, self.aa]


class UniversalInvertedResidual(_efficientnet_blocks.UniversalInvertedResidual):
    def forward(self, x: Tensor) -> Tensor:
        if not handles(x):
            return super().forward(x)
        parts = self.dw_start, self.pw_exp, self.dw_mid, self.se, self.pw_proj, self.dw_end, self.layer_scale
        y = run_chain(parts, x)
        return self.drop_path(y) + x if self.has_skip else y


FORMS: dict[type, type] = {
    form.__mro__[1]: form
    for form in (FeatureListNet, BasicBlock, ConvNormAct, ConvBnAct, UniversalInvertedResidual)
}
