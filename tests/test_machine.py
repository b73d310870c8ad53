"""Quotas and memory limits, read from cgroup files that the tests write."""

import multiprocessing
import os
import pickle
import subprocess
import sys
from types import FunctionType, SimpleNamespace

import psutil
import pytest
import torch

import segcli
from segcli import checkpoint, machine
from segcli.config.data import DataConfig
from segcli.data import open_dataset
from segcli.data.loading import MemoryBudget
from tests.conftest import TINY

CORES, MIB = 64, 1 << 20
V2 = ("0::/pod/job", "/ {}/unified rw shared:9 - cgroup2 cgroup2 rw")
V1 = (
    "4:memory:/pod/job\n3:cpuset:/\n2:cpu,cpuacct:/pod/job\n0::/",
    "/ {}/cpuset rw - cgroup cgroup rw,cpuset",
    "/ {}/cpu rw - cgroup cgroup rw,cpu,cpuacct",
    "/ {}/memory rw - cgroup cgroup rw,memory",
    "/ {}/unified rw - cgroup2 cgroup2 rw",
)
DOCKER_V1 = ("2:cpu:/docker/a:b", "/docker/a:b {}/cpu ro - cgroup cgroup rw,cpu")
OUTSIDE_THE_MOUNT = ("0::/../other", "/ {}/unified rw - cgroup2 cgroup2 rw")


def v1_quota(group, quota):
    return {f"{group}/cpu.cfs_quota_us": quota, f"{group}/cpu.cfs_period_us": 100000}


@pytest.fixture
def contain(tmp_path, monkeypatch):
    """Puts this process into made-up groups, on a machine with 64 cores."""

    def write(layout, files):
        groups, *mounts = layout
        folder = tmp_path / "c groups"
        escaped = str(folder).replace(" ", r"\040")
        mounts = ["/ / rw - ext4 /dev/vda rw", *(mount.format(escaped) for mount in mounts)]
        files = files | {"cgroup": groups, "mountinfo": "\n".join(f"30 20 0:26 {line}" for line in mounts)}
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{content}\n")
        monkeypatch.setattr(machine, "PROC", folder)
        return folder

    monkeypatch.setattr(os, "cpu_count", lambda: CORES)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(CORES)), raising=False)
    monkeypatch.setattr(machine, "_threads_are_ours", False)
    monkeypatch.setenv("OMP_NUM_THREADS", "")
    threads = torch.get_num_threads()
    yield write
    torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("layout", "files", "cores"),
    [
        (V2, {"unified/pod/job/cpu.max": "max 100000"}, CORES),
        (V2, {"unified/pod/job/cpu.max": "250000 100000"}, 3),
        (V2, {"unified/pod/job/cpu.max": "5000 100000"}, 1),
        (V2, {"unified/pod/job/cpu.max": "9900000 100000"}, CORES),
        (V2, {"unified/pod/job/cpu.max": "800000 100000", "unified/pod/cpu.max": "100000 50000"}, 2),
        (V2, {"unified/pod/job/cpu.max": "", "unified/cpu.max": "400000 100000"}, 4),
        (V2, {"unified/pod/other/cpu.max": "100000 100000"}, CORES),
        (V1, v1_quota("cpu/pod/job", -1), CORES),
        (V1, v1_quota("cpu/pod/job", -1) | v1_quota("cpu/pod", 600000), 6),
        (DOCKER_V1, v1_quota("cpu", 200000), 2),
        (OUTSIDE_THE_MOUNT, {"unified/cpu.max": "100000 100000"}, CORES),
        (("no groups",), {}, CORES),
    ],
)
def test_the_tightest_quota_above_the_process_counts(contain, layout, files, cores):
    contain(layout, files)
    assert machine.usable_cores() == cores


def test_the_affinity_counts_where_it_is_tighter(contain, monkeypatch):
    contain(V2, {"unified/pod/cpu.max": "800000 100000"})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5})
    assert machine.usable_cores() == 2


@pytest.mark.parametrize(
    ("layout", "files", "limit"),
    [
        (V2, {"unified/pod/job/memory.max": "max", "unified/pod/memory.max": 300 * MIB}, 300 * MIB),
        (V2, {"unified/pod/job/memory.max": 300 * MIB, "unified/pod/job/memory.high": 200 * MIB}, 200 * MIB),
        (V1, {"memory/pod/job/memory.limit_in_bytes": 100 * MIB}, 100 * MIB),
        (V1, {"memory/pod/job/memory.limit_in_bytes": 9223372036854771712}, None),
    ],
)
def test_the_tightest_memory_limit_counts(contain, layout, files, limit):
    contain(layout, files)
    assert machine.usable_memory() == (limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


@pytest.mark.parametrize(("gigabytes", "threads"), [(0.5, 1), (2.5, 2)])
def test_little_memory_means_few_images_decoded_at_once(contain, gigabytes, threads):
    contain(V2, {"unified/pod/memory.max": int(gigabytes * 1e9)})
    assert machine.decoding_threads() == threads


@pytest.mark.parametrize(("chosen", "threads"), [("", 1), ("2", 2)])
@pytest.mark.parametrize("job", ["load", "train"])
def test_the_functions_keep_to_the_quota_unless_the_user_chose(
    contain, tiny_run, tmp_path, monkeypatch, job, chosen, threads
):
    contain(V2, {"unified/pod/cpu.max": "100000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    torch.set_num_threads(2)
    if job == "load":
        segcli.load(tiny_run)
    else:
        with pytest.raises(segcli.UserError):
            segcli.train(tmp_path / "missing")
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize("chosen", ["", "2"])
def test_torch_asks_for_no_more_threads_than_openmp_grants(contain, monkeypatch, chosen):
    contain(V2, {})
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    torch.set_num_threads(2)
    machine.limit_threads()
    assert torch.get_num_threads() == 1


def test_a_command_sets_the_threads_before_any_library_reads_them(contain):
    folder = contain(V2, {"unified/pod/cpu.max": "100000 100000"})
    program = (
        "import atexit, os, pathlib, sys; from segcli import cli, machine; os.cpu_count = lambda: 64;"
        "assert 'numpy' not in sys.modules; machine.PROC = pathlib.Path(sys.argv[1]);"
        "atexit.register(lambda: print(os.environ['OMP_NUM_THREADS'])); cli.main(['info', '--help'])"
    )
    printed = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, check=True).stdout
    assert printed.split()[-1] == b"1"


def test_several_devices_share_the_quota_unless_the_user_chose(contain, monkeypatch):
    contain(V2, {"unified/pod/cpu.max": "800000 100000"})
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    machine.limit_threads()
    assert machine.thread_setting(4) == {"OMP_NUM_THREADS": "5"}
    monkeypatch.delenv("OMP_NUM_THREADS")
    machine.limit_threads()
    assert os.environ["OMP_NUM_THREADS"] == "8" and machine.thread_setting(4) == {"OMP_NUM_THREADS": "2"}


def test_only_the_default_image_cache_gives_way_to_a_limit(contain, tiny_data):
    contain(V2, {"unified/pod/memory.max": 2000 * MIB})
    default, chosen = (
        open_dataset(DataConfig(root=str(tiny_data), **setting)).everything.budget
        for setting in ({}, {"cache_mb": 900})
    )
    assert default.left == 500 * MIB and default.take(20 * MIB)
    for budget in (default, chosen):
        budget.share_between(5)
    assert (default.left, chosen.left) == (80 * MIB, 900 * MIB)
    assert pickle.loads(pickle.dumps(default)).left == 100 * MIB


def test_training_shares_the_cache_between_its_workers(cli, tiny_data, tmp_path, monkeypatch):
    shares = []
    monkeypatch.setattr(MemoryBudget, "share_between", lambda _, processes: shares.append(processes))
    cli("train", "--data", tiny_data, "--out", tmp_path, *TINY, "train.max_steps=1", "train.workers=2")
    assert max(shares) == 3


def test_a_batch_past_the_limit_is_refused(contain, cli, tiny_data, tmp_path):
    contain(V2, {"unified/pod/memory.max": 10**8})
    big = ("train.crop=1024", "train.max_steps=1")
    finished = cli("train", "--data", tiny_data, "--out", tmp_path / "run", *TINY, *big)
    assert finished.code == 2 and "may use 0.1 GB" in finished.err


def test_memory_is_known_without_sysconf(contain, monkeypatch):
    contain(("no groups",), {})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 << 30))
    monkeypatch.delattr(os, "sysconf")
    assert machine.usable_memory() == 8 << 30


@pytest.mark.slow
@pytest.mark.parametrize(("chosen", "threads"), [({}, "4"), ({"OMP_NUM_THREADS": "1"}, "1")])
def test_torchruns_one_thread_is_not_the_users_choice(contain, chosen, threads):
    folder = contain(V2, {"unified/pod/cpu.max": "800000 100000"})
    (script := folder / "rank.py").write_text(
        "import os, pathlib, sys; from segcli import machine; os.sched_getaffinity = lambda _: range(64);"
        "machine.PROC = pathlib.Path(sys.argv[1]); machine.limit_threads(); machine.limit_threads();"
        "pathlib.Path(sys.argv[1], 'rank' + os.environ['RANK']).write_text(os.environ['OMP_NUM_THREADS'])"
    )
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    subprocess.run([*torchrun, "--nproc-per-node=2", script, folder], env=inherited | chosen, check=True)
    assert [file.read_text() for file in folder.glob("rank?")] == [threads] * 2


@pytest.mark.parametrize(
    ("threads", "idle", "own", "short"),
    [(2, 0, 2, False), (2, 1, 1, False), (2, 0, 1.3, True), (2, 0.5, 0.5, True), (1, 0, 0.5, False)],
)
def test_cores_are_short_when_others_take_what_torch_needs(contain, monkeypatch, threads, idle, own, short):
    """A third core is idle, but this process may not use it."""
    clock = []

    def core_times(percpu):
        return [SimpleNamespace(idle=len(clock) * rate, iowait=0, steal=0) for rate in (idle, 0, 1)]

    # A copy, since a thread may be running the module's own.
    check = machine._cores_are_short
    fakes = {
        "sleep": clock.append,
        "monotonic": clock.__len__,
        "process_time": lambda: len(clock) * own,
    }
    monkeypatch.setattr("psutil.cpu_times", core_times)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    torch.set_num_threads(threads)
    assert FunctionType(check.__code__, check.__globals__ | fakes)() == short


FROZEN_DINOV2 = (
    *("model=dinov2", "model.encoder=test_vit", "model.pretrained=false", "model.widths=[8,8,8,8]"),
    *("train.freeze=[embedding,stage1,stage2,stage3,stage4]", "train.crop=32", "device=cpu"),
)
GIVING_WAY = """
import os, time, psutil, torch
from segcli import machine

def threads():
    return {thread.id for thread in psutil.Process().threads()}

def comes_to(status):
    for _ in range(200):
        x.sin()
        if all(time.sleep(0.03) or psutil.Process(worker).status() == status for _ in range(5)):
            return True

short, x = False, torch.empty(1 << 18)
machine._cores_are_short = lambda: time.sleep(0.01) or short
torch.set_num_threads(2)
before = threads()
x.sin()
(worker,) = threads() - before
machine._start_watching(os.getpid())
for short, status in ((False, "running"), (True, "sleeping"), (False, "running")):
    assert comes_to(status), (short, status)
"""


@pytest.mark.skipif(
    sys.platform != "linux" or machine.usable_cores() < 2, reason="needs GNU's OpenMP to spin"
)
def test_threads_stop_spinning_while_cores_are_short():
    """Left alone, this waiting thread would spin for ever."""
    subprocess.run(
        [sys.executable, "-c", GIVING_WAY], env=os.environ | {"GOMP_SPINCOUNT": "INFINITE"}, check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("cached_features", [False, True])
def test_spawned_loaders_give_the_same_run(cli, tiny_data, tmp_path, monkeypatch, cached_features):
    """macOS and Windows do not fork, so all that a loader process needs must be pickled."""
    spawn = multiprocessing.get_context("spawn")
    monkeypatch.setattr(multiprocessing, "get_context", lambda *_: spawn)
    for workers in "01":
        settings = (
            *(FROZEN_DINOV2 if cached_features else TINY),
            "train.max_steps=3",
            f"train.workers={workers}",
        )
        finished = cli("train", "--data", tiny_data, "--out", tmp_path / workers, *settings)
        assert finished.code == 0, finished.err
    ours, spawned = (checkpoint.load(tmp_path / workers).weights for workers in "01")
    assert all(torch.equal(ours[name], spawned[name]) for name in ours)
