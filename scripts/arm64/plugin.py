"""A pytest plugin under which segcli finds itself on arm64, builds for it, and runs that build in qemu."""

import functools
import os
import subprocess
from pathlib import Path

import pytest
import torch
from segcli.kernels import build

from scripts.arm64 import remote
from segcli import machine
from segcli.backends.cpu import library

COMPILER = "aarch64-linux-gnu-g++"


def pytest_load_initial_conftests() -> None:
    """Runs before the conftest files, which list the instruction sets as they load."""
    os.environ["CXX"] = COMPILER
    build.HOST_ISAS = build.machine_isas("aarch64")[:1]
    build.LIBRARY_DIR /= "arm64"
    try:
        if reason := build.build(isas=build.HOST_ISAS):
            pytest.exit(reason, 2)
    except build.CompileError as error:
        pytest.exit(str(error), 1)
    server = build.LIBRARY_DIR / "server"
    subprocess.run([COMPILER, "-Wall", Path(__file__).with_name("server.cpp"), "-o", server], check=True)
    # The first arm64 design: an instruction that came later is an error.
    qemu = ["qemu-aarch64", "-cpu", "cortex-a53", "-L", "/usr/aarch64-linux-gnu", str(server)]
    patch = pytest.MonkeyPatch()
    patch.setattr(torch.Tensor, "data_ptr", remote.data_ptr)
    patch.setattr(machine, "openmp", lambda: None)  # Torch's threads are in another process.
    patch.setattr(library, "CDLL", functools.cache(functools.partial(remote.Library, qemu)))


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """Leaves out the other back ends, and the sanitizers, which must be loaded into Python itself."""

    def runs_neon(item: pytest.Function) -> bool:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return parameters.get("device", "neon") == "neon" and "asan" not in item.name

    items[:] = filter(runs_neon, items)
