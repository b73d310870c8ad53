"""Loads compiled kernels on one GPU and launches them in torch's context and stream."""

import ctypes
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver

from segcli.backends.cuda.catalog import UNITS
from segcli.backends.cuda.compiler import CudaError, cached_program

THREADS = 256  # kThreads in kernels/cuda/device.cuh
# Kernels stride over the rest. The grid never depends on the GPU, nor then does a sum's order.
MAX_BLOCKS = 8192

Argument = torch.Tensor | int | float | tuple[int, ...] | None


def blocks_for(items: int, per_block: int = THREADS) -> int:
    return min(-(-items // per_block), MAX_BLOCKS)


def pack(argument: Argument, width: int) -> bytes:
    """The bytes of one kernel parameter.

    Kernels take floats (4 bytes), pointers and 64-bit integers (8), and structs of 64-bit
    integers. So the compiled width decides the type, and `gamma=2` arrives as 2.0f.
    """
    if isinstance(argument, torch.Tensor):
        packed = struct.pack("Q", argument.data_ptr())
    elif isinstance(argument, tuple):
        packed = struct.pack(f"{len(argument)}q", *argument)
    elif argument is None:
        packed = bytes(8)
    elif width == 4 or isinstance(argument, float):
        packed = bytes(ctypes.c_float(argument))
    else:
        packed = struct.pack("q", argument)
    if len(packed) != width:
        raise TypeError(f"a {type(argument).__name__} does not fit a parameter of {width} bytes")
    return packed


class Gpu:
    """One device. Any thread may call it."""

    def __init__(self, index: int) -> None:
        self.index = index
        _call(driver.cuInit, 0)
        device = _call(driver.cuDeviceGet, index)
        attributes = driver.CUdevice_attribute
        major, minor = (
            _call(driver.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self.arch: int = 10 * major + minor
        self._context = _call(driver.cuDevicePrimaryCtxRetain, device)
        self._functions: dict[str, tuple[Any, tuple[int, ...]]] = {}

    def capturing(self) -> bool:
        with self._current():
            status = _call(driver.cuStreamIsCapturing, self._stream())
        return bool(status != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def load_kernels(self) -> None:
        """Load all of them now, so that no launch loads code, which would spoil a graph's capture."""
        with ThreadPoolExecutor(4) as pool:  # NVRTC releases the GIL
            programs = list(pool.map(lambda unit: cached_program(unit, self.arch), UNITS))
        with self._current():
            for program in programs:
                module = _call(driver.cuModuleLoadData, program.cubin)
                for name, signature in program.kernels.items():
                    # The driver is lazy: only this call puts the function on the device.
                    function = _call(driver.cuModuleGetFunction, module, signature.symbol.encode())
                    self._functions[name] = function, signature.widths

    def launch(self, kernel: str, blocks: int, arguments: Sequence[Argument], shared_bytes: int = 0) -> None:
        """Queue `kernel` on the calling thread's current stream, without waiting for it."""
        if blocks == 0:  # the driver refuses an empty grid
            return
        function, widths = self._functions[kernel]
        # The driver copies the values during the call, so these need not outlive it.
        values = [pack(*pair) for pair in zip(arguments, widths, strict=True)]
        pointers = (ctypes.c_char_p * len(values))(*values)
        shape = blocks, 1, 1, THREADS, 1, 1, shared_bytes
        with self._current():
            _call(driver.cuLaunchKernel, function, *shape, self._stream(), ctypes.addressof(pointers), 0)

    def _stream(self) -> Any:
        return driver.CUstream(torch.cuda.current_stream(self.index).cuda_stream)

    @contextmanager
    def _current(self) -> Iterator[None]:
        # Autograd's threads may have no context, and the caller's may be another device's.
        _call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()


def _call(function: Any, *arguments: Any) -> Any:
    result = function(*arguments)
    if result[0] != driver.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{function.__name__} failed with {result[0].name}")
    return result[-1]
