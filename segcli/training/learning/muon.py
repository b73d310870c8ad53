"""Muon (kellerjordan.github.io/posts/muon): momentum, with each update made nearly orthogonal.

Every direction of a filter bank then learns at the same pace, which shortens training from scratch
several times. torch's own takes only matrices, and computes in bfloat16, which is slow on most CPUs.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# Five iterations, in two rounds: in a single one, rounding could blow up where products are in TF32.
ROUNDS = (2, 3)
POLYNOMIAL = (3.4445, -4.775, 2.0315)  # steep at 0, and leaves singular values between 0.7 and 1.2
UPDATE_SIZE = 0.3  # root mean square per unit of rate: about AdamW's, so that one rate serves both
# On a GPU, matrices up to this shape share one stack, since their launches cost more than the padding.
LARGEST_PADDED = (128, 1280)


def orthogonalised(stack: Tensor) -> Tensor:
    """N wide matrices with their singular values moved close to 1, by Newton-Schulz iteration.

    Each iteration multiplies a matrix by a polynomial of its Gram matrix. Those are small and square, so
    a round multiplies them with each other first, and the wide matrix only once.
    """
    linear, cubic, quintic = POLYNOMIAL
    stack = stack / (torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True) + 1e-12)
    for iterations in ROUNDS:
        gram, product = stack.bmm(stack.mT), None
        for left in reversed(range(iterations)):
            factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
            factor.diagonal(dim1=1, dim2=2).add_(linear)
            product = factor if product is None else factor.bmm(product)
            if left:
                gram = factor.bmm(gram).bmm(factor)
        assert product is not None
        stack = product.bmm(stack)
    return stack


class Updates:
    """One buffer with an update for each weight, which is orthogonalised in a few stacks of matrices."""

    def __init__(self, weights: Sequence[Tensor], padded: bool) -> None:
        # The last value stays 0 and pads the smaller matrices, which does not change their results.
        self.values = weights[0].new_zeros(sum(map(Tensor.numel, weights)) + 1)
        self.of = dict(zip(weights, _shaped_like(weights, self.values), strict=True))
        zero = len(self.values) - 1
        alike: dict[tuple[int, ...], list[Tensor]] = {}
        for places in _shaped_like(weights, torch.arange(zero, device=self.values.device)):
            matrix = places.flatten(1)
            matrix = matrix.T if len(matrix) > matrix.shape[1] else matrix
            small = padded and len(matrix) <= LARGEST_PADDED[0] and matrix.shape[1] <= LARGEST_PADDED[1]
            alike.setdefault(() if small else matrix.shape, []).append(matrix)
        self._stacks = []
        for matrices in alike.values():
            shape = [max(matrix.shape[axis] for matrix in matrices) for axis in (0, 1)]
            places = matrices[0].new_full((len(matrices), *shape), zero)
            for slot, matrix in zip(places, matrices, strict=True):
                slot[: len(matrix), : matrix.shape[1]] = matrix
            sizes = self.values.new_tensor([[[UPDATE_SIZE * matrix.shape[1] ** 0.5]] for matrix in matrices])
            self._stacks.append((places, sizes))

    def orthogonalise(self) -> None:
        for places, sizes in self._stacks:
            stack = orthogonalised(self.values.index_select(0, places.view(-1)).view(places.shape))
            self.values.scatter_(0, places.view(-1), stack.mul_(sizes).view(-1))


def _shaped_like(weights: Sequence[Tensor], flat: Tensor) -> list[Tensor]:
    """Views in the weights' own memory layouts, without which a foreach call launches once for each."""
    sizes = [weight.numel() for weight in weights]
    parts = zip(flat[: sum(sizes)].split(sizes), weights, strict=True)
    return [part.as_strided(weight.shape, weight.stride()) for part, weight in parts]


class Muon(torch.optim.Optimizer):
    # The loss scaler then hands over `grad_scale` and `found_inf`, and need not wait for the GPU.
    _step_supports_amp_scaling = True

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})
        self._updates: Updates | None = None

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        members = [[w for w in group["params"] if w.grad is not None] for group in self.param_groups]
        if not (weights := [weight for each in members for weight in each]):
            return
        if self._updates is None or self._updates.of.keys() != set(weights):
            self._updates = Updates(weights, padded=not weights[0].is_cpu)
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        values, updates = self._updates.values, list(self._updates.of.values())
        averages = [self.state[weight]["momentum_buffer"] for weight in weights]
        overflowed, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        taken: Any = 1.0 if overflowed is None else (overflowed == 0).float().reshape(())
        momentum = self.defaults["momentum"]

        torch._foreach_copy_(updates, [weight.grad for weight in weights])
        if scale is not None:
            values.div_(scale).nan_to_num_(0, 0, 0).mul_(taken)
        torch._foreach_mul_(averages, 1 - (1 - momentum) * taken)
        torch._foreach_add_(averages, updates, alpha=1 - momentum)
        torch._foreach_lerp_(updates, averages, momentum)
        self._updates.orthogonalise()
        if overflowed is not None:
            values.mul_(taken)
        for group, each in zip(self.param_groups, members, strict=True):
            if each:
                torch._foreach_mul_(each, 1 - group["lr"] * group["weight_decay"] * taken)
                torch._foreach_add_(each, [self._updates.of[weight] for weight in each], alpha=-group["lr"])
