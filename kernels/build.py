"""Builds the CPU libraries, skipping those that are up to date.

It needs only the standard library, so that `setup.py` can run it. A library's file name holds a
digest of its sources and flags, so an outdated build is never loaded.
"""

import argparse
import hashlib
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE_DIR = Path(__file__).resolve().parent / "cpu"
LIBRARY_DIR = SOURCE_DIR / "lib"
SKIPPED_NOTE = "skipped.txt"
LIBRARIES = {"ops": SOURCE_DIR, "conv": SOURCE_DIR / "conv"}

_AVX2 = ["-mavx2", "-mfma"]
ISA_FLAGS = {
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    "avx2": _AVX2,
    "neon": ["-DSEG_NEON"],  # Every arm64 processor has it, so the compiler needs no switch.
    "portable": [],
}

_FLAGS = ["-std=c++17", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-math-errno", "-Wall"]
_OPTIMIZED = ["-O3", "-ffp-contract=fast"]
_SANITIZED = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class CompileError(Exception):
    """A working compiler refused the sources."""


def machine_isas(machine: str) -> list[str]:
    """The builds for a kind of processor, best first."""
    if machine.lower() in ("x86_64", "amd64"):
        return ["avx512", "avx2", "portable"]
    return ["neon", "portable"] if machine.lower() in ("aarch64", "arm64") else ["portable"]


HOST_ISAS = machine_isas(platform.machine())


def compiler() -> list[str]:
    """CXX may hold arguments. On Windows, its backslashes are those of a path."""
    command = os.environ.get("CXX") or "c++"
    return shlex.split(command.replace("\\", "\\\\") if sys.platform == "win32" else command)


def library_path(name: str, isa: str, sanitize: bool = False, folder: Path | None = None) -> Path:
    digest = hashlib.sha256(" ".join(_flags(isa, sanitize)).encode())
    for path in _with_headers(_sources(name)):
        digest.update(path.read_bytes())
    variant = f"{isa}_sanitized" if sanitize else isa
    return (folder or LIBRARY_DIR) / f"{name}-{variant}-{digest.hexdigest()[:12]}.so"


def build(
    names: Iterable[str] = tuple(LIBRARIES),
    isas: Iterable[str] = tuple(HOST_ISAS),
    sanitize: bool = False,
    folder: Path | None = None,
) -> str | None:
    """Returns None, or why nothing can be built on this machine. Raises CompileError."""
    folder = folder or LIBRARY_DIR
    wanted = {
        library_path(name, isa, sanitize, folder): (_sources(name), _flags(isa, sanitize))
        for isa in isas
        for name in names
        if _sources(name)
    }
    outdated = {path: recipe for path, recipe in wanted.items() if not path.exists()}
    if not outdated:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        if reason := _missing_compiler(Path(scratch)):
            (folder / SKIPPED_NOTE).write_text(reason)
            return reason
        (folder / SKIPPED_NOTE).unlink(missing_ok=True)
        print(f"Building {len(outdated)} C++ kernel libraries", file=sys.stderr)
        _build_all(outdated, Path(scratch))
    return None


def _build_all(recipes: dict[Path, tuple[list[Path], list[str]]], scratch: Path) -> None:
    def object_file(library: Path, source: Path) -> Path:
        return scratch / f"{library.stem}-{source.stem}.o"

    commands = [
        [*flags, "-c", source, "-o", object_file(library, source)]
        for library, (sources, flags) in recipes.items()
        for source in sources
    ]
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        list(pool.map(_compile, commands))
    for library, (sources, flags) in recipes.items():
        objects = [object_file(library, source) for source in sources]
        _compile([*flags, "-shared", *objects, "-o", scratch / library.name])
        (scratch / library.name).replace(library)
        for older in library.parent.glob(f"{library.name.rpartition('-')[0]}-*.so"):
            if older != library:
                older.unlink(missing_ok=True)


def _flags(isa: str, sanitize: bool) -> list[str]:
    return [*_FLAGS, *(_SANITIZED if sanitize else _OPTIMIZED), *ISA_FLAGS[isa]]


def _sources(name: str) -> list[Path]:
    return sorted(LIBRARIES[name].glob("*.cpp"))


def _with_headers(sources: list[Path]) -> list[Path]:
    files = list(sources)
    for path in files:  # Grows as headers are found.
        for include in re.findall(rb'^\s*#\s*include\s+"([^"]+)"', path.read_bytes(), re.MULTILINE):
            header = (path.parent / include.decode()).resolve()
            if header not in files and header.exists():
                files.append(header)
    return files


def _compile(arguments: Iterable[str | Path]) -> None:
    command = [*compiler(), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        raise CompileError(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
    sys.stderr.write(result.stderr)


def _missing_compiler(scratch: Path) -> str | None:
    """Tells a machine without the tools, which falls back, from an error in our sources."""
    probe = scratch / "probe.cpp"
    probe.write_text("#include <thread>\nvoid f() { std::thread([] {}).join(); }\n")
    try:
        _compile([*_FLAGS, "-shared", probe, "-o", scratch / "probe.so"])
    except OSError:
        return f"no C++ compiler `{compiler()[0]}` was found; install g++ or clang, or set CXX"
    except CompileError:
        return f"`{compiler()[0]}` cannot build C++17; install g++ or clang, or set CXX"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description="Build the CPU kernels that are out of date.")
    parser.add_argument("--library", action="append", choices=LIBRARIES, help="default: all")
    parser.add_argument("--isa", action="append", choices=HOST_ISAS, help="default: all")
    parser.add_argument("--sanitize", action="store_true", help="build with ASan and UBSan")
    options = parser.parse_args()
    try:
        reason = build(options.library or LIBRARIES, options.isa or HOST_ISAS, options.sanitize)
    except CompileError as error:
        sys.exit(str(error))
    if reason:
        print(f"The C++ kernels were not built: {reason}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
