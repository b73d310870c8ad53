"""Stand-ins for torch's modules. They add no state, so checkpoints stay the same."""

from torch import Tensor, nn

from segcli.models.fused.layers import Wanted, convolve, normalize
from segcli.models.fused.maps import Source, channels_last
from segcli.models.fused.rules import handles


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if handles(input, self):
            return convolve(Source.of(input), self)
        # Torch's result follows its input's layout, and the kernels that come next want channels last.
        return super().forward(channels_last(input) if handles(input) else input)


class BatchNorm2d(nn.BatchNorm2d):
    def forward(self, input: Tensor) -> Tensor:
        if not handles(input, self):
            return super().forward(input)
        return normalize(input, self, False, Wanted(compute=True)).map().raw


def accelerate(encoder: nn.Module) -> nn.Module:
    """Put an outside encoder's convolutions and its batch norms on the fast path, in place."""
    from timm.models import resnet  # the other models do without timm

    from segcli.models.fused import residual

    for module in encoder.modules():
        if type(module) is nn.Conv2d and module.kernel_size != (1, 1):
            module.__class__ = Conv2d
        elif type(module) is nn.BatchNorm2d:
            module.__class__ = BatchNorm2d
        elif type(module) is resnet.BasicBlock:
            module.__class__ = residual.BasicBlock
    return encoder
