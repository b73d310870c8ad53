"""Quotas and memory limits, read from cgroup files that the tests write."""

import os
import pickle
import subprocess
import sys

import pytest
import torch

import segcli
from segcli import machine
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
