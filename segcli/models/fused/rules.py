"""Decides whether the kernels can stand in for torch. Only types and shapes count, never timings."""

from operator import attrgetter

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from segcli import backends
from segcli.backends.conv import launch as kernels

# Torch is faster where transforming the weights outweighs the work: with many weights and few pixels.
_MANY_WEIGHTS, _FEW_PIXELS = 1 << 16, 64
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{hooks}" for hooks in _HOOKS)
_hooks_of, _global_hooks_of = attrgetter(*_HOOKS), attrgetter(*_GLOBAL_HOOKS)
# Everything private to torch that this package uses.
PRIVATE_NAMES = (
    "_C._are_functorch_transforms_active",
    "_C._len_torch_dispatch_stack",
    "_C._autograd._top_saved_tensors_default_hooks",
    "autograd.forward_ad._current_level",
    "Tensor._version",
    *(f"nn.modules.module.{hooks}" for hooks in _GLOBAL_HOOKS),
)


def missing_torch_name() -> str | None:
    """A private name that this release of torch has dropped, if there is one."""
    for owner, names in ((torch, PRIVATE_NAMES), (nn.Module(), (*_HOOKS, "_parameters"))):
        for name in names:
            try:
                attrgetter(name)(owner)
            except AttributeError:
                return name
    return None


def handles(x: Tensor, *modules: nn.Module, unpooled: bool = False) -> bool:
    """Whether `x`, perhaps `unpooled` first, should go through these modules on the kernels."""
    # First, so that a tracer never sees the rest.
    if torch.compiler.is_compiling() or torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False
    return (
        _plain_float(x)
        and x.dim() == 4
        and x.numel() > 0
        and backends.native_enabled()
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and forward_ad._current_level < 0
        and all(map(_known, modules))
        and all(_pays(module, x.numel() // x.shape[1] * (4 if unpooled else 1)) for module in modules)
        and kernels.library() is not None
    )


def observed(*modules: nn.Module) -> bool:
    """Whether hooks expect to see these modules being called, which fusing would skip."""
    return any(_global_hooks_of(torch_module)) or any(map(any, map(_hooks_of, modules)))


def _fits_kernels(conv: nn.Conv2d) -> bool:
    size, padding = conv.kernel_size[0], conv.padding[0]
    return (
        conv.kernel_size == (size, size)
        and conv.padding == (padding, padding)
        and int(padding) < size
        and conv.stride[0] == conv.stride[1]
        and conv.dilation == (1, 1)
        and (conv.groups == 1 or conv.groups == conv.in_channels == conv.out_channels)
        and conv.padding_mode == "zeros"
    )


def _pays(module: nn.Module, pixels: int) -> bool:
    if not isinstance(module, nn.Conv2d):
        return True
    return pixels >= _FEW_PIXELS or module.weight.numel() < _MANY_WEIGHTS


def _plain_float(x: Tensor | None) -> bool:
    return x is not None and type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype == torch.float32


def _known(module: nn.Module) -> bool:
    # Subclasses from elsewhere may compute something else.
    kind = type(module)
    if kind not in (nn.Conv2d, nn.BatchNorm2d) and not kind.__module__.startswith("segcli."):
        return False
    if isinstance(module, nn.Conv2d):
        known = _fits_kernels(module)
    else:
        known = (
            isinstance(module, nn.BatchNorm2d)
            and module.track_running_stats
            and module.running_mean is not None
            and module.num_batches_tracked is not None
            and module.bias is not None
        )
    return known and _plain_float(module._parameters.get("weight")) and not observed(module)
