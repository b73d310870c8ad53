"""The one custom op behind focal loss, cross-entropy and spatial NLL."""

import math
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from segcli import backends
from segcli.backends import memory
from segcli.backends.cpu.launch import CpuBackend
from segcli.backends.interface import Loss
from segcli.backends.reference import compute_dtype, pick_labels
from segcli.errors import JobError
from segcli.ops._tensors import check_map, check_shape, dense, is_channels_last, output
from segcli.ops.targets import sampling

NORMALIZATIONS = ("valid", "full", "batch_size", "none")

_INPUTS = "Tensor scores, Tensor target, Tensor? weight"
_OPTIONS = "bool softmax, float alpha, float gamma, int ignore_index, float ratio"
_KERNEL_LABEL_TYPES = {
    torch.uint8: torch.int16,
    torch.int8: torch.int16,
    torch.int16: torch.int16,
    torch.int32: torch.int64,
    torch.int64: torch.int64,
}

_bad_label_flags: dict[torch.device, Tensor] = {}


class Options(NamedTuple):
    softmax: bool
    alpha: float
    gamma: float
    ignore_index: int
    ratio: float


def check_labels() -> None:
    """Raises if a loss on a GPU has met a label outside the classes since the last call.

    This waits for the device, so call it where the loss is read anyway. Such a loss is NaN.
    On a CPU, the loss itself raises.
    """
    for device, flag in _bad_label_flags.items():
        if flag.item():
            flag.zero_()
            raise ValueError(f"a target on {device} holds a label that is no class and not ignored")


def _check(scores: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> None:
    check_map("the scores", scores)
    if target.dtype not in _KERNEL_LABEL_TYPES:
        raise TypeError(f"target must hold integer class indices, not {target.dtype}")
    if target.dim() != 3:
        raise ValueError(f"target must be N×H×W, not of shape {tuple(target.shape)}")
    check_shape("target", target, (scores.shape[0], *target.shape[1:]), scores)
    if weight is not None:
        check_shape("weight", weight, scores.shape[1:2], scores)
    if not (math.isfinite(options.alpha) and 0 <= options.gamma < math.inf):
        raise ValueError(
            f"alpha must be finite and gamma at least 0, not {options.alpha} and {options.gamma}"
        )


def _prepare(
    scores: Tensor, target: Tensor, weight: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor | None, Loss]:
    """The arguments as back ends take them."""
    _check(scores, target, weight, options)
    if scores.shape[1] == 0:
        raise ValueError("the scores have no classes")
    picks = sampling(target.shape[1:], scores.shape[2:], options.ratio)
    loss = Loss(*options[:4], picks, is_channels_last(scores))
    target = target.to(_KERNEL_LABEL_TYPES[target.dtype]).contiguous()
    if weight is not None:
        weight = weight.to(compute_dtype(scores.dtype)).contiguous()
    return dense(scores, loss.channels_last), target, weight, loss


def _bad_label_flag(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.zeros(1, dtype=torch.int32, device=device)
    if device not in _bad_label_flags:
        _bad_label_flags[device] = _lasting_flag(device)
    return _bad_label_flags[device]


def _lasting_flag(device: torch.device) -> Tensor:
    """A zero that all later calls share, whatever their stream, graph or mode."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # Each replay would clear it.
        raise JobError("Cannot run the first loss during graph capture. Run the step once before it.")
    # A new thread is outside inference mode, and outside the memory pool of torch.compile's CUDA
    # graphs, which refuses tensors that outlive a call. A copy from the CPU is done when it returns.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.zeros(1, dtype=torch.int32, device="cpu").to, device).result()


def _bad_label_error(scores: Tensor, target: Tensor, loss: Loss) -> ValueError:
    _, classes, height, width = scores.shape
    labels = pick_labels(target, height, width, loss.sampling).long()
    bad = labels[(labels != loss.ignore_index) & ((labels < 0) | (labels >= classes))]
    return ValueError(
        f"target holds the label {int(bad[0])}, which is neither a class (0 to {classes - 1}) "
        f"nor ignore_index ({loss.ignore_index})"
    )


def _map_shape(scores: Tensor, wanted: bool = True) -> tuple[int, ...]:
    return (scores.shape[0], *scores.shape[2:]) if wanted else (0,)


def pixel_loss(scores: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """The loss and the per-pixel losses. A compiled graph cannot choose between two backward passes."""
    _, _, chosen, _, with_map = arguments[:5]
    early = scores.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()
    # A custom op's first call spends a second importing dynamo. Until that is loaded, nothing compiles.
    unobserved = not (torch.is_grad_enabled() or torch.jit.is_tracing() or "torch._dynamo" in sys.modules)
    compute = _compute if unobserved and scores.is_cpu else _forward
    return compute(scores, *arguments, early and chosen is None and not with_map)


def _compute(scores: Tensor, target: Tensor, weight: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    """The loss, the per-pixel losses (empty unless `with_map`), the divisor and the loss's gradient.

    `chosen` marks the pixels that receive gradient, so only the backward pass reads it.
    The gradient is empty unless it is wanted `early` and the C++ kernels run.
    """
    _, normalization, with_map, *options = arguments
    scores, target, weight, loss = _prepare(scores, target, weight, Options(*options[:5]))
    dtype, device = compute_dtype(scores.dtype), scores.device
    pixel_losses = memory.empty(_map_shape(scores, with_map), dtype, device)
    grad = scores.new_empty(0, dtype=dtype)
    if not scores.numel():
        return scores.new_zeros((), dtype=dtype), pixel_losses, scores.new_ones((), dtype=dtype), grad
    flag, backend = _bad_label_flag(device), backends.select(scores)
    fixed = {"full": math.prod(_map_shape(scores)), "batch_size": len(scores), "none": 1}.get(normalization)
    if any(options[5:]) and isinstance(backend, CpuBackend):
        count = backend.count_labels(scores, target, loss) if fixed is None else torch.tensor(fixed)
        grad, upstream = output(scores, scores.shape, loss.channels_last), 1 / count.clamp(min=1).to(dtype)
        total, count = backend.loss(scores, target, weight, flag, None, loss, upstream, grad)
    else:
        total, count = backend.loss(scores, target, weight, flag, pixel_losses if with_map else None, loss)
    if device.type == "cpu" and flag.item():
        raise _bad_label_error(scores, target, loss)
    divisor = count.clamp(min=1).to(dtype) if fixed is None else total.new_full((), fixed)
    return total / divisor, pixel_losses, divisor, grad


_forward = torch.library.custom_op(
    "segcli::pixel_loss",
    _compute,
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? chosen, str normalization, bool with_map, {_OPTIONS}, bool early=False)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
)


@torch.library.custom_op(
    "segcli::pixel_loss_backward",
    mutates_args=(),
    schema=f"(Tensor upstream, {_INPUTS}, {_OPTIONS}) -> Tensor",
)
def _backward(
    upstream: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, *options: Any
) -> Tensor:
    scores, target, weight, loss = _prepare(scores, target, weight, Options(*options))
    check_shape("upstream", upstream, _map_shape(scores) if upstream.dim() else (), scores)
    grad = output(scores, scores.shape, loss.channels_last)
    if scores.numel():
        upstream = upstream.to(compute_dtype(scores.dtype)).contiguous()
        backends.select(scores).loss_backward(upstream, scores, target, weight, grad, loss)
    return grad


@_forward.register_fake
def _fake(scores: Tensor, target: Tensor, weight: Tensor | None, *arguments: Any) -> tuple[Tensor, ...]:
    _check(scores, target, weight, Options(*arguments[3:8]))
    shapes = (), _map_shape(scores, arguments[2]), (), (0,)
    return tuple(scores.new_empty(shape, dtype=compute_dtype(scores.dtype)) for shape in shapes)


@_backward.register_fake
def _fake_backward(upstream: Tensor, scores: Tensor, *_: Any) -> Tensor:
    return output(scores, scores.shape, is_channels_last(scores))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    if inputs[2] is not None and inputs[2].requires_grad:
        raise ValueError("class weights receive no gradient; detach them")
    ctx.save_for_backward(*inputs[:4], output[2])
    ctx.with_map, ctx.options, ctx.early = inputs[5], inputs[6:11], output[3] if output[3].dim() > 1 else None
    ctx.mark_non_differentiable(*output[2 if ctx.with_map else 1 :])
    ctx.set_materialize_grads(False)


def _gradient(ctx: Any, grad_loss: Tensor | None, grad_map: Tensor | None, *_: Any) -> tuple[Any, ...]:
    scores, target, weight, chosen, divisor = ctx.saved_tensors
    early, ctx.early, others = ctx.early, None, [None] * (len(ctx.needs_input_grad) - 1)
    # It serves once, since it is changed in place. An infinite factor would spoil the ignored pixels' zeros.
    if early is not None and grad_loss is not None and not torch.is_grad_enabled() and grad_loss.isfinite():
        return early if grad_loss == 1 else early.mul_(grad_loss), *others
    upstream = torch.zeros_like(divisor) if grad_loss is None else grad_loss / divisor
    if ctx.with_map and grad_map is not None:
        upstream = upstream + grad_map
    if chosen is not None:
        upstream = upstream * chosen
    return _backward(upstream, scores, target, weight, *ctx.options), *others


_forward.register_autograd(_gradient, setup_context=_remember)
