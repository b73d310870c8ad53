"""Builds kernels/cuda with NVRTC, which comes with torch: no toolkit or driver is needed."""

import base64
import contextlib
import hashlib
import json
import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from segcli.backends.cuda.catalog import Unit
from segcli.errors import JobError, UserError
from segcli.files import atomic_write, cache_folder

SOURCES = Path(str(resources.files("segcli.kernels")))

_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\((.*?)\)", re.DOTALL)
_PARAMETER = re.compile(r"\.param\s+(?:\.align\s+\d+\s+)?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")


class CudaError(JobError):
    """NVRTC or the driver refused a request."""


@dataclass(frozen=True)
class Signature:
    symbol: str
    widths: tuple[int, ...]  # bytes of each parameter


@dataclass(frozen=True)
class Program:
    cubin: bytes
    kernels: dict[str, Signature]
    log: str  # holds ptxas's count of registers and spills


def compile_unit(unit: Unit, arch: int) -> Program:
    """Compile every kernel of `unit` to machine code for `sm_<arch>`."""
    path = SOURCES / "cuda" / unit.file
    program = _checked(nvrtc.nvrtcCreateProgram(path.read_bytes(), unit.file.encode(), 0, [], []))
    try:
        for name in unit.kernels:
            _checked(nvrtc.nvrtcAddNameExpression(program, name.encode()))
        options = [
            f"--gpu-architecture=sm_{arch}",
            f"--include-path={SOURCES}",
            "--std=c++17",
            "--ptxas-options=-v",
        ]
        # Where there is a driver, NVRTC keeps a cache of its own, and a hit there has no ptxas log.
        if nvrtc.nvrtcVersion()[1:] >= (12, 9):
            options.append("--no-cache")
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _read(program, "ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CudaError(f"NVRTC cannot build {unit.file} for sm_{arch}: {log or status.name}")
        widths = parameter_widths(_read(program, "PTX").decode())
        kernels = {}
        for name in unit.kernels:
            symbol = _checked(nvrtc.nvrtcGetLoweredName(program, name.encode())).decode()
            kernels[name] = Signature(symbol, widths[symbol])
        return Program(_read(program, "CUBIN"), kernels, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def parameter_widths(ptx: str) -> dict[str, tuple[int, ...]]:
    """Each kernel's parameter sizes, so that no launcher has to repeat its kernel's types."""
    return {
        symbol: tuple(int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(text))
        for symbol, text in _ENTRY.findall(ptx)
    }


def cached_program(unit: Unit, arch: int) -> Program:
    """`compile_unit`, remembered on disk. A damaged or read-only cache costs only time."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(_cache_path(unit, arch).read_text())
        cubin = base64.b64decode(stored["cubin"])
        if hashlib.sha256(cubin).hexdigest() == stored["sha256"]:
            kernels = {k: Signature(s, tuple(w)) for k, (s, w) in stored["kernels"].items()}
            return Program(cubin, kernels, stored["log"])
    program = compile_unit(unit, arch)
    with contextlib.suppress(UserError, JobError):
        _store(program, unit, arch)
    return program


def _store(program: Program, unit: Unit, arch: int) -> None:
    record = {
        "cubin": base64.b64encode(program.cubin).decode(),
        "sha256": hashlib.sha256(program.cubin).hexdigest(),
        "kernels": {name: (s.symbol, s.widths) for name, s in program.kernels.items()},
        "log": program.log,
    }
    path = _cache_path(unit, arch)
    with atomic_write(path) as temporary:
        temporary.write_text(json.dumps(record))


def _cache_path(unit: Unit, arch: int) -> Path:
    digest = hashlib.sha256(repr((unit.kernels, nvrtc.nvrtcVersion()[1:])).encode())
    for path in sorted([*SOURCES.glob("cuda/*.cu*"), *SOURCES.glob("common/*.h"), Path(__file__)]):
        digest.update(path.read_bytes())
    name = f"{unit.source}-{unit.element}-sm_{arch}-{digest.hexdigest()[:16]}.json"
    return cache_folder("cuda") / name


def _read(program: Any, what: str) -> bytes:
    buffer = b" " * _checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program))
    if len(buffer) <= 1:  # only the terminator, and Python shares one-byte objects
        return b""
    _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, buffer))
    return buffer


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CudaError(f"NVRTC failed with {result[0].name}")
    return result[-1]
