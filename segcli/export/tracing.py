"""Turning a model into a graph, with any size left open and none of the exporters' chatter."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental._config as shape_config
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from segcli import backends

Size = tuple[int, int]

# Each pooling's argmax has this name in a written graph, followed by the pooling's number.
ARGMAX = "argmax_"


class Substitute(TorchFunctionMode):
    """While active, runs other functions in place of the given ops."""

    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replacements.get(func, func)(*args, **(kwargs or {}))


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters log and warn about their own internals, which users can do nothing about."""
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous)


@contextmanager
def tracing() -> Iterator[None]:
    # Tracing otherwise assumes that no map is one cell wide, which rules out small images.
    with quietly(), backends.use("reference"), shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield


def trace(model: torch.nn.Module, channels: int, size: Size | None) -> ExportedProgram:
    """The graph for one image of `size`, or for any batch of any size."""
    if size is not None:
        return torch.export.export(model, (torch.empty(1, channels, *size),))
    example = torch.empty(2, channels, 131, 173)
    open_axes = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}
    return torch.export.export(model, (example,), dynamic_shapes=(open_axes,))


def end_padding(
    kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> list[int]:
    """The padding below and to the right with which floor mode gives the same windows, at every size."""
    if not ceil_mode:
        return list(padding)
    return [min(p + s - 1, k - 1) for k, s, p in zip(kernel, stride, padding, strict=True)]
