"""Every kernel instantiation. The launcher can reach no others, so checking these checks all."""

from typing import NamedTuple

import torch

PACK_BYTES = 16
ELEMENTS = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}

_POOLING = ("max_pool", "unpool", "gather", "avg_pool", "avg_pool_backward")
# Per source file: kernels over <element, lanes>, over <element>, and without a template.
_SOURCES = {
    "pool": (_POOLING, (), ()),
    "pool_2x2": ((), tuple(f"{name}_2x2" for name in _POOLING), ()),
    "lrn": (("lrn", "lrn_backward"), ("lrn_tiled", "lrn_backward_tiled"), ()),
    "loss": (("loss", "loss_backward"), ("loss_tiled", "loss_backward_tiled"), ("loss_total",)),
}


class Unit(NamedTuple):
    """What is compiled and loaded together: one source file for one element type."""

    source: str
    element: str
    kernels: tuple[str, ...]

    @property
    def file(self) -> str:
        return f"{self.source}.cu"


def full_lanes(dtype: torch.dtype) -> int:
    return PACK_BYTES // dtype.itemsize


def instance(kernel: str, dtype: torch.dtype, lanes: int | None = None) -> str:
    """The C++ name, such as `max_pool<Half, 8>`."""
    return f"{kernel}<{ELEMENTS[dtype]}>" if lanes is None else f"{kernel}<{ELEMENTS[dtype]}, {lanes}>"


def _unit(source: str, dtype: torch.dtype) -> Unit:
    with_lanes, typed, plain = _SOURCES[source]
    kernels = [instance(name, dtype, lanes) for name in with_lanes for lanes in (1, full_lanes(dtype))]
    kernels += [instance(name, dtype) for name in typed]
    return Unit(source, ELEMENTS[dtype], (*kernels, *plain))


UNITS = tuple(_unit(source, dtype) for source in _SOURCES for dtype in ELEMENTS)
