"""A pooling layer and the upsampling that undoes it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from segcli import ops


def trim(x: Tensor, border: int) -> Tensor:
    return x[..., border:-border, border:-border] if border else x


@dataclass(frozen=True)
class Switches:
    """What a decoder stage needs from its encoder stage. It lives for one forward call."""

    argmax: Tensor | None  # None after average pooling
    size: tuple[int, int]  # before pooling
    kept: Tensor | None

    def features(self) -> Tensor | None:
        """The map before pooling, if it was kept for encoder addition."""
        return self.kept

    def trimmed(self, cells: int, stride: int) -> "Switches":
        """Drop `cells` pooled cells on each side, which unpadded convolutions have used up."""
        if not cells:
            return self
        border, features = cells * stride, self.features()
        return Switches(
            None if self.argmax is None else trim(self.argmax, cells),
            (self.size[0] - 2 * border, self.size[1] - 2 * border),
            None if features is None else trim(features, border),
        )


@dataclass(frozen=True)
class Pooling:
    kind: str = "max"
    window: int = 2
    stride: int = 2
    padding: int = 0

    @property
    def tiles(self) -> bool:
        """Whether the windows cover every cell exactly once."""
        return self.window == self.stride and self.padding == 0

    @property
    def fusable(self) -> bool:
        """Whether the convolution kernels can do this pooling and unpooling themselves."""
        return self == Pooling("max", 2, 2, 0)

    def down(self, x: Tensor, keep_features: bool = False, tolerance: float = 0.0) -> tuple[Tensor, Switches]:
        argmax = None
        if self.kind == "max":
            y, argmax = ops.max_pool(
                x, self.window, self.stride, self.padding, ceil_mode=True, tolerance=tolerance
            )
        else:
            y = ops.avg_pool(x, self.window, self.stride, self.padding, ceil_mode=True)
        return y, Switches(argmax, (x.shape[2], x.shape[3]), x if keep_features else None)

    def up(self, y: Tensor, switches: Switches) -> Tensor:
        height, width = switches.size
        if switches.argmax is not None:
            x = ops.unpool(y, switches.argmax, switches.size, self.window, self.stride, self.padding)
        elif self.tiles:
            # Scaling and then cutting keeps odd sizes aligned with the windows.
            x = F.interpolate(y, scale_factor=self.stride, mode="bilinear")[..., :height, :width]
        else:
            x = F.interpolate(y, size=(height, width), mode="bilinear")
        features = switches.features()
        return x if features is None else x + features
