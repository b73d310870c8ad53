"""The kernels of kernels/cuda, built by NVRTC at first use and trusted only after a comparison."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from segcli import devices
from segcli.backends.interface import Backend, Unavailable
from segcli.errors import JobError


def load(device: torch.device) -> Backend:
    """Build, load and try the kernels on `device`, or raise `Unavailable` with the reason."""
    if torch.version.hip:
        raise Unavailable("the kernels are for NVIDIA GPUs, and this is a ROCm build of torch")
    if reason := devices.unusable_gpus().get(f"cuda:{device.index or 0}"):
        raise Unavailable(reason)
    with _unavailable_on_error("the CUDA driver bindings cannot be used"):
        # Only torch's Linux CUDA builds come with cuda.bindings, which these import.
        from segcli.backends.cuda import backend, launcher, trial

        gpu = launcher.Gpu(device.index or 0)
        capturing = gpu.capturing()
    if capturing:  # Not `Unavailable`, which would stand for the rest of the process.
        raise JobError("Cannot load the CUDA kernels during graph capture. Run the step once before it.")
    with _unavailable_on_error("the CUDA kernels did not build or load"):
        gpu.load_kernels()
    kernels = backend.CudaBackend(gpu)
    with _unavailable_on_error("the CUDA kernels failed their first-use check"):
        trial.compare_with_reference(kernels, device)
    return kernels


@contextmanager
def _unavailable_on_error(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:  # No fault of the kernels, and the caller may free some and retry.
        raise
    except ModuleNotFoundError as error:
        module = str(error.name).partition(".")[0]
        package = "cuda-bindings" if module == "cuda" else module
        raise Unavailable(f"the Python package {package} is missing; install it with pip") from error
    except Exception as error:  # The bindings raise many types when a library is missing.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise Unavailable(f"{what} ({cause})") from error
