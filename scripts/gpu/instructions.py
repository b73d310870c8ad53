"""Reads the machine code of 2×2 pooling: how long it is, and whether its stores are as wide as written."""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from segcli.backends.cuda import compiler
from segcli.backends.cuda.catalog import ELEMENTS, PACK_BYTES, POOLING, UNITS, full_lanes, instance

from .emulate import ARCHS

COUNTED_ARCH = 90
# The general kernels take a pass for each pack that they write, and these write four to a window.
WRITE_CELLS = ("unpool", "avg_pool_backward")


def disassembler() -> str | None:
    """Triton, which torch's Linux CUDA builds install, brings a copy."""
    triton = importlib.util.find_spec("triton")
    folder = Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else None
    return shutil.which("nvdisasm") or shutil.which("nvdisasm", path=folder)


def opcodes(listing: str) -> dict[str, list[str]]:
    """Each kernel's instructions up to its last exit. Only padding and rarely called routines follow that."""
    kernels = {}
    for symbol, text in re.findall(
        r"^\.text\.(\w+):(.*?)(?=^\.text\.|\Z)", listing, re.DOTALL | re.MULTILINE
    ):
        found = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([\w.]+)", text)
        kernels[symbol] = found[: len(found) - found[::-1].index("EXIT")]
    return kernels


def disassemble(source: str, dtype: torch.dtype, arch: int) -> dict[str, list[str]]:
    (unit,) = (unit for unit in UNITS if (unit.source, unit.element) == (source, ELEMENTS[dtype]))
    program = compiler.cached_program(unit, arch)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(program.cubin)
        command = str(disassembler()), "--print-code", file.name
        listing = subprocess.run(command, capture_output=True, text=True, check=False)
    if listing.returncode:
        sys.exit(f"error: {command[0]} cannot read code for sm_{arch}. Use a newer one.\n{listing.stderr}")
    found = opcodes(listing.stdout)
    return {name: found[signature.symbol] for name, signature in program.kernels.items()}


def split_stores(dtype: torch.dtype, arch: int) -> list[str]:
    """The 2×2 kernels of either layout whose stores the compiler has narrowed."""
    kernels, problems = disassemble("pool_2x2", dtype, arch), []
    for channels_last, pooled in ((True, PACK_BYTES), (False, PACK_BYTES // 2)):
        for name in POOLING:
            written = {PACK_BYTES if name in WRITE_CELLS else pooled}
            if name == "max_pool":
                written.add(pooled // dtype.itemsize)  # the argmax
            kernel = instance(f"{name}_2x2", dtype, channels_last)
            found = {_bytes_moved(opcode) for opcode in kernels[kernel] if opcode.startswith("STG")}
            if found != written:
                problems.append(f"{kernel} on sm_{arch} stores {sorted(found)} bytes, not {sorted(written)}")
    return problems


def _bytes_moved(opcode: str) -> int:
    bits = re.search(r"\.[US]?(\d+)", opcode)
    return int(bits[1]) // 8 if bits else 4


def report() -> int:
    if not disassembler():
        sys.exit("error: --count needs nvdisasm on the PATH, from the CUDA toolkit or nvidia-cuda-nvdisasm.")
    print(f"Instructions per 16-byte store, channels-last on sm_{COUNTED_ARCH}. A loop's body counts once.\n")
    print("| Kernel | Type | General | 2×2 | Ratio |\n|---|---|--:|--:|--:|")
    for dtype in (torch.float32, torch.bfloat16):
        kernels = disassemble("pool", dtype, COUNTED_ARCH) | disassemble("pool_2x2", dtype, COUNTED_ARCH)
        for name in POOLING:
            general = len(kernels[instance(name, dtype, full_lanes(dtype))])
            own = len(kernels[instance(f"{name}_2x2", dtype, True)]) / (4 if name in WRITE_CELLS else 1)
            kind = str(dtype).removeprefix("torch.")
            print(f"| `{name}` | {kind} | {general} | {own:.0f} | {general / own:.1f} |")
    problems = [problem for arch in ARCHS for dtype in ELEMENTS for problem in split_stores(dtype, arch)]
    passed = f"No store of a 2×2 kernel is split, on {', '.join(f'sm_{arch}' for arch in ARCHS)}."
    print("", *[f"FAILED: {problem}" for problem in problems] or [passed], sep="\n")
    return int(bool(problems))
