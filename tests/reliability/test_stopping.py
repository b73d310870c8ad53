import itertools
import os
import shlex
import signal
import time

import pytest

from scripts.reliability.kill_check import differences
from scripts.reliability.processes import wait_until
from segcli import console
from segcli.training import loop
from segcli.training.processes import stopping
from tests.reliability.helpers import (
    DATA_SCAN,
    STEP,
    VALIDATED_IMAGE,
    before_call,
    fail,
    last,
    signal_group,
    signal_self,
    start,
)


@pytest.mark.parametrize(
    ("number", "status", "point", "step"),
    [
        (signal.SIGINT, 130, (STEP, 3), 3),
        (signal.SIGTERM, 1, (STEP, 6), 6),
        (signal.SIGHUP, 1, (STEP, 1), 1),
        (signal.SIGINT, 130, (VALIDATED_IMAGE, 2), 4),
        (signal.SIGTERM, 1, ("segcli.checkpoint.save", 1), 4),
    ],
)
def test_a_signal_to_the_group_saves_and_prints_a_command_that_resumes(
    cli, command, reference, tmp_path, number, status, point, step
):
    run = tmp_path / "my run"
    with start(*command, "--out", run, "train.workers=2", hooks=[(*point, signal_group, number)]) as child:
        assert child.wait() == status, child.output
        assert child.session() == []
        output = child.output
    assert f"saved at step {step}" in output and "Traceback" not in output
    assert last(run).step == step
    assert cli(*shlex.split(output.splitlines()[-1])[1:]).code == 0
    assert differences(run, reference) == []


def test_a_validation_is_left_halfway(cli, command, run):
    with (
        before_call(VALIDATED_IMAGE, 1, signal_self, signal.SIGINT),
        before_call(VALIDATED_IMAGE, 2, fail, AssertionError("went on validating")),
    ):
        assert cli(*command, "--out", run).code == 130
    assert last(run).step == 4 and last(run).progress["history"] == []


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 1)])
def test_a_signal_during_set_up_ends_it_at_once(cli, command, run, number, status):
    handler = signal.getsignal(number)
    with before_call(DATA_SCAN, 1, signal_self, number):
        finished = cli(*command, "--out", run)
    assert finished.code == status and "before the first step" in finished.err
    assert not run.exists() and signal.getsignal(number) == handler


def ctrl_c_twice():
    signal_self(signal.SIGINT)
    signal_self(signal.SIGINT)


@pytest.mark.parametrize(("pause", "step"), [(0.1, 6), (5, 4)])
def test_a_second_ctrl_c_skips_the_save_unless_it_is_an_echo(cli, command, run, monkeypatch, pause, step):
    monkeypatch.setattr(stopping, "monotonic", itertools.count(1, pause).__next__)
    with before_call(STEP, 6, ctrl_c_twice):
        assert cli(*command, "--out", run).code == 130
    assert last(run).step == step


def test_nohup_keeps_its_meaning():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stopping.stop_requests(patient=True) as stop:
            signal_self(signal.SIGHUP)
            assert stop.pending() == 0
    finally:
        signal.signal(signal.SIGHUP, previous)


def test_the_death_of_the_launcher_counts_as_sigterm(monkeypatch):
    with stopping.stop_requests(watch_parent=True) as watching, stopping.stop_requests() as alone:
        assert watching.pending() == 0
        monkeypatch.setattr(os, "getppid", lambda: -1)
        assert (watching.pending(), alone.pending()) == (signal.SIGTERM, 0)


def test_loaders_end_when_the_trainer_is_killed(command, run):
    with start(*command, "--out", run, "train.workers=2", hooks=[(STEP, 2, time.sleep, 600)]) as child:
        wait_until(lambda: len(child.session()) == 3, "the loaders")
        child.kill()
        assert child.wait() == -signal.SIGKILL
        wait_until(lambda: not child.session(), "the loaders to end")


def test_saves_happen_by_the_clock(cli, command, run, monkeypatch):
    late = []
    monkeypatch.setattr(loop, "monotonic", lambda: time.monotonic() + sum(late))
    with before_call(STEP, 3, late.append, 1e5), before_call(STEP, 7, fail, MemoryError()):
        cli(*command, "--out", run, "train.val_every=100", "train.save_seconds=1e4")
    assert last(run).step == 3


def test_a_loader_outlives_a_signal_that_comes_as_it_starts(cli, command, run):
    with before_call("segcli.training.sampling.loader._start_worker", 1, signal_self, signal.SIGTERM):
        finished = cli(*command, "--out", run, "train.workers=1")
    assert finished.code == 0, finished.err


def lose_the_reader_of_stderr():
    """As when Ctrl-C ends the `tee` in `segcli train 2>&1 | tee log`, with a progress line due."""
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 2)
    console.PLAIN_LINE_SECONDS = 0


def test_a_stop_saves_although_nothing_can_be_printed(command, run):
    hooks = [(STEP, 3, lose_the_reader_of_stderr), (STEP, 3, signal_self, signal.SIGINT)]
    with start(*command, "--out", run, hooks=hooks) as child:
        assert child.wait() == 130
    assert last(run).step == 3 and "Stopped by SIGINT" in (run / "train.log").read_text()


@pytest.mark.parametrize("point", [(STEP, 3), (DATA_SCAN, 2)])
def test_a_stopped_sweep_prints_the_command_that_finishes_it(cli, command, run, point):
    with before_call(*point, signal_self, signal.SIGINT):
        stopped = cli(*command, "--out", run, "-m", "seed=1,2", "train.max_steps=2")
    assert stopped.code == 130
    finished = cli(*shlex.split(stopped.err.splitlines()[-1])[1:])
    assert finished.code == 0, finished.err
    assert [last(folder).step for folder in run.iterdir()] == [2, 2]
