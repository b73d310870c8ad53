"""Compiles the kernels for real GPUs, then runs the same source on the CPU under sanitizers."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from segcli.backends.cuda import compiler
from segcli.backends.cuda.catalog import UNITS, Unit

from .faults import FAULTS

ARCHS = (75, 80, 90, 100)
EMULATED_ARCH = 80  # `emulated_arch` in libcuda.cpp
ROOT = Path(__file__).parents[2]
EMULATOR = Path(__file__).parent / "emulator"
GXX = ("g++", "-std=c++17", "-g1", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
ASAN_OPTIONS = (
    "detect_leaks=0",  # Python and torch keep much until they exit
    "malloc_context_size=0",
    "quarantine_size_mb=16",
    "malloc_fill_byte=255",  # so that an output left unwritten is NaN
    "max_malloc_fill_size=65536",
    "print_legend=0",
)
TESTS = (
    "tests/cuda/emulated",
    *(f"tests/ops/test_{op}.py" for op in ("pooling", "lrn", "losses", "kernels")),
)

_USAGE = re.compile(r"Function properties for (\w+)\s.*?(\d+) bytes stack frame, (\d+) bytes spill stores")


def local_memory(log: str) -> dict[str, int]:
    """From ptxas's log: the bytes that each function spills, or keeps on a stack, which is as slow."""
    found = _USAGE.findall(log.replace("\n", " "))
    return {symbol: max(int(stack), int(spills)) for symbol, stack, spills in found}


def run(fault: str | None) -> int:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="segcli-emulator-") as folder, ThreadPoolExecutor(2) as pool:
        scratch = Path(folder)
        os.environ["SEGCLI_CACHE_DIR"] = folder  # compile afresh, and leave the user's cache alone
        # The tests need one architecture's machine code. The rest compile while they run.
        driver = pool.submit(_build_driver, scratch, fault)
        problems = _compile_for(EMULATED_ARCH)
        driver.result()
        archs = [] if fault else [arch for arch in ARCHS if arch != EMULATED_ARCH]
        others = pool.submit(lambda: [problem for arch in archs for problem in _compile_for(arch)])
        if not problems and _run_tests(scratch) != 0:
            problems.append("the emulated run failed")
        problems += others.result()
    for problem in problems:
        print(f"FAILED: {problem}")
    if not problems:
        count = len({kernel for unit in UNITS for kernel in unit.kernels})
        names = ", ".join(f"sm_{arch}" for arch in sorted([EMULATED_ARCH, *archs]))
        print(f"Passed: {count} kernels compile for {names} without spills, and match the reference.")
    print(f"Took {time.monotonic() - started:.0f} s. Nothing ran on a GPU.")
    return int(bool(problems))


def _compile_for(arch: int) -> list[str]:
    return [problem for unit in UNITS for problem in _compile(unit, arch)]


def _compile(unit: Unit, arch: int) -> list[str]:
    try:
        program = compiler.cached_program(unit, arch)
    except compiler.CudaError as error:
        return [str(error)]
    usage = local_memory(program.log)
    return [
        f"{name} on sm_{arch}: {usage.get(signature.symbol, 'an unknown number of')} bytes of local memory"
        for name, signature in program.kernels.items()
        if usage.get(signature.symbol) != 0
    ]


def _build_driver(scratch: Path, fault: str | None) -> None:
    """Builds the stand-in libcuda.so.1, with every kernel in it."""
    sources = compiler.SOURCES
    if fault:
        sources = scratch / "planted"
        for part in ("cuda", "common"):
            shutil.copytree(compiler.SOURCES / part, sources / part)
        FAULTS[fault].plant(sources)
    includes = dict.fromkeys(f'#include "cuda/{unit.file}"' for unit in UNITS)
    exposed = dict.fromkeys(f"emulator::expose<{kernel}>();" for unit in UNITS for kernel in unit.kernels)
    lines = ['#include "shim.h"', *includes, "[[gnu::constructor]] static void expose_all() {", *exposed, "}"]
    (scratch / "kernels.cpp").write_text("\n".join(lines))
    files = scratch / "kernels.cpp", *EMULATOR.glob("*.cpp")
    output = "-shared", "-Wl,-soname,libcuda.so.1", "-o", scratch / "libcuda.so.1", "-ldl"
    if not shutil.which("g++") or subprocess.call([*GXX, "-I", EMULATOR, "-I", sources, *files, *output]):
        sys.exit("error: the emulator did not build. It needs g++ with libasan and libubsan.")


def _run_tests(scratch: Path) -> int:
    # ASan must come first to own malloc, so that every tensor gets red zones. It looks for
    # libstdc++ as it starts, to follow exceptions.
    preload = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "LD_PRELOAD": " ".join(preload),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(scratch), os.getenv("LD_LIBRARY_PATH")])),
        "ASAN_OPTIONS": ":".join(ASAN_OPTIONS),
        "OMP_NUM_THREADS": "1",
        "SEGCLI_EMULATOR": str(scratch),
        "SEGCLI_TEST_BACKEND": "scripts.gpu.standin:backend",
    }
    # Sanitizers write to the real stderr and end the process, so pytest must not hold that back.
    options = "-q", "-x", "--capture=sys", "--tb=short", "--show-capture=stdout", "-p", "no:cacheprovider"
    command = sys.executable, "-P", "-m", "pytest", *options, *TESTS
    return subprocess.call(command, cwd=ROOT, env=environment)
