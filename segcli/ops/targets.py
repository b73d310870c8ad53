"""Cropping and resampling a target to the size of a network's output."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor

from segcli.backends.interface import Sampling
from segcli.backends.reference import pick_labels

Ratio = int | float | Fraction

# A ratio crosses the op boundary as a float, from which any such fraction comes back exactly.
_LARGEST_DENOMINATOR = 10**6


def adjust_target(target: Tensor, size: Sequence[int], ratio: Ratio = 1) -> Tensor:
    """The labels that the losses use for an output of `size` (H, W), picked and never blended.

    `ratio` is output pixels per target pixel. What is left over is cropped evenly on both sides.
    """
    if len(size) != 2 or target.dim() < 2:
        raise ValueError(f"target must end in H×W and size must be (H, W), not {target.shape} and {size}")
    return _adjust_target(target, size, as_float(ratio))


def as_float(ratio: Ratio) -> float:
    return ratio.numerator / ratio.denominator if isinstance(ratio, Fraction) else float(ratio)


@functools.lru_cache(maxsize=256)
def sampling(target_size: tuple[int, ...], size: tuple[int, ...], ratio: float) -> Sampling:
    if not 1 / _LARGEST_DENOMINATOR <= ratio <= _LARGEST_DENOMINATOR:
        raise ValueError(f"the resampling ratio must be positive, from 1e-6 to 1e6, not {ratio}")
    exact = Fraction(ratio).limit_denominator(_LARGEST_DENOMINATOR)
    starts = []
    for have, want in zip(target_size, size, strict=True):
        span = (want - 1) / exact
        start = 0 if have * exact == want or not want else math.floor((have - span) / 2)
        if want and (start < 0 or start + math.floor(span) >= have):
            raise ValueError(
                f"a {size[0]}×{size[1]} output at ratio {exact} reaches outside the "
                f"{target_size[0]}×{target_size[1]} target; the ratio is output pixels per "
                "target pixel"
            )
        starts.append(start)
    return Sampling(starts[0], starts[1], step=exact.denominator, per=exact.numerator)


@torch.library.custom_op("segcli::adjust_target", mutates_args=())
def _adjust_target(target: Tensor, size: Sequence[int], ratio: float) -> Tensor:
    picked = pick_labels(target, size[0], size[1], sampling(target.shape[-2:], tuple(size), ratio))
    return picked.clone(memory_format=torch.contiguous_format)


_adjust_target.register_fake(lambda target, size, _: target.new_empty((*target.shape[:-2], *size)))
