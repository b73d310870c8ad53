"""Softmax focal loss, spatial NLL, and NLL fused with log-softmax.

Scores are N×K×H×W and targets N×T×U class indices, cropped and resampled as by `adjust_target`.
A loss is float32 (float64 for float64 scores). Class weights never change the divisor.
"""

from typing import Any

import torch
from torch import Tensor

from segcli.ops._pixel_loss import NORMALIZATIONS, pixel_loss
from segcli.ops.targets import Ratio, as_float

# A tensor, or a pair if a `return_*` flag is set. A plain union would make every caller cast.
LossResult = Any


def focal_loss(
    logits: Tensor,
    target: Tensor,
    *,
    alpha: float = 1.0,
    gamma: float = 2.0,
    weight: Tensor | None = None,
    ignore_index: int = 255,
    normalization: str = "valid",
    resample_target: Ratio = 1,
    return_probabilities: bool = False,
) -> LossResult:
    """`-weight[y] * alpha * (1 - p[y]) ** gamma * log p[y]`, with `p = softmax(logits)`.

    The sum is divided by the pixels not ignored ("valid"), all pixels ("full"), N ("batch_size")
    or 1 ("none"). With `return_probabilities`, the result is `(loss, p)`.
    """
    if normalization not in NORMALIZATIONS:
        raise ValueError(f"normalization must be one of {NORMALIZATIONS}, not {normalization!r}")
    options = True, alpha, gamma, ignore_index, as_float(resample_target)
    loss = pixel_loss(logits, target, weight, None, normalization, False, *options)[0]
    return (loss, logits.softmax(1)) if return_probabilities else loss


def spatial_nll(
    log_probs: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = 255,
    size_average: bool = True,
    resample_target: Ratio = 1,
    num_gradients: int = -1,
    generator: torch.Generator | None = None,
    return_map: bool = False,
) -> LossResult:
    """`-weight[y] * log_probs[y]`: the mean over the pixels not ignored, or the sum.

    `num_gradients` pixels of each image receive gradient: all (-1), the centre (1), or that many
    drawn from `generator`. With `return_map`, the result is `(loss, N×H×W pixel losses)`.
    """
    chosen = _choose_pixels(log_probs, num_gradients, generator)
    options = False, 1.0, 0.0, ignore_index, as_float(resample_target)
    return _nll(log_probs, target, weight, chosen, size_average, return_map, options)


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    ignore_index: int = 255,
    size_average: bool = True,
    resample_target: Ratio = 1,
    num_gradients: int = -1,
    generator: torch.Generator | None = None,
    return_map: bool = False,
) -> LossResult:
    """`spatial_nll(logits.log_softmax(1), ...)` in one pass each way."""
    chosen = _choose_pixels(logits, num_gradients, generator)
    options = True, 1.0, 0.0, ignore_index, as_float(resample_target)
    return _nll(logits, target, weight, chosen, size_average, return_map, options)


def _nll(
    scores: Tensor,
    target: Tensor,
    weight: Tensor | None,
    chosen: Tensor | None,
    size_average: bool,
    return_map: bool,
    options: tuple[bool, float, float, int, float],
) -> LossResult:
    normalization = "valid" if size_average else "none"
    result = pixel_loss(scores, target, weight, chosen, normalization, return_map, *options)
    return (result[0], result[1]) if return_map else result[0]


def _choose_pixels(scores: Tensor, count: int, generator: torch.Generator | None) -> Tensor | None:
    """An N×H×W mask of the pixels that receive gradient, or None for all."""
    if count == 0 or count < -1:
        raise ValueError(f"num_gradients must be -1 (all pixels) or at least 1, not {count}")
    # Without a backward pass nothing is drawn, so validation leaves the generator alone.
    if count == -1 or scores.dim() != 4 or not (scores.requires_grad and torch.is_grad_enabled()):
        return None
    images, _, height, width = scores.shape
    if count >= height * width:
        return None
    if count == 1:
        rows, columns = (torch.arange(n, device=scores.device) == (n - 1) // 2 for n in (height, width))
        return (rows[:, None] & columns).expand(images, -1, -1)
    if generator is None:
        keys = torch.rand(images, height * width, device=scores.device)
    else:
        keys = torch.rand(images, height * width, device=generator.device, generator=generator)
    picks = keys.topk(count, sorted=False).indices.to(scores.device)
    chosen = scores.new_zeros(keys.shape, dtype=torch.bool).scatter_(1, picks, True)
    return chosen.view(images, height, width)
