import ctypes
import multiprocessing.connection
import os
import resource
import shutil
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest
import torch

from scripts.reliability.kill_check import differences
from scripts.reliability.processes import Child, wait_until
from segcli.errors import JobError
from segcli.files import atomic_write
from segcli.training.learning.learner import Learner
from tests.reliability.helpers import DATA_SCAN, STEP, before_call, fail, last, run_hooked, start

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and namespaces")
NOT_PERMITTED = 77


def assert_resumes(cli, run, reference, step):
    assert last(run).step == step and not list(run.glob(".partial-*"))
    finished = cli("train", "--out", run, "--resume")
    assert finished.code == 0, finished.err
    assert differences(run, reference) == []


def outcome(child):
    with child:
        status = child.wait()
        assert child.session() == [] and "Traceback" not in child.output, child.output
        return status, child.output


def fill(disk):
    with suppress(OSError), (disk / "ballast").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def train_on_a_small_disk(command, disk, keep):
    """The disk is a tmpfs that only this process sees."""
    libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
    try:
        if libc.unshare(0x10000000 | 0x20000):  # new user and mount namespaces
            raise PermissionError
        for name, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:  # noqa: PTH123
                file.write(text)
        if libc.mount(b"small", bytes(disk), b"tmpfs", 0, b"size=4m"):
            raise PermissionError
    except OSError:
        sys.exit(NOT_PERMITTED)
    try:
        run_hooked([*command, "--out", disk / "run"], [(STEP, 6, fill, disk)])
    finally:
        shutil.copytree(disk / "run", keep)


@linux_only
def test_a_full_disk(cli, command, reference, run, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    status, output = outcome(Child(train_on_a_small_disk, command, disk, run))
    if status == NOT_PERMITTED:
        pytest.skip("this system allows no private tmpfs")
    assert status == 1 and "No space left on device" in output and "safe up to step 4" in output
    assert_resumes(cli, run, reference, 4)


def test_a_quota_that_cuts_a_checkpoint_short(cli, command, reference, run):
    quota = (STEP, 6, resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    status, output = outcome(start(*command, "--out", run, hooks=[quota]))
    assert status == 1 and f"Cannot write {run / 'last.safetensors'}: File too large" in output
    assert_resumes(cli, run, reference, 4)


def forbid_writing(folder):
    folder.chmod(0o555)
    if os.geteuid() == 0:  # Root ignores permissions until it gives up its capabilities.
        header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, none) == 0


@linux_only
def test_a_folder_that_is_unwritable_from_the_start(command, tmp_path):
    hook = (DATA_SCAN, 1, forbid_writing, tmp_path)
    status, output = outcome(start(*command, "--out", tmp_path / "run", hooks=[hook]))
    tmp_path.chmod(0o755)
    assert status == 2 and f"Cannot write {tmp_path / 'run'}: Permission denied" in output


@linux_only
def test_a_folder_that_turns_unwritable(cli, command, reference, run):
    status, output = outcome(start(*command, "--out", run, hooks=[(STEP, 6, forbid_writing, run)]))
    run.chmod(0o755)
    assert status == 2 and "last.safetensors: Permission denied" in output
    assert_resumes(cli, run, reference, 4)


@pytest.mark.parametrize(("workers", "after"), [(0, 2), (2, 1), (0, 4)])
def test_files_that_vanish_cost_no_step(cli, command, reference, run, own_data, workers, after):
    masks, away = own_data / "masks", own_data.parent / "away"
    settings = ("--data", own_data, "data.cache_mb=0", f"train.workers={workers}")
    with before_call(STEP, after, masks.rename, away):
        finished = cli(*command, "--out", run, *settings)
    step = last(run).step
    assert step == after or (workers and step > after)  # loaders are some batches ahead
    assert finished.code == 2 and str(masks) in finished.err and f"safe up to step {step}" in finished.err
    assert "Traceback" not in finished.err and str(masks) in (run / "train.log").read_text()
    away.rename(masks)
    assert_resumes(cli, run, reference, step)


def kill_a_loader():
    loader = multiprocessing.active_children()[0]
    loader.kill()
    multiprocessing.connection.wait([loader.sentinel])


def test_a_dead_loader_costs_no_step(cli, command, reference, run):
    status, output = outcome(
        start(*command, "--out", run, "train.workers=2", hooks=[(STEP, 2, kill_a_loader)])
    )
    assert status == 1 and "A loader process died" in output and "train.workers" in output
    assert last(run).step >= 2
    assert_resumes(cli, run, reference, last(run).step)


def test_too_little_shared_memory(cli, command, run):
    with before_call("torch.Tensor.share_memory_", 1, fail, RuntimeError("unable to allocate shared memory")):
        finished = cli(*command, "--out", run, "train.workers=1")
    assert finished.code == 1 and "/dev/shm" in finished.err and "train.workers" in finished.err


@pytest.mark.parametrize("spoilt", ["classifier.weight", "running_var"])
def test_nan_is_never_saved(cli, command, reference, run, monkeypatch, spoilt):
    """A NaN among batch norm's statistics does not even show in the training loss."""
    step = Learner.step

    def spoiling(learner, batches, lr, number, *rest):
        if number == 5:
            state = learner.model.state_dict()
            next(tensor for name, tensor in state.items() if name.endswith(spoilt)).fill_(torch.nan)
        return step(learner, batches, lr, number, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", spoiling)
        finished = cli(*command, "--out", run, "train.save_every=1")
    assert finished.code == 1 and "NaN or infinite by step 6" in finished.err and "train.lr" in finished.err
    assert_resumes(cli, run, reference, 5)


def test_a_rate_that_diverges_leaves_the_folder_free_for_another_try(cli, command, run):
    finished = cli(*command, "--out", run, "train.lr=1e30")
    assert finished.code == 1 and "NaN or infinite" in finished.err
    assert cli(*command, "--out", run).code == 0


def cap_memory():
    size = psutil.Process().memory_info().vms + (50 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (size, size))


@linux_only
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_memory_that_runs_out_in_a_step(command, run, backend):
    large = ("train.crop=512", "model.widths=[64,16]", f"backend={backend}")
    status, output = outcome(start(*command, *large, "--out", run, hooks=[(STEP, 1, cap_memory)]))
    assert status == 1 and "Memory ran out" in output and "train.batch_size" in output


def test_gpu_memory_that_runs_out(cli, command, reference, run):
    with before_call(STEP, 6, fail, torch.OutOfMemoryError("CUDA out of memory")):
        finished = cli(*command, "--out", run)
    assert finished.code == 1 and "Memory ran out" in finished.err and "safe up to step 4" in finished.err
    assert_resumes(cli, run, reference, 4)


def test_a_second_process_is_kept_out_until_the_first_is_dead(cli, command, reference, run):
    with start(*command, "--out", run, hooks=[(STEP, 5, time.sleep, 600)]) as first:
        wait_until(lambda: "kept" in first.output, "the first validation")
        second = cli("train", "--out", run, "--resume")
        assert second.code == 2 and f"Another process is training in {run}" in second.err
        assert cli(*command, "--out", run).code == 2
        first.kill()
        assert first.wait() == -signal.SIGKILL
    assert_resumes(cli, run, reference, 4)


def test_a_second_process_is_kept_out_before_the_first_checkpoint(cli, command, run):
    with start(*command, "--out", run, hooks=[(STEP, 1, time.sleep, 600)]) as first:
        wait_until(lambda: "recipe" in first.output, "the start")
        assert "Another process is training" in cli(*command, "--out", run).err


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path):
    file = tmp_path / "kept.txt"
    file.write_text("old")
    with pytest.raises(JobError, match=r"kept\.txt"), atomic_write(file) as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert file.read_text() == "old" and list(tmp_path.iterdir()) == [file]
