"""Chooses, call by call, between the native kernels and the plain-torch reference."""

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from segcli import console
from segcli.backends.interface import Backend, Unavailable
from segcli.backends.reference import REFERENCE

__all__ = ["Route", "describe", "native_enabled", "select", "use"]

# Each has `load(device: torch.device) -> Backend`, which may raise Unavailable.
_NATIVE_MODULES = {"cpu": "segcli.backends.cpu", "cuda": "segcli.backends.cuda"}

_forced: Backend | None = None


class Route(NamedTuple):
    """`path` is "native", "reference", or None where there is no such device."""

    path: str | None
    reason: str


@contextmanager
def use(backend: str | Backend) -> Iterator[None]:
    """Runs ops on "auto", on "reference", or on the given back end.

    It holds for the whole process, because autograd runs backward passes on its own threads.
    """
    global _forced
    previous = _forced
    if not isinstance(backend, str):
        _forced = backend
    elif backend in ("auto", "reference"):
        _forced = REFERENCE if backend == "reference" else None
    else:
        raise ValueError(f"backend must be 'auto' or 'reference', not {backend!r}")
    try:
        yield
    finally:
        _forced = previous


def native_enabled() -> bool:
    """False inside `use("reference")`."""
    return _forced is not REFERENCE


def select(tensor: torch.Tensor) -> Backend:
    """The back end for this tensor's device and dtype. Each fallback is announced once."""
    if _forced is REFERENCE:
        return REFERENCE
    backend = _forced or _native(tensor.device)
    if isinstance(backend, Unavailable):
        announce_fallback(f"layers on {tensor.device}", str(backend))
    elif tensor.dtype in backend.dtypes:
        return backend
    else:
        announce_fallback(f"{tensor.dtype} layers on {tensor.device}", "no kernels for that dtype")
    return REFERENCE


def describe() -> dict[str, Route]:
    """Which path float32 tensors take on each kind of device, and why."""
    routes = {"cpu": _route(torch.device("cpu")), "cuda": Route(None, "no CUDA device")}
    if torch.cuda.is_available():
        routes["cuda"] = _route(torch.device("cuda", torch.cuda.current_device()))
    if torch.backends.mps.is_available():
        routes["mps"] = _route(torch.device("mps", 0))
    return routes


@functools.cache
def announce_fallback(what: str, reason: str) -> None:
    """Says once that `what` (a plural) is left to torch."""
    console.warn(f"{what} run on plain torch, which is slower: {reason}")


def _route(device: torch.device) -> Route:
    if _forced is REFERENCE:
        return Route("reference", "backend=reference was asked for")
    backend = _forced or _native(device)
    if isinstance(backend, Unavailable):
        return Route("reference", str(backend))
    return Route("native", backend.name)


@functools.cache
def _native(device: torch.device) -> Backend | Unavailable:
    if device.type not in _NATIVE_MODULES:
        return Unavailable(f"there are no kernels for {device.type} devices")
    try:
        backend: Backend = importlib.import_module(_NATIVE_MODULES[device.type]).load(device)
    except Unavailable as reason:
        return reason
    return backend
