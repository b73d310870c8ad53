"""Maps that the fast path passes on without computing them."""

from typing import NamedTuple

import torch
from torch import Tensor

from segcli.backends.conv import Activation, Parts, convolve


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class Recipe(NamedTuple):
    """A convolution of so few channels that repeating it for the backward pass beats storing its result."""

    image: Tensor
    weight: Tensor
    padding: int


class Deferred(NamedTuple):
    """`activation(raw)`, which the next kernel applies as it loads `raw`.

    To autograd, `raw` stands for the activated map. So only this package may ever compute with it.
    """

    raw: Tensor
    activation: Activation = Activation()
    recipe: Recipe | None = None

    def pack(self) -> tuple[tuple[Tensor | None, ...], tuple[bool, int]]:
        """The tensors and the plain values to save for a backward pass."""
        scale, shift, relu = self.activation
        if self.recipe is None:
            return (self.raw, None, scale, shift), (relu, 0)
        return (self.recipe.image, self.recipe.weight, scale, shift), (relu, self.recipe.padding)


def unpack(tensors: list[Tensor], settings: tuple[bool, int]) -> Deferred:
    (raw, weight, scale, shift), (relu, padding) = tensors, settings
    if weight is not None:
        repeated = convolve(raw.shape, Parts(raw), Activation(), weight, padding)[0].full
        assert repeated is not None
        raw = repeated
    return Deferred(raw, Activation(scale, shift, relu))
