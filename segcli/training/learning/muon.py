"""Muon (kellerjordan.github.io/posts/muon): momentum, with each update made nearly orthogonal.

Every direction of a filter bank then learns at the same pace, which shortens training from scratch
several times. torch's own takes only matrices, and computes in bfloat16, which is slow on most CPUs.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

ITERATIONS = 5
POLYNOMIAL = (3.4445, -4.775, 2.0315)  # steep at 0, and leaves singular values between 0.7 and 1.2
UPDATE_SIZE = 0.3  # root mean square per unit of rate: about AdamW's, so that one rate serves both


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values moved close to 1, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = POLYNOMIAL
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(
            matrix, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear
        )
    return matrix


class Muon(torch.optim.Optimizer):
    # The loss scaler then hands over `grad_scale` and `found_inf`, and need not wait for the GPU.
    _step_supports_amp_scaling = True

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        taken = 1.0 if overflowed is None else (overflowed == 0).float()
        for group in self.param_groups:
            rate, momentum = group["lr"], group["momentum"]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self.state[weight]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(weight)
                gradient = (
                    weight.grad if scale is None else (weight.grad / scale).nan_to_num_(0, 0, 0) * taken
                )
                average = state["momentum_buffer"].lerp_(gradient, (1 - momentum) * taken)
                update = orthogonalised(gradient.lerp(average, momentum).flatten(1))
                size = UPDATE_SIZE * max(update.shape) ** 0.5
                weight.mul_(1 - rate * group["weight_decay"] * taken)
                update = update if overflowed is None else update * taken
                weight.add_(update.reshape(weight.shape), alpha=-rate * size)
