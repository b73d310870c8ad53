"""Runs each test that asks for `device` on every implementation.

SEGCLI_TEST_BACKEND=module:function runs them on the back end that it returns instead, on CPU tensors.
"""

import functools
import os
import pkgutil

import pytest
import torch

from segcli import backends
from segcli.backends.cpu import library
from segcli.backends.cpu.launch import CpuBackend


def implementations():
    if other := os.environ.get("SEGCLI_TEST_BACKEND"):
        return [other]
    return ["reference", *library.usable_isas(), *(["cuda"] if torch.cuda.is_available() else [])]


@functools.cache
def open_backend(name):
    """Raises if native kernels do not load: falling back would test the reference twice."""
    if name == "reference":
        return name
    if name == "cuda":
        from segcli.backends import cuda

        return cuda.load(torch.device("cuda", torch.cuda.current_device()))
    return pkgutil.resolve_name(name)() if ":" in name else CpuBackend(*library.open_library("ops", name))


@pytest.fixture(params=implementations())
def device(request):
    torch.manual_seed(0)
    with backends.use(open_backend(request.param)):
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=["nchw", "channels_last", "sliced"])
def place(request, device):
    """Makes a leaf copy of a 4-D tensor on the device, in each layout."""

    def place(x):
        x = x.detach().to(device, copy=True)
        if request.param == "channels_last":
            x = x.contiguous(memory_format=torch.channels_last)
        elif request.param == "sliced":
            x = torch.stack([x, x], -1)[..., 1]
        return x.requires_grad_(x.is_floating_point())

    return place


@pytest.fixture(params=[] if os.environ.get("SEGCLI_TEST_BACKEND") else library.usable_isas())
def cpp_kernels(request):
    torch.manual_seed(0)
    with backends.use(open_backend(request.param)):
        yield
