"""The cores and the memory that this process may use, in a container or beside other programs."""

import ctypes
import math
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from time import monotonic, process_time, sleep

PROC = Path("/proc/self")
THREADS_VARIABLE = "OMP_NUM_THREADS"
SPIN_VARIABLE, SPIN_COUNT = "GOMP_SPINCOUNT", "10000"
LOAD_SECONDS = 0.5  # between looks at what other programs take
_threads_are_ours = False


def usable_cores() -> int:
    """The cores that the affinity allows, or fewer under a quota. Part of a core counts as one."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(allowed, _tightest(PROC, "cpu", _cpu_quota), _thread_limit()))


def usable_memory() -> int:
    """In bytes."""
    import psutil

    return int(min(psutil.virtual_memory().total, _tightest(PROC, "memory", _memory_limit)))


def release_freed_memory() -> None:
    """glibc keeps the aligned blocks that torch frees, and may never reuse one between lasting objects."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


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
    if sys.platform == "linux" and os.environ.get(SPIN_VARIABLE) == SPIN_COUNT:
        _start_watching(os.getpid())
    beyond_limit = chosen.isdecimal() and int(chosen) > _thread_limit()
    if by_torchrun := chosen == "1" and _torchrun_chose():
        cores = max(cores // local_processes(), 1)
    elif not beyond_limit and (chosen or cores >= (os.cpu_count() or 1)):
        return
    os.environ[THREADS_VARIABLE], _threads_are_ours = str(cores), True
    if torch := sys.modules.get("torch"):  # It has read the variable already.
        torch.set_num_threads(cores if by_torchrun else min(torch.get_num_threads(), cores))


def thread_setting(processes: int) -> dict[str, str]:
    """The environment in which that many child processes share the cores."""
    chosen = None if _threads_are_ours else os.environ.get(THREADS_VARIABLE)
    return {THREADS_VARIABLE: chosen or str(max(usable_cores() // processes, 1))}


def shorten_spinning() -> None:
    """OpenMP's threads spin for milliseconds before they sleep. It reads this when torch is imported."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault(SPIN_VARIABLE, SPIN_COUNT)


def openmp() -> ctypes.CDLL | None:
    """The functions of the OpenMP runtime that torch has loaded, if they go by GNU's names."""
    file = getattr(sys.modules.get("torch._C"), "__file__", None)
    return library if file and hasattr(library := ctypes.CDLL(file), "GOMP_parallel") else None


@cache
def _start_watching(pid: int) -> None:
    threading.Thread(target=_give_way, name="segcli-load", daemon=True).start()


def _give_way() -> None:
    """Stops the spinning while cores are short, when it takes one from the very thread that is waited for.

    GNU's OpenMP hardly spins while it has more threads than cores, so we park idle ones there. They end
    with the thread that made them. The threads that compute stay the same, and so do the results.
    """

    def park(runtime: ctypes.CDLL) -> None:
        spare = max(runtime.omp_get_num_procs() - sys.modules["torch"].get_num_threads(), 0)
        runtime.GOMP_parallel(runtime.omp_get_thread_num, None, spare + 2, 0)
        while _cores_are_short():
            pass

    with suppress(OSError, RuntimeError):  # no /proc, or no more threads
        while True:
            if _cores_are_short() and (runtime := openmp()):
                (parker := threading.Thread(target=park, args=(runtime,), daemon=True)).start()
                parker.join()


def _cores_are_short() -> bool:
    """Whether, in the next moment, other programs leave fewer cores than torch has threads."""

    import psutil

    def left_seconds() -> float:
        cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
        return sum(times.idle + times.iowait + times.steal for times in cores) + process_time()

    allowed, began = os.sched_getaffinity(0), monotonic()
    before = left_seconds()
    sleep(LOAD_SECONDS)
    left = (left_seconds() - before) / (monotonic() - began)
    threads = getattr(sys.modules.get("torch"), "get_num_threads", int)()
    return threads > 1 and left < min(threads, len(allowed)) - 0.4


def _torchrun_chose() -> bool:
    """It gives each of several processes one thread, unless it was itself started with a number."""
    import psutil

    with suppress(psutil.Error):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return THREADS_VARIABLE not in psutil.Process(os.getppid()).environ()
    return False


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
