"""Every kernel instantiation. The launcher can reach no others, so checking these checks all."""

from typing import NamedTuple

import torch

PACK_BYTES = 16
ELEMENTS = {torch.float32: "float", torch.float16: "Half", torch.bfloat16: "BFloat16"}

POOLING = ("max_pool", "unpool", "gather", "avg_pool", "avg_pool_backward")
# Per source file: kernels over <element, variant>, over <element>, and without a template.
# The variant is the number of lanes, or in pool_2x2 whether the layout is channels-last.
_SOURCES = {
    "pool": (POOLING, (), ()),
    "pool_2x2": (tuple(f"{name}_2x2" for name in POOLING), (), ()),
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


def instance(kernel: str, dtype: torch.dtype, variant: int | bool | None = None) -> str:
    """The C++ name, such as `max_pool<Half, 8>` or `max_pool_2x2<Half, true>`."""
    second = "" if variant is None else f", {variant}".lower()
    return f"{kernel}<{ELEMENTS[dtype]}{second}>"


def _unit(source: str, dtype: torch.dtype) -> Unit:
    varied, typed, plain = _SOURCES[source]
    variants = (False, True) if source == "pool_2x2" else (1, full_lanes(dtype))
    kernels = [instance(name, dtype, variant) for name in varied for variant in variants]
    kernels += [instance(name, dtype) for name in typed]
    return Unit(source, ELEMENTS[dtype], (*kernels, *plain))


UNITS = tuple(_unit(source, dtype) for source in _SOURCES for dtype in ELEMENTS)
