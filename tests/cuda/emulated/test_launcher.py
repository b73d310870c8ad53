import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda.bindings import driver

from scripts.gpu import parity, standin
from segcli import backends, ops
from segcli.backends.cuda import compiler, launcher
from segcli.backends.cuda.catalog import UNITS
from segcli.backends.interface import Loss, Sampling
from segcli.errors import JobError

X = torch.arange(16.0).view(1, 1, 4, 4)
MEANS = [[[[2.5, 4.5], [10.5, 12.5]]]]


@pytest.fixture
def side_stream(monkeypatch):
    monkeypatch.setattr(standin.streams, "handle", 0x7F00_0000_1000, raising=False)
    return standin.streams.handle


@pytest.fixture
def first_use(monkeypatch):
    """Sends CPU tensors down the road that a GPU's take, from the start."""
    monkeypatch.setattr("segcli.backends.cpu.load", lambda device: standin.load())
    backends._native.cache_clear()
    backends.announce_fallback.cache_clear()
    yield
    backends._native.cache_clear()


def test_first_use_tries_every_kernel_and_keeps_the_random_state(first_use, monkeypatch, capsys):
    launched, launch = set(), launcher.Gpu.launch
    monkeypatch.setattr(launcher.Gpu, "launch", lambda *call: (launched.add(call[1]), launch(*call)))
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert ops.avg_pool(X, 2).tolist() == MEANS
    assert launched == {kernel for unit in UNITS for kernel in unit.kernels}
    assert torch.equal(state, torch.get_rng_state())
    assert backends.describe()["cpu"] == ("native", "CUDA kernels, sm_80")
    assert capsys.readouterr().err == ""


def assert_falls_back_in_one_line(capsys, reason):
    assert ops.avg_pool(X, 2).tolist() == MEANS
    launches = standin.variable("launches").value
    assert ops.avg_pool(X, 2).tolist() == MEANS
    assert standin.variable("launches").value == launches
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning:") and reason in line
    route = backends.describe()["cpu"]
    assert route.path == "reference" and reason in route.reason


def test_a_wrong_result_at_first_use_falls_back(first_use, monkeypatch, capsys):
    pack = launcher.pack
    # The bug that the widths are there to prevent: a float that arrives as 0.
    monkeypatch.setattr(launcher, "pack", lambda value, width: bytes(4) if width == 4 else pack(value, width))
    assert_falls_back_in_one_line(capsys, "lrn in torch.float32 differs from the reference")


def test_a_gpu_that_nvrtc_does_not_know_falls_back(first_use, set_variable, capsys):
    set_variable("emulated_arch", 35)
    assert_falls_back_in_one_line(capsys, "NVRTC cannot build pool.cu for sm_35")


def test_a_module_that_the_driver_refuses_falls_back(first_use, monkeypatch, capsys):
    monkeypatch.setattr(launcher, "cached_program", lambda *_: compiler.Program(b"no cubin", {}, ""))
    assert_falls_back_in_one_line(capsys, "cuModuleLoadData failed with CUDA_ERROR_INVALID_IMAGE")


def test_first_use_during_capture_is_refused_but_not_for_good(first_use, side_stream, set_variable):
    loaded = standin.variable("modules_loaded").value
    set_variable("capturing_stream", side_stream, ctypes.c_void_p)
    with pytest.raises(JobError, match="once before"):
        ops.avg_pool(X, 2)
    assert standin.variable("modules_loaded").value == loaded
    set_variable("capturing_stream", -1, ctypes.c_void_p)
    assert backends.describe()["cpu"].path == "native"


def test_later_launches_load_nothing(kernels):
    loaded = standin.variable("modules_loaded").value
    ops.lrn(parity.make_input((1, 3, 2, 2), torch.bfloat16, "nchw_unaligned", X.device), 3)
    assert standin.variable("modules_loaded").value == loaded


def test_each_launch_takes_its_threads_current_stream(kernels, side_stream):
    last_stream = standin.variable("last_stream", ctypes.c_void_p)
    ops.avg_pool(X, 2)
    assert last_stream.value == side_stream
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(ops.avg_pool, X, 2).result().tolist() == MEANS
    assert last_stream.value is None


def test_each_device_has_its_own_modules_and_the_callers_context_is_restored(kernels):
    second = standin.load(1)
    with kernels.gpu._current():
        before = int(driver.cuCtxGetCurrent()[1])
        with backends.use(second):
            assert ops.avg_pool(X, 2).tolist() == MEANS
        assert standin.variable("last_device").value == 1
        assert int(driver.cuCtxGetCurrent()[1]) == before
    assert int(driver.cuCtxGetCurrent()[1]) == 0


def test_an_empty_grid_is_skipped_and_a_refused_launch_is_reported(kernels):
    launches = standin.variable("launches").value
    kernels.gpu.launch("loss_total", 0, (None, 0, None, None))
    with pytest.raises(compiler.CudaError, match="cuLaunchKernel failed with CUDA_ERROR_INVALID_VALUE"):
        kernels.gpu.launch("loss_total", 1, (None, 0, None, None), shared_bytes=1 << 20)
    assert standin.variable("launches").value == launches


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("label", [-2, 3, 2**32 + 1, -(2**63)])
def test_a_bad_label_sets_the_flag_and_makes_the_loss_nan(kernels, label, channels_last):
    scores, target = torch.zeros(1, 3, 2, 4), torch.zeros(1, 2, 4, dtype=torch.int64)
    flag, weight = torch.zeros(1, dtype=torch.int32), torch.ones(3)
    loss = Loss(True, 1.0, 2.0, 255, Sampling(0, 0, 1, 1), channels_last)
    assert kernels.loss(scores, target, weight, flag, None, loss)[0].isfinite() and not flag
    target[0, 1, 3] = label
    assert kernels.loss(scores, target, weight, flag, None, loss)[0].isnan() and flag
    gradient = torch.full_like(scores, torch.nan)
    kernels.loss_backward(torch.tensor(1.0), scores, target, weight, gradient, loss)
    assert gradient.isfinite().all() and (gradient == 0).sum() == 3
