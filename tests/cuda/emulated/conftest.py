import ctypes

import pytest

from scripts.gpu import standin
from segcli import backends


@pytest.fixture
def kernels():
    with backends.use(standin.backend()):
        yield standin.backend()


@pytest.fixture
def set_variable():
    originals = []

    def assign(name, value, kind=ctypes.c_int):
        variable = standin.variable(name, kind)
        originals.append((variable, variable.value))
        variable.value = value

    yield assign
    for variable, value in reversed(originals):
        variable.value = value
