"""A pytest plugin under which the kernels are built by clang, and find no OpenMP runtime to borrow."""

import os

import pytest
from segcli.kernels import build

from segcli import machine


def pytest_load_initial_conftests() -> None:
    os.environ["CXX"] = "clang++"
    build.LIBRARY_DIR /= "clang"
    try:
        if reason := build.build():
            pytest.exit(reason, 2)
    except build.CompileError as error:
        pytest.exit(str(error), 1)
    pytest.MonkeyPatch().setattr(machine, "openmp", lambda: None)


def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    """The reference is the same with any compiler."""
    items[:] = (item for item in items if "reference" not in item.name and "asan" not in item.name)
