"""The C++ kernels for CPUs."""

import torch

from segcli.backends.cpu.launch import CpuBackend
from segcli.backends.cpu.library import load_library, open_library
from segcli.backends.interface import Backend

__all__ = ["load", "load_library", "open_library"]


def load(device: torch.device) -> Backend:
    return CpuBackend(*open_library("ops"))
