"""Stand-ins for torch's modules. They add no state, so checkpoints stay the same."""

from torch import Tensor, nn

from segcli import ops
from segcli.models.fused.chain import run_chain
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


class MaxPool2d(nn.MaxPool2d):
    """Keeps a byte for each output where torch keeps eight."""

    def forward(self, input: Tensor) -> Tensor:
        if not (handles(input) and self.kernel_size in (2, 3) and self.dilation == 1) or self.return_indices:
            return super().forward(input)
        return ops.max_pool(input, self.kernel_size, self.stride, self.padding, self.ceil_mode)[0]


class Sequential(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return run_chain(self, input) if handles(input) else super().forward(input)

    def fused_steps(self) -> list[nn.Module]:
        return list(self)
