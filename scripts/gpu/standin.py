"""The Python side of the emulator: the real launcher, on CPU tensors and the stand-in driver."""

import ctypes
import functools
import os
import threading
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from segcli.backends import cuda
from segcli.backends.interface import Backend

# Like torch's, each thread's current stream is its own. Set `streams.handle` to change it.
streams = threading.local()


def variable(name: str, kind: Any = ctypes.c_int) -> Any:
    """One of the variables that libcuda.cpp keeps for tests."""
    return kind.in_dll(ctypes.CDLL("libcuda.so.1"), name)


def load(index: int = 0) -> Backend:
    """What the first use of a GPU does, first-use check included."""
    _stand_in_for_streams()
    # The tests have a cache of their own, but the machine code is waiting in the emulator's.
    with mock.patch.dict(os.environ, SEGCLI_CACHE_DIR=os.environ["SEGCLI_EMULATOR"]):
        return cuda.load(torch.device("cpu", index))


@functools.cache
def backend() -> Backend:
    return load()


@functools.cache
def _stand_in_for_streams() -> None:
    def current_stream(device: int) -> SimpleNamespace:
        return SimpleNamespace(cuda_stream=getattr(streams, "handle", 0))

    mock.patch("torch.cuda.current_stream", current_stream).start()
