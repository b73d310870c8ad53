"""The cores and the memory that this process may use: in a container, fewer than the machine has."""

import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

PROC = Path("/proc/self")
THREADS_VARIABLE = "OMP_NUM_THREADS"
_threads_are_ours = False


def usable_cores() -> int:
    """The cores that the affinity allows, or fewer under a quota. Part of a core counts as one."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _tightest(PROC, "cpu", _cpu_quota), _thread_limit()))


def usable_memory() -> int:
    """In bytes. Where the system does not tell, there is taken to be plenty."""
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 1 << 62
    return int(min(present, _tightest(PROC, "memory", _memory_limit)))


def decoding_threads() -> int:
    """Each may hold several copies of a large image, so it gets a gigabyte."""
    return max(min(min(usable_cores(), usable_memory() // 10**9) // local_processes(), 8), 1)


def local_processes() -> int:
    """How many training processes of this job share the machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def limit_threads() -> None:
    """Keeps torch, BLAS and onnxruntime to the usable cores, unless the user chose a number of threads."""
    global _threads_are_ours
    cores, chosen = usable_cores(), os.environ.get(THREADS_VARIABLE, "")
    beyond_limit = chosen.isdecimal() and int(chosen) > _thread_limit()
    if not beyond_limit and (chosen or cores >= (os.cpu_count() or 1)):
        return
    os.environ[THREADS_VARIABLE], _threads_are_ours = str(cores), True
    if torch := sys.modules.get("torch"):  # It has read the variable already.
        torch.set_num_threads(min(torch.get_num_threads(), cores))


def thread_setting(processes: int) -> dict[str, str]:
    """The environment in which that many child processes share the cores."""
    chosen = None if _threads_are_ours else os.environ.get(THREADS_VARIABLE)
    return {THREADS_VARIABLE: chosen or str(max(usable_cores() // processes, 1))}


def _thread_limit() -> float:
    """Torch's convolutions give wrong gradients when OpenMP grants them fewer threads than they ask for."""
    limit = os.environ.get("OMP_THREAD_LIMIT", "")
    return (limit.isdecimal() and int(limit)) or math.inf


@cache
def _tightest(proc: Path, controller: str, limit_of: Callable[[Path], float]) -> float:
    limits = [math.inf]
    with suppress(OSError, ValueError):
        for group in _groups(proc, controller):
            # A group without a limit lacks the file, or says `max` or -1.
            with suppress(OSError, ValueError):
                limits.append(limit_of(group))
    return min(limit for limit in limits if limit > 0)


def _groups(proc: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, whose limits hold too."""
    lines = (line.split(":", 2) for line in _lines(proc / "cgroup"))
    # Version 2 has one hierarchy, which names no controller.
    own = {name: PurePosixPath(path) for _, names, path in lines for name in names.split(",")}
    for line in _lines(proc / "mountinfo"):
        mount, _, system = line.partition(" - ")
        kind, *_, options = system.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            root, folder = map(_unescaped, mount.split(" ")[3:5])
            group = own.get("" if kind == "cgroup2" else controller)
            # A container may have only its own part of the hierarchy mounted.
            if group is not None and group.is_relative_to(root) and ".." not in group.parts:
                inside = group.relative_to(root)
                yield from (Path(folder, part) for part in (inside, *inside.parents))


def _lines(file: Path) -> list[str]:
    return os.fsdecode(file.read_bytes()).splitlines()


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cpu_quota(group: Path) -> float:
    names = ["cpu.max"] if (group / "cpu.max").exists() else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quota, period = b" ".join((group / name).read_bytes() for name in names).split()
    return int(quota) / int(period)


def _memory_limit(group: Path) -> float:
    """Past `memory.high` a process lives on, but crawls."""
    files = (group / name for name in ("memory.max", "memory.high", "memory.limit_in_bytes"))
    values = [file.read_bytes().strip() for file in files if file.exists()]
    return min((int(value) for value in values if value.isdigit()), default=math.inf)
