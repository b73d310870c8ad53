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
