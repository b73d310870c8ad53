"""What all models share: input normalisation and a known geometry."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from segcli import ops
from segcli.models.geometry import Geometry


class Normalize(nn.Module):
    """From pixel values as stored to standardised ones, with the paper's LRN in between if asked."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], pixel_max: float, lrn: bool) -> None:
        super().__init__()
        self.lrn = lrn
        self.to_8_bit = 255 / pixel_max
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(1, -1, 1, 1))

    def forward(self, image: Tensor) -> Tensor:
        if image.dim() != 4 or image.shape[1] != self.mean.shape[1]:
            raise ValueError(f"The model takes N×{self.mean.shape[1]}×H×W images, not {tuple(image.shape)}.")
        image = image.to(self.mean.dtype)
        if self.lrn:
            # The paper's alpha is meant for the range 0–255; scaling it equals scaling the pixels.
            image = ops.lrn(image, size=5, alpha=1e-4 * self.to_8_bit**2)
        return (image - self.mean) / self.std


class SegNet(nn.Module):
    """Maps N×C×H×W pixel values to logits, which lie in the image as `geometry` says."""

    geometry: Geometry

    def __init__(self, normalize: Normalize, num_classes: int) -> None:
        super().__init__()
        self.normalize = normalize
        self.in_channels = normalize.mean.shape[1]
        self.num_classes = num_classes

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """The parameters that come from the encoder's published weights, when those are used."""
        return list(self.get_submodule("encoder").parameters())
