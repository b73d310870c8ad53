"""Stops, faults and the clock during the recalibration and the validation that end a run."""

import shutil
import signal
import time

import pytest

from scripts.reliability.kill_check import differences
from segcli.errors import JobError
from segcli.training import loop
from segcli.training.learning import biases, recalibration
from tests.reliability import ranks
from tests.reliability.helpers import VALIDATED_IMAGE, before_call, fail, last, signal_self, stopping_after

BATCH = "segcli.training.sampling.batches.Batches.__getitem__"
SAMPLED = "segcli.training.learning.biases.sample"


@pytest.fixture(scope="module", autouse=True)
def short_runs_recalibrate():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recalibration, "STEPS_PER_BATCH", 1)
        patch.setattr(recalibration, "FEWEST_BATCHES", 2)
        yield


@pytest.fixture(scope="module", params=["train.average=0", "train.average=0.9"])
def runs(cli, command, tmp_path_factory, request, private_cache):
    """A whole run, and one that lacks only its last step."""
    whole, nearly = (tmp_path_factory.mktemp(name) / "run" for name in ("whole", "nearly"))
    assert cli(*command, request.param, "--out", whole).code == 0
    with stopping_after(7):
        cli(*command, request.param, "--out", nearly)
    return whole, nearly


@pytest.mark.parametrize(
    "hook",
    [
        (SAMPLED, 3, signal_self, signal.SIGTERM),
        (BATCH, 4, fail, JobError("A file has vanished.")),
        (VALIDATED_IMAGE, 7, signal_self, signal.SIGTERM),  # the first five are for the report
    ],
)
def test_a_run_that_is_cut_short_there_resumes_exactly(cli, runs, run, hook):
    whole, nearly = runs
    shutil.copytree(nearly, run)
    with before_call(*hook):
        assert cli("train", "--out", run, "--resume").code == 1
    saved = last(run)
    assert saved.step == 8 and saved.progress["history"][-1]["step"] == 4
    assert cli("train", "--out", run, "--resume").code == 0
    assert differences(run, whole) == []


def test_two_processes_with_frozen_parts_stop_there_together(command, run, tmp_path):
    def train(out, hooks=()):
        arguments = *command, "train.freeze=[0]", "train.val_every=8", "--out", out, "--resume"
        return ranks.run_pair(ranks.train_and_recalibrate, (arguments, ()), (arguments, hooks))[0]

    assert train(tmp_path / "whole") == [0, 0]
    assert train(run, [(SAMPLED, 3, signal_self, signal.SIGINT)]) == [130, 130]
    assert last(run).step == 8 and not last(run).progress["history"]
    assert train(run) == [0, 0]
    assert differences(run, tmp_path / "whole") == []


def test_slow_batches_do_not_overrun_the_time(cli, command, run, monkeypatch):
    sample, sampled = biases.sample, []

    def counting(*arguments):
        sampled.append(None)
        return sample(*arguments)

    monkeypatch.setattr(biases, "sample", counting)
    monkeypatch.setattr(loop, "monotonic", lambda: time.monotonic() + 3600 * len(sampled))
    assert cli(*command, "--out", run, "--time", "4h").code == 0
    assert len(sampled) == 4 and last(run).progress["history"][-1]["step"] == 8
