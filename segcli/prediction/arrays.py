"""The few operations that NumPy and torch spell differently.

Tiling is written for both, so that an ONNX file needs no torch, and a GPU keeps its logits.
"""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array or a tensor."""


def like(values: Array, other: Array) -> Array:
    """`values` in the library of `other`. A tensor stays on its device."""
    if isinstance(other, np.ndarray):
        # NumPy is several times slower on the channels-last maps that the models give.
        return values if isinstance(values, np.ndarray) else values.detach().cpu().contiguous().numpy()
    import torch

    return torch.as_tensor(values)


def constant(values: Any, other: Array) -> Array:
    """Numbers, in the type and on the device of `other`."""
    return np.asarray(values, other.dtype) if isinstance(other, np.ndarray) else other.new_tensor(values)


def mirror(values: Array) -> Array:
    return values[..., ::-1] if isinstance(values, np.ndarray) else values.flip(-1)


def log(values: Array) -> Array:
    return np.log(values) if isinstance(values, np.ndarray) else values.log()


def softmax(logits: Array) -> Array:
    """Over the classes of …×K×h×w logits."""
    if not isinstance(logits, np.ndarray):
        return logits.softmax(-3)
    powers = logits - logits.max(-3, keepdims=True)
    np.exp(powers, out=powers)
    powers /= powers.sum(-3, keepdims=True)
    return powers


def argmax(logits: Array) -> Array:
    """Over the classes of K×h×w logits. Either library's own is several times slower along a first axis."""
    if not isinstance(logits, np.ndarray):
        return logits.max(0).indices
    top, searching = logits.max(0), np.ones(logits.shape[1:], bool)
    indices = np.zeros(top.shape, np.min_scalar_type(len(logits) - 1))
    for plane in logits[:-1]:
        searching &= plane < top
        indices += searching
    return indices
