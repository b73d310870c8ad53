"""Several processes over gloo, all on loopback."""

import pickle
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from scripts.reliability.kill_check import differences
from scripts.reliability.processes import Child, wait_until
from segcli.data import open_dataset
from segcli.errors import UserError
from segcli.evaluation import evaluate
from segcli.models.loss import Criterion
from segcli.training.processes import launch
from segcli.training.processes.cluster import Cluster, fresh_prefix
from segcli.training.processes.stopping import StopRequest
from segcli.training.sampling.batches import Batch
from tests.conftest import TINY
from tests.reliability import ranks
from tests.reliability.helpers import STEP, VALIDATED_IMAGE, fail, last, metrics, signal_self, start
from tests.reliability.ranks import LOOPBACK, run_pair, train_pair

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def pair_run(command, tmp_path_factory):
    """The reference command's run on two processes."""
    folder = tmp_path_factory.mktemp("pair")
    statuses, outputs = run_pair(
        ranks.train_and_keep_evaluations, ([*command, "--out", folder / "run"], folder)
    )
    assert statuses == [0, 0] and "× 2 processes" in outputs[0] and outputs[1] == "", outputs
    return folder / "run"


def test_gradients_equal_those_of_one_process_on_the_joined_batch(tmp_path):
    statuses, outputs = run_pair(ranks.learn_a_share, [tmp_path])
    assert statuses == [0, 0], outputs
    images, targets, *_ = zip(*ranks.four_batches(), strict=True)
    joined = Batch(torch.cat(images), torch.cat(targets))
    expected = [ranks.learn(settings, [joined], Cluster()) for settings in ranks.LOSSES]
    for rank in range(2):
        for ours, (loss, gradients, average) in zip(
            torch.load(tmp_path / f"{rank}.pt"), expected, strict=True
        ):
            assert ours[0] == pytest.approx(loss, rel=1e-5)
            for name, gradient in gradients.items():
                assert (ours[1][name] - gradient).norm() < 1e-4 * gradient.norm(), name
            torch.testing.assert_close(ours[2], average, rtol=0, atol=0)


def test_one_process_writes_and_the_confusion_matrix_is_that_of_one_process(pair_run):
    assert [mark.name for mark in pair_run.parent.glob("writer-*")] == ["writer-0"]
    saved, shared = last(pair_run), pickle.loads((pair_run.parent / "evaluation").read_bytes())
    val = open_dataset(saved.config.data, saved.spec).splits["val"]
    criterion = Criterion(saved.config.loss, saved.class_weights)
    alone = evaluate(saved.model, val, saved.spec, criterion, device=torch.device("cpu"), boundary=False)
    assert sorted(image.index for image in shared.images) == list(range(5))
    assert shared.confusion.tolist() == alone.confusion.tolist() and (alone.predicted > 0).sum() > 1
    assert metrics(pair_run)[-1]["mean_iou"] == alone.mean_iou
    assert metrics(pair_run)[-1]["loss"] == pytest.approx(alone.loss)


def test_all_processes_take_the_batch_that_the_fullest_card_has_room_for(tiny_data, tmp_path):
    train = "train", "--data", tiny_data, "--out", tmp_path / "run", *TINY
    train += "train.batch_size=null", "train.crop=8", "train.max_steps=2"
    statuses, outputs = run_pair(ranks.train_on_card, (train, 10**9), (train, 900_000))
    assert statuses == [0, 0] and "so they stay there" in outputs[0], outputs
    assert last(tmp_path / "run").config.train.batch_size == 16  # 32 where both have room


def test_two_processes_see_the_samples_of_one_with_twice_the_batch(cli, command, run, own_data, tmp_path):
    """Also with fewer validation images than processes."""
    for file in own_data.glob("*/val/*.png"):
        if file.stem != "0016":
            file.unlink()
    shared = (*command, "--data", own_data, "train.freeze_batch_norm=true", "train.max_steps=2")
    assert train_pair(*shared, "--out", run)[0] == [0, 0]
    assert cli(*shared, "--out", tmp_path / "alone", "train.batch_size=8").code == 0
    (two,), (one,) = metrics(run), metrics(tmp_path / "alone")
    assert two["train_loss"] == pytest.approx(one["train_loss"], rel=1e-3) and two["epoch"] == one["epoch"]


def test_processes_whose_clocks_differ_stop_together_within_the_time(command, run, tmp_path):
    arguments = [*(word for word in command if "max_steps" not in str(word)), "--out", run, "--time", "10h"]
    statuses, outputs = run_pair(
        ranks.train_by_own_clock, (arguments, 600, tmp_path), (arguments, 3600, tmp_path)
    )
    assert statuses == [0, 0], outputs
    assert {int(mark.read_text()) for mark in tmp_path.glob("steps-*")} == {last(run).step}
    # Steps take an hour, and up to two are kept back for the last step and the validation.
    assert 7 * 3600 < metrics(run)[-1]["seconds"] <= 10 * 3600


@pytest.mark.parametrize(("point", "step"), [((STEP, 3), 3), ((VALIDATED_IMAGE, 1), 4)])
def test_a_signal_to_one_process_stops_all_and_they_resume_exactly(command, pair_run, run, point, step):
    late = ("segcli.cli.train._show_how_to_resume", 1, signal_self, signal.SIGTERM)  # as from a slow launcher
    hooks = ([late], [(*point, signal_self, signal.SIGINT)])
    statuses, outputs = train_pair(*command, "--out", run, hooks=hooks)
    assert statuses == [130, 130] and f"saved at step {step}" in outputs[0] and outputs[1] == ""
    assert train_pair("train", "--out", run, "--resume", "train.workers=1")[0] == [0, 0]
    assert differences(run, pair_run) == []


def test_another_number_of_processes_is_named(stopped):
    statuses, outputs = train_pair("train", "--out", stopped, "--resume")
    assert statuses == [0, 0] and "Changing processes from 1 to 2" in outputs[0]
    assert last(stopped).progress["samples"] == 5 * 4 + 3 * 8


@pytest.mark.parametrize(
    ("setting", "status", "words"),
    [
        ("train.lrr=1", 2, "There is no setting"),
        ("loss.class_weights=[1,2]", 2, "has 2 entries"),
        ("train.sync_batch_norm=true", 2, "needs CUDA GPUs"),
        ("train.lr=1e30", 1, "NaN or infinite"),
    ],
)
def test_a_mistake_that_all_meet_is_printed_once(command, run, setting, status, words):
    statuses, outputs = train_pair(*command, "--out", run, setting)
    assert statuses == [status, status] and outputs[1] == ""
    assert outputs[0].count(words) == outputs[0].count("error:") == 1 and "Process" not in outputs[0]


def test_a_file_that_one_process_misses_is_named_and_costs_no_step(command, run):
    hook = ("segcli.training.sampling.batches.Batches.__getitem__", 4, fail, UserError("Cannot read x.png."))
    statuses, outputs = train_pair(*command, "--out", run, hooks=([], [hook]))
    assert statuses == [2, 2] and "Process 1: Cannot read x.png." in outputs[0] and last(run).step == 3


@pytest.mark.parametrize(
    ("error", "words"), [(MemoryError(), "Memory ran out"), (KeyError("a bug"), "a bug")]
)
def test_a_process_that_fails_inside_a_step_prints_its_own_error(command, run, error, words):
    statuses, outputs = train_pair(*command, "--out", run, hooks=([], [(STEP, 6, fail, error)]))
    assert statuses == [1, 1] and words in outputs[1] and last(run).step == 4
    assert "Lost contact" in outputs[0] and "Traceback" not in outputs[0]


def test_machines_with_different_data_are_refused(command, run, data, own_data):
    for file in own_data.glob("*/train/0003.png"):
        file.unlink()
    arguments = [*command, "--out", run]
    statuses, outputs = run_pair(ranks.train_on_own_copy, (arguments, data), (arguments, own_data))
    assert statuses == [2, 2] and "see different data" in outputs[0]


def test_a_restart_never_reuses_store_keys():
    store, prefixes = dist.HashStore(), []
    for order in ([0, 1, 2], [0, 2, 1], [2, 1, 0]):
        with ThreadPoolExecutor(3) as pool:
            prefixes += set(pool.map(lambda rank: fresh_prefix(store, rank, 3), order))
    assert len(prefixes) == len(set(prefixes)) == 3


@pytest.mark.slow
def test_two_torchrun_nodes_go_on_from_the_checkpoint_after_a_killed_rank(command, pair_run, run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = shlex.split(
        f"--nnodes 2 --max-restarts 4 --local-addr 127.0.0.1 "
        f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{port}"
    )
    program = ["-m", "tests.reliability.ranks", tmp_path / "killed", *command, "--out", run]
    with ExitStack() as stack:
        nodes = []
        for hosts in (1, 0):
            arguments = [*options, f"--rdzv-conf=is_host={hosts}", f"--log-dir={tmp_path}", *program]
            nodes.append(Child(ranks.torchrun, arguments, env=LOOPBACK | {"PYTHONPATH": str(ROOT)}))
            stack.enter_context(nodes[-1])
        assert [node.wait() for node in nodes] == [0, 0], [node.output for node in nodes]
    assert (tmp_path / "killed").exists() and f"Resuming {run} at step 4" in (run / "train.log").read_text()
    assert differences(run, pair_run) == []


@pytest.mark.slow
def test_devices_starts_two_processes_and_ctrl_c_leaves_none(command, run):
    endless = ("train.max_steps=100000", "train.workers=1")
    with start(*command, *endless, "--out", run, "--devices", "2", env=LOOPBACK) as child:
        wait_until(lambda: "kept" in child.output or not child.running(), "the first validation")
        assert len(child.session()) == 5, child.output
        child.signal_group(signal.SIGINT)
        assert child.wait() == 130 and child.session() == []
        output = child.output
    assert output.count("Stopped and saved") == 1 and "Traceback" not in output and "error" not in output
    assert f"saved at step {last(run).step}." in output
    assert output.endswith(f"train --out {run} --resume --devices 2\n")


def test_the_launcher_names_a_killed_process_and_does_not_wait_for_a_stuck_one(monkeypatch, capsys):
    monkeypatch.setattr(launch, "GRACE_SECONDS", 0)
    command = [sys.executable, "-c", "input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as stuck:
        with subprocess.Popen(command, stdin=subprocess.PIPE) as killed:
            killed.kill()
        assert launch._wait([stuck, killed], StopRequest()) == 1
        stuck.kill()
    assert "Process 1 was ended by SIGKILL" in capsys.readouterr().err


def test_an_incomplete_environment_is_explained(cli, command, run, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    finished = cli(*command, "--out", run)
    assert finished.code == 2 and "RANK" in finished.err and "torchrun" in finished.err
