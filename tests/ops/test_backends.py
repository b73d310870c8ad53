"""Dispatch, the loader, the build and the allocator."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from segcli.kernels import build

from segcli import backends, ops
from segcli.backends import memory
from segcli.backends.cpu import library
from segcli.backends.interface import Unavailable
from segcli.backends.reference import REFERENCE
from segcli.errors import JobError, UserError
from segcli.ops import _pixel_loss

CPU = torch.device("cpu")


@pytest.fixture
def fresh_dispatch():
    caches = backends._native, backends.announce_fallback
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A tiny "ops" library with its own folders."""
    (tmp_path / "answer.h").write_text("constexpr int kAnswer = 42;\n")
    (tmp_path / "main.cpp").write_text(
        f'#include "{build.SOURCE_DIR}/threads.h"\n'
        '#include "answer.h"\nSEG_EXPORT int answer() { return kAnswer; }\n'
    )
    monkeypatch.setattr(build, "LIBRARIES", {"ops": tmp_path})
    monkeypatch.setattr(build, "LIBRARY_DIR", tmp_path / "lib")
    return tmp_path


def test_the_native_kernels_load_and_are_the_default():
    assert backends.describe()["cpu"] == ("native", f"C++ kernels, {library.usable_isas()[0]}")
    assert backends.select(torch.zeros(1)) is not REFERENCE
    with backends.use("reference"):
        assert backends.select(torch.zeros(1)) is REFERENCE
        assert backends.describe()["cpu"].path == "reference"
        assert not backends.native_enabled()
    assert backends.native_enabled()


def test_the_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("SEGCLI_CPU_ISA", "portable")
    assert library.open_library("ops")[1] == "portable"
    monkeypatch.setenv("SEGCLI_CPU_ISA", "sse")
    with pytest.raises(UserError, match="avx512, avx2, neon, portable"):
        library.open_library("ops")


@pytest.mark.parametrize(
    ("machine", "capability", "cap", "expected"),
    [
        ("x86_64", "AVX512", "", ["avx512", "avx2", "portable"]),
        ("x86_64", "AVX512", "avx2", ["avx2", "portable"]),
        ("AMD64", "DEFAULT", "", ["portable"]),
        ("aarch64", "DEFAULT", "", ["neon", "portable"]),
        ("arm64", "SVE256", "avx2", ["neon", "portable"]),
        ("aarch64", "SVE256", "portable", ["portable"]),
        ("ppc64le", "VSX", "", ["portable"]),
    ],
)
def test_each_processor_gets_the_builds_that_it_can_run(monkeypatch, machine, capability, cap, expected):
    monkeypatch.setattr(build, "HOST_ISAS", build.machine_isas(machine))
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setenv("SEGCLI_CPU_ISA", cap)
    assert library.usable_isas() == expected


def test_without_a_compiler_ops_work_and_say_why_once(project, fresh_dispatch, monkeypatch, capsys):
    monkeypatch.setenv("CXX", str(project / "absent"))
    assert "no C++ compiler" in build.build(["ops"], ["portable"])
    for _ in range(2):
        assert ops.avg_pool(torch.ones(1, 1, 2, 2), 2).item() == 1
    (notice,) = capsys.readouterr().err.splitlines()
    assert "plain torch" in notice
    assert "no C++ compiler" in notice
    assert backends.describe()["cpu"].path == "reference"


def test_an_outdated_library_is_refused_and_a_compile_error_is_shown(project):
    assert build.build(["ops"], ["portable"]) is None
    assert library.open_library("ops")[0].answer() == 42
    (project / "answer.h").write_text("constexpr int kAnswer = oops;\n")
    with pytest.raises(build.CompileError, match="oops"):
        build.build(["ops"], ["portable"])
    with pytest.raises(Unavailable, match=r"present sources.*segcli\.kernels\.build"):
        library.open_library("ops")


def test_a_compiler_on_windows_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(build, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setenv("CXX", r'"C:\Program Files\LLVM\clang++.exe" -IC:\include')
    assert build.compiler() == [r"C:\Program Files\LLVM\clang++.exe", r"-IC:\include"]


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_kernels_run_on_torchs_threads():
    """Threads of their own would be gone after the call, and torch would then add one."""
    program = (
        "import os, torch; from segcli import ops; torch.set_num_threads(3); x = torch.empty(1, 8, 128, 128);"
        "count = lambda: print(len(os.listdir('/proc/self/task')));"
        "count(); ops.lrn(x, 3); count(); x.sin(); count()"
    )
    before, ours, both = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert before + 2 == ours == both


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="clang++ is not installed")
def test_the_kernels_pass_with_clang_and_no_openmp():
    script = Path(__file__).parents[2] / "scripts/clang-check"
    subprocess.run([script], env=os.environ | {"PYTHON": sys.executable}, check=True)


@pytest.mark.slow
def test_the_kernels_are_clean_under_asan_and_ubsan():
    assert build.build(["ops"], library.usable_isas(), sanitize=True) is None
    runtimes = [
        subprocess.check_output([*build.compiler(), f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    variables = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "SEGCLI_CPU_SANITIZE": "1",
    }
    command = [sys.executable, Path(__file__).with_name("sanitized_run.py")]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("_sanitized-") == len(library.usable_isas())


def test_a_gpus_bad_label_flag_is_made_outside_the_callers_thread_and_modes(monkeypatch):
    """torch.compile's CUDA graphs own whatever the calling thread allocates."""
    threads, to = [], torch.Tensor.to
    monkeypatch.setattr(_pixel_loss, "_bad_label_flags", {})
    monkeypatch.setattr(torch.Tensor, "to", lambda *call: threads.append(threading.get_ident()) or to(*call))
    with torch.inference_mode():
        flag = _pixel_loss._bad_label_flag(torch.device("meta"))
    assert not flag.is_inference()
    assert flag is _pixel_loss._bad_label_flag(flag.device)
    assert len(threads) == 1 and threads != [threading.get_ident()]


def test_a_gpus_bad_label_flag_is_not_made_during_graph_capture(monkeypatch):
    monkeypatch.setattr(_pixel_loss, "_bad_label_flags", {})
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(JobError, match="once before"):
        _pixel_loss._bad_label_flag(torch.device("cuda", 0))


def test_check_labels_reports_a_set_flag_once(monkeypatch):
    monkeypatch.setattr(_pixel_loss, "_bad_label_flags", {"cuda:1": torch.ones(1, dtype=torch.int32)})
    with pytest.raises(ValueError, match="cuda:1 holds a label"):
        ops.check_labels()
    ops.check_labels()


def test_large_outputs_reuse_memory_but_never_share_it():
    memory.release()
    shape = (1, 3, 512, 512)
    first = memory.empty(shape, torch.float32, CPU, channels_last=True).fill_(1)
    assert first.is_contiguous(memory_format=torch.channels_last)
    view = first[0, 1]
    del first
    second = memory.empty(shape, torch.float32, CPU).fill_(2)
    assert (view == 1).all()
    del second
    halves = [memory.empty((3, 256, 512), torch.float32, CPU) for _ in range(2)]
    assert all((half == 2).all() for half in halves)  # Fresh pages would hold zeros.
    del halves
    assert (memory.empty(shape, torch.float32, CPU) == 2).all()
    memory.release()
    assert (memory.empty(shape, torch.float32, CPU) == 0).all()


def test_large_outputs_can_be_changed_in_place():
    x = torch.ones(1, 4, 512, 512, requires_grad=True)
    ops.avg_pool(x, 2).mul_(8).sum().backward()
    assert (x.grad == 2).all()
