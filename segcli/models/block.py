"""The convolution blocks that every model is made of, in plain torch. `fused` speeds them up on a CPU."""

from collections.abc import Sequence
from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from segcli.models.pooling import Pooling, Switches

# Outside training, values this close to a window's maximum count as tied. Otherwise rounding would decide
# the argmax in flat regions, and each runtime would give other masks. Batch norm keeps maps near unit size.
TIE_TOLERANCE = 1e-3


class ConvBlock(nn.Module):
    """Convolution, batch norm and ReLU, once for each step along `channels`."""

    def __init__(
        self, channels: Sequence[int], kernel: int, *, padded: bool = True, relu: bool = True
    ) -> None:
        super().__init__()
        self.relu, self.out_channels = relu, channels[-1]
        self.convs = nn.ModuleList(
            nn.Conv2d(before, after, kernel, padding=kernel // 2 if padded else 0, bias=False)
            for before, after in pairwise(channels)
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in channels[1:])
        for weight in self.convs.parameters():
            nn.init.kaiming_normal_(weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = norm(conv(x))
            if self.relu:
                x = F.relu(x, inplace=True)
        return x


class EncoderBlock(nn.Module):
    """A run of convolutions, then pooling."""

    def __init__(self, block: ConvBlock, pooling: Pooling, *, keep_features: bool) -> None:
        super().__init__()
        self.block, self.pooling, self.keep_features = block, pooling, keep_features

    @property
    def tolerance(self) -> float:
        return 0.0 if self.training else TIE_TOLERANCE

    def forward(self, x: Tensor) -> tuple[Tensor, Switches]:
        return self.pooling.down(self.block(x), self.keep_features, self.tolerance)


class DecoderBlock(nn.Module):
    """Unpooling, plus the encoder's map where it was kept, then a run of convolutions."""

    def __init__(self, block: ConvBlock, pooling: Pooling) -> None:
        super().__init__()
        self.block, self.pooling = block, pooling
        self.out_channels = block.out_channels

    def forward(self, y: Tensor, switches: Switches, head: "Classifier | None" = None) -> Tensor:
        """The last stage is given the classifier as its `head`, and returns the logits."""
        x = self.block(self.pooling.up(y, switches))
        return x if head is None else head(x)


class AddEnlarged(nn.Module):
    """Adds a map of half the size, enlarged by bilinear interpolation."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        enlarged = F.interpolate(coarse, scale_factor=2, mode="bilinear")
        return fine + enlarged.narrow(2, 0, fine.shape[2]).narrow(3, 0, fine.shape[3])


class Classifier(nn.Conv2d):
    """The last convolution, which gives a logit per class."""

    def __init__(self, channels: int, num_classes: int, kernel: int = 1) -> None:
        super().__init__(channels, num_classes, kernel, padding=kernel // 2)
