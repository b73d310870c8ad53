"""Checks and layout rules that the ops share.

Whatever looks at sizes runs inside the ops and their fake kernels, where sizes may be symbolic,
and asks through `known`, which adds no guard.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from segcli.backends import memory
from segcli.backends.reference import REFERENCE


def known(condition: bool | torch.SymBool) -> bool:
    """Whether the condition holds for every value that its symbols can take."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import.

    return statically_known_true(condition)


def check_map(name: str, x: Tensor) -> None:
    if x.dim() != 4:
        raise ValueError(f"{name} must be N×C×H×W, not of shape {tuple(x.shape)}")
    if x.dtype not in REFERENCE.dtypes:
        raise TypeError(f"{name} must be floating-point, not {x.dtype}")


def check_shape(name: str, x: Tensor, shape: Sequence[int], like: Tensor) -> None:
    """`x` must have this shape and be on the device of `like`."""
    if x.dim() != len(shape) or any(known(a != b) for a, b in zip(x.shape, shape, strict=True)):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(x.shape)}")
    if x.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, not on {x.device}")


def is_channels_last(x: Tensor) -> bool:
    """Also true of slices of a channels-last tensor."""
    return known(x.stride(1) < x.stride(3))


def dense(x: Tensor, channels_last: bool) -> Tensor:
    if x.is_contiguous(memory_format=_memory_format(channels_last)):
        return x
    return memory.empty(x.shape, x.dtype, x.device, channels_last).copy_(x)


def output(
    like: Tensor, shape: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Tensor:
    """An uninitialised result: real for a kernel, and fake for a fake kernel."""
    dtype = dtype or like.dtype
    if type(like) in (Tensor, torch.nn.Parameter):
        return memory.empty(shape, dtype, like.device, channels_last)
    layout = _memory_format(channels_last)
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=layout)


def _memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format
