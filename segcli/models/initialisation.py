"""Starting weights that let a signal through the unpooling decoder, so that short runs learn much more."""

import torch
from torch import Tensor, nn

CLASSIFIER_GAIN = 3  # rare classes are first predicted once their logits have grown large enough
_RANDOM_SHARE = 0.2


@torch.no_grad()
def start_as_blur(part: nn.Module) -> None:
    """Random 3×3 filters would turn the holes that unpooling leaves into noise. A blur fills them."""
    _start_with_taps(part, [1, 1.5, 1])


@torch.no_grad()
def start_as_mixing(part: nn.Module) -> None:
    """Filters that at first only mix channels, so that colour reaches the deep layers."""
    _start_with_taps(part, [0, 1, 0])


@torch.no_grad()
def scale_filters(part: nn.Module, factor: float) -> None:
    for module in part.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.mul_(factor)


@torch.no_grad()
def set_gains(part: nn.Module, gain: float) -> None:
    for module in part.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.weight.fill_(gain)


def _start_with_taps(part: nn.Module, taps: list[float]) -> None:
    for module in part.modules():
        if isinstance(module, nn.Conv2d):
            _lay_over(module.weight, module.weight.new_tensor(taps))


def _lay_over(weight: Tensor, taps: Tensor) -> None:
    """An orthogonal mix of channels times one spatial pattern, as strong as the random filters were."""
    pattern = torch.outer(taps, taps) / taps.square().sum()
    mixing = nn.init.orthogonal_(weight.new_empty(weight.shape[:2]))
    strength = weight.flatten(1).norm(dim=1).mean() / mixing.norm(dim=1).mean()
    weight.mul_(_RANDOM_SHARE).add_(strength * mixing[..., None, None] * pattern)
