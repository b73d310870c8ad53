"""Stand-ins for torch's and timm's modules. They add no state, so checkpoints stay the same."""

from torch import Tensor, nn

from segcli.models.fused.functions import Source, computed
from segcli.models.fused.layers import convolve, normalize
from segcli.models.fused.rules import fits_kernels, handles


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        return convolve(Source.of(input), self) if handles(input, self) else super().forward(input)


class BatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        return (
            computed(normalize(input, self, relu=False)) if handles(input, self) else super().forward(input)
        )


def accelerate(encoder: nn.Module) -> nn.Module:
    """Put an outside encoder's 3×3 convolutions and its batch norms on the fast path, in place."""
    for module in encoder.modules():
        if type(module) is nn.Conv2d and module.kernel_size == (3, 3) and fits_kernels(module):
            module.__class__ = Conv2d
        elif type(module) is nn.BatchNorm2d:
            module.__class__ = BatchNorm2d
    return encoder
