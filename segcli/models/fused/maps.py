"""Maps that the fast path passes on without computing them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from segcli.backends import memory
from segcli.backends.conv.launch import Activation, Parts

# Up to this many channels make an image, rather than a feature map.
FEW_CHANNELS = 4


def channels_last(x: Tensor) -> Tensor:
    if x.is_contiguous(memory_format=torch.channels_last):
        return x
    result = memory.empty(x.shape, x.dtype, x.device, channels_last=True)
    if x.shape[1] > FEW_CHANNELS or x.requires_grad:
        return result.copy_(x)
    # torch's inner loop would run along the channels.
    for channel in range(x.shape[1]):
        result[:, channel] = x[:, channel]
    return result


class Deferred(NamedTuple):
    """`activation(raw)`, which the next kernel applies as it loads `raw`.

    To autograd, `raw` stands for the activated map. So only this package may ever compute with it.
    """

    raw: Tensor
    activation: Activation = Activation()


class Source(NamedTuple):
    """A convolution's input, in the kernels' terms: `activation(parts.full) + unpool(parts.pooled)`."""

    shape: Sequence[int]
    parts: Parts
    activation: Activation

    @staticmethod
    def of(x: Tensor | Deferred) -> "Source":
        raw, activation = x if isinstance(x, Deferred) else Deferred(channels_last(x))
        return Source(raw.shape, Parts(raw), activation)

    @staticmethod
    def unpooling(
        y: Tensor, argmax: Tensor, size: Sequence[int], added: Tensor | Deferred | None
    ) -> "Source":
        _, (full, _, _), activation = (None, Parts(), Activation()) if added is None else Source.of(added)
        return Source((*y.shape[:2], *size), Parts(full, channels_last(y), channels_last(argmax)), activation)
