"""Finds the best build of a C++ library that this processor can run."""

import functools
import os
import sys
from ctypes import CDLL, c_void_p, cast

import torch

from segcli import machine
from segcli.backends import announce_fallback
from segcli.backends.interface import Unavailable
from segcli.errors import UserError
from segcli.kernels import build

_OPENMP = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads"  # see threads.h
_USERS = {"ops": "layers on cpu", "conv": "convolutions on cpu"}


def usable_isas() -> list[str]:
    """The instruction sets that this processor has, best first, capped by SEGCLI_CPU_ISA."""
    isas = list(build.ISA_FLAGS)
    cap = os.environ.get("SEGCLI_CPU_ISA") or isas[0]
    if cap not in isas:
        raise UserError(f"SEGCLI_CPU_ISA is {cap!r}; set it to one of {', '.join(isas)}")
    # Only on x86 can a processor lack what was built for its kind.
    best = torch.backends.cpu.get_cpu_capability().lower()
    first = max(isas.index(cap), isas.index(best if best in isas else "neon"))
    return [isa for isa in isas[first:] if isa in build.HOST_ISAS]


def open_library(name: str, isa: str | None = None) -> tuple[CDLL, str]:
    """The library and its instruction set, or Unavailable.

    SEGCLI_CPU_SANITIZE=1 picks the sanitized build.
    """
    sanitize = os.environ.get("SEGCLI_CPU_SANITIZE") == "1"
    for candidate in [isa] if isa else usable_isas():
        path = build.library_path(name, candidate, sanitize)
        if path.exists():
            try:
                return _on_torchs_threads(CDLL(str(path))), candidate
            except OSError as error:
                raise Unavailable(f"{path.name} does not load: {error}") from error
    if any(build.LIBRARY_DIR.glob(f"{name}-*.so")):
        state = "were not built from their present sources"
    elif (note := build.LIBRARY_DIR / build.SKIPPED_NOTE).exists():
        state = f"were not built ({note.read_text()})"
    else:
        state = "are not built"
    raise Unavailable(f"the C++ kernels {state}; run `{sys.executable} -m segcli.kernels.build`")


def _on_torchs_threads(library: CDLL) -> CDLL:
    if runtime := machine.openmp():
        library.seg_use_openmp((c_void_p * 4)(*(cast(runtime[name], c_void_p) for name in _OPENMP)))
    return library


@functools.cache
def load_library(name: str) -> CDLL | None:
    """The best build of "ops" or "conv", or None after a one-line notice."""
    try:
        return open_library(name)[0]
    except Unavailable as reason:
        announce_fallback(_USERS[name], str(reason))
        return None
