"""timm's two-layer residual block, fused like our own blocks."""

from typing import Any

from timm.models import resnet
from torch import Tensor, nn

from segcli.models.fused.layers import Wanted, normalize, run_layer
from segcli.models.fused.maps import Source
from segcli.models.fused.rules import handles, observed


def _is_plain(block: Any) -> bool:
    """Whether it is ResNet's original block, without attention, anti-aliasing or dropout."""
    return (
        type(block.act1) is nn.ReLU
        and type(block.drop_block) is type(block.aa) is nn.Identity
        and block.se is None
        and block.drop_path is None
    )


class BasicBlock(resnet.BasicBlock):
    def forward(self, x: Tensor) -> Tensor:
        first_norm: Any = self.bn1
        second_norm: Any = self.bn2
        skipped: list[Any] = [self.act1, self.aa, self.drop_block]
        # Asked at each call, since layers can be swapped after `accelerate`.
        if not (handles(x, first_norm, self.conv2, second_norm) and _is_plain(self)) or observed(*skipped):
            return super().forward(x)
        if handles(x, self.conv1):
            middle = run_layer(Source.of(x), self.conv1, first_norm, True, Wanted())
        else:
            middle = normalize(self.conv1(x), first_norm, True, Wanted())
        y = run_layer(Source.of(middle.map()), self.conv2, second_norm, False, Wanted(compute=True)).map().raw
        y += x if self.downsample is None else self.downsample(x)
        return self.act2(y)
