"""NVRTC needs no GPU, so these use the real one."""

import functools
import json
import shutil
import struct
import sys
from unittest import mock

import pytest
import torch
from cuda.bindings import nvrtc

from scripts.gpu import instructions
from scripts.gpu.emulate import local_memory
from scripts.gpu.faults import FAULTS
from segcli.backends import cuda
from segcli.backends.cuda import compiler, launcher
from segcli.backends.cuda.catalog import Unit
from segcli.backends.interface import Unavailable

PROBE = Unit("probe", "float", ("probe",))
SIMPLE = "__global__ void probe(float* out) { *out = 1; }"


@pytest.fixture
def write_source(tmp_path, monkeypatch):
    (tmp_path / "cuda").mkdir()
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(tmp_path / "cache"))
    return (tmp_path / "cuda" / PROBE.file).write_text


@pytest.mark.parametrize("arch", [75, 100])
def test_widths_come_from_the_compiled_signature(write_source, arch):
    write_source("struct S { long long a[3]; }; __global__ void probe(float*, float, S, long long) {}")
    assert compiler.compile_unit(PROBE, arch).kernels["probe"].widths == (8, 4, 24, 8)


def test_arguments_take_the_parameters_type_or_are_refused():
    assert launcher.pack(2, 4) == struct.pack("f", 2.0)
    assert launcher.pack(-(2**40), 8) == struct.pack("q", -(2**40))
    assert launcher.pack(None, 8) == bytes(8)
    for argument, width in ((0.5, 8), ((1, 2), 24), (torch.zeros(1), 4)):
        with pytest.raises(TypeError, match=f"{width} bytes"):
            launcher.pack(argument, width)


def test_a_compile_error_names_the_file_and_the_cause(write_source):
    write_source("__global__ void probe() { missing(); }")
    with pytest.raises(compiler.CudaError, match=r"probe\.cu for sm_80.*missing"):
        compiler.compile_unit(PROBE, 80)


def test_spills_are_seen(write_source):
    write_source(SIMPLE)
    assert list(local_memory(compiler.compile_unit(PROBE, 80).log).values()) == [0]
    loads = "".join(f"const float v{i} = x[{i}];" for i in range(80))
    stores = "".join(f"x[{i}] = v{79 - i};" for i in range(80))
    write_source(f"__global__ void __launch_bounds__(1024, 2) probe(volatile float* x) {{{loads}{stores}}}")
    (spilled,) = local_memory(compiler.compile_unit(PROBE, 80).log).values()
    assert spilled > 0


@pytest.mark.skipif(not instructions.disassembler(), reason="there is no nvdisasm")
def test_the_2x2_kernels_store_whole_packs_and_a_split_would_be_seen(tmp_path, monkeypatch):
    assert instructions.split_stores(torch.float32, 90) == []
    for part in ("cuda", "common"):
        shutil.copytree(compiler.SOURCES / part, tmp_path / part)
    monkeypatch.setattr(compiler, "SOURCES", tmp_path)
    header, by_lane = tmp_path / "cuda/device.cuh", "for (int v = 0; v < V; ++v) to[v] = pack.lane[v];"
    header.write_text(header.read_text().replace("*reinterpret_cast<W*>(to) = word;", by_lane))
    problems = instructions.split_stores(torch.float32, 90)
    assert len(problems) == 10 and "unpool_2x2<float, true> on sm_90 stores [4] bytes, not [16]" in problems


@pytest.mark.parametrize(("version", "bypassed"), [((12, 8), False), ((12, 9), True), ((13, 0), True)])
def test_nvrtcs_own_cache_is_bypassed_where_it_has_one(write_source, monkeypatch, version, bypassed):
    """Its hits have no count of spills. It needs a driver, so only the request can be seen here."""
    write_source(SIMPLE)
    spy = mock.Mock(return_value=(nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION,))
    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", spy)
    monkeypatch.setattr(nvrtc, "nvrtcVersion", lambda: (nvrtc.nvrtcResult.NVRTC_SUCCESS, *version))
    with pytest.raises(compiler.CudaError):
        compiler.compile_unit(PROBE, 80)
    assert (b"--no-cache" in spy.call_args.args[2]) == bypassed


def test_the_cache_serves_only_whole_and_current_programs(write_source, tmp_path):
    write_source(SIMPLE)
    program = compiler.cached_program(PROBE, 80)
    (path,) = (tmp_path / "cache" / "cuda").iterdir()
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"log": "from the cache"}))
    assert compiler.cached_program(PROBE, 80) == compiler.Program(
        program.cubin, program.kernels, "from the cache"
    )

    for damaged in ("{", "[]", json.dumps(record | {"cubin": record["cubin"][:-8]})):
        path.write_text(damaged)
        assert compiler.cached_program(PROBE, 80).cubin == program.cubin
    assert compiler.cached_program(PROBE, 90).cubin != program.cubin
    write_source(SIMPLE.replace("1", "2"))
    assert compiler.cached_program(PROBE, 80).cubin != program.cubin


def test_a_cache_that_cannot_be_written_is_no_obstacle(write_source, tmp_path):
    write_source(SIMPLE)
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert compiler.cached_program(PROBE, 80).cubin.startswith(b"\x7fELF")


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_driver_the_reason_is_one_line():
    with pytest.raises(Unavailable, match="CUDA driver") as raised:
        cuda.load(torch.device("cuda", 0))
    assert "\n" not in str(raised.value)


def test_a_missing_platformdirs_is_not_blamed_on_cuda(monkeypatch):
    monkeypatch.delenv("SEGCLI_CACHE_DIR")
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    gpu = mock.Mock(arch=80, capturing=lambda: False)
    gpu.load_kernels = functools.partial(launcher.Gpu.load_kernels, gpu)
    monkeypatch.setattr(launcher, "Gpu", lambda index: gpu)
    with pytest.raises(Unavailable, match=r"^the Python package platformdirs is missing; install"):
        cuda.load(torch.device("cuda", 0))


def test_missing_bindings_are_named_as_pip_knows_them(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delitem(sys.modules, launcher.__name__)
    monkeypatch.delattr(cuda, "launcher")
    with pytest.raises(Unavailable, match="package cuda-bindings is missing"):
        cuda.load(torch.device("cuda", 0))


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_each_fault_still_has_its_place_in_the_source(fault):
    assert (compiler.SOURCES / fault.file).read_text().count(fault.right) == 1
