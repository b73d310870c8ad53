"""Starting quickly. Both changes reach the whole process, so only commands make them."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

CHECKED_TORCH = "2.14."
_DYNAMO_UTILS = "torch._dynamo.utils"
# timm offers these as backends where it finds them, and none of its models takes one unasked.
_COMPILED_ATTENTION = ("torch.nn.attention.flex_attention", "torch.nn.attention.varlen")
_in_command = False


@contextmanager
def quick_start() -> Iterator[None]:
    """Importing and tracing make millions of lasting objects. Searching them for cycles takes seconds."""
    global _in_command
    before, _in_command = gc.get_threshold(), True
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*before)


def import_timm() -> Any:
    if _in_command and "timm" not in sys.modules:
        with quick_start():
            import_timm_without_compiler()
    return importlib.import_module("timm")


def import_timm_without_compiler() -> None:
    """timm and torchvision import torch's compiler for parts that we never run. It takes as long as torch."""
    import torch

    # This leans on private modules, so any other version takes the ordinary way.
    if "torch._dynamo" in sys.modules or not torch.__version__.startswith(CHECKED_TORCH):
        return

    def withdraw() -> None:
        if sys.modules.get(_DYNAMO_UTILS) is stand_in:
            del sys.modules[_DYNAMO_UTILS]

    def deferred(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name == "is_compile_supported":  # for torchvision's roi_align
            return lambda device: False
        withdraw()
        return getattr(importlib.import_module(_DYNAMO_UTILS), name)

    stand_in, disable = ModuleType(_DYNAMO_UTILS), torch.compiler.disable
    vars(stand_in)["__getattr__"], sys.modules[_DYNAMO_UTILS] = deferred, stand_in
    vars(torch.compiler)["disable"] = lambda function=None, **_: function or (lambda given: given)
    hidden = [name for name in _COMPILED_ATTENTION if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        importlib.import_module("timm")
    finally:
        for name in hidden:
            del sys.modules[name]
        torch.compiler.disable = disable
        withdraw()
