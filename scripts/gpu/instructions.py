"""Counts the machine instructions of channels-last 2×2 pooling, in the general kernels and in its own."""

import re
import shutil
import subprocess
import sys
import tempfile

import torch

from segcli.backends.cuda import compiler
from segcli.backends.cuda.catalog import ELEMENTS, POOLING, UNITS, full_lanes, instance

ARCH = 90
# The general kernels take a pass for each pack that they write, and these write four to a window.
WRITE_CELLS = ("unpool", "avg_pool_backward")


def opcodes(listing: str) -> dict[str, list[str]]:
    """Each kernel's instructions up to its last exit. Only padding and rarely called routines follow that."""
    kernels = {}
    for symbol, text in re.findall(
        r"^\.text\.(\w+):(.*?)(?=^\.text\.|\Z)", listing, re.DOTALL | re.MULTILINE
    ):
        found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([\w.]+)", text)
        kernels[symbol] = found[: len(found) - found[::-1].index("EXIT")]
    return kernels


def disassemble(dtype: torch.dtype) -> dict[str, list[str]]:
    kernels = {}
    for unit in UNITS:
        if unit.source.startswith("pool") and unit.element == ELEMENTS[dtype]:
            program = compiler.cached_program(unit, ARCH)
            with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
                file.write(program.cubin)
                found = opcodes(subprocess.check_output(["nvdisasm", "--print-code", file.name], text=True))
            kernels |= {name: found[signature.symbol] for name, signature in program.kernels.items()}
    return kernels


def report() -> int:
    if not shutil.which("nvdisasm"):
        sys.exit("error: --count needs nvdisasm on the PATH, from the CUDA toolkit or nvidia-cuda-nvdisasm.")
    print(f"Instructions on sm_{ARCH} for a window of 16-byte packs. A loop's body counts once.\n")
    print("| Kernel | Type | General | 2×2 | Ratio | 16-byte accesses, of all |\n|---|---|--:|--:|--:|--:|")
    for dtype in (torch.float32, torch.bfloat16):
        kernels = disassemble(dtype)
        for name in POOLING:
            general = len(kernels[instance(name, dtype, full_lanes(dtype))]) * (
                4 if name in WRITE_CELLS else 1
            )
            own = kernels[instance(f"{name}_2x2", dtype, True)]
            accesses = [opcode for opcode in own if opcode.startswith(("LDG", "STG"))]
            wide = f"{sum('.128' in opcode for opcode in accesses)} of {len(accesses)}"
            kind = str(dtype).removeprefix("torch.")
            print(f"| `{name}` | {kind} | {general:,} | {len(own)} | {general / len(own):.1f} | {wide} |")
    return 0
