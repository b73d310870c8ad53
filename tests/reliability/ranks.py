"""Two processes on loopback, and what they run. Child processes import this, so it stays light."""

import os
import pickle
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from scripts.reliability.processes import Child
from segcli import checkpoint
from segcli.config import compose
from segcli.data import IGNORE, open_dataset
from segcli.models import build
from segcli.models.loss import Criterion
from segcli.training import loop
from segcli.training.learning import recalibration
from segcli.training.learning.learner import Learner
from segcli.training.planning.footprint import Room
from segcli.training.processes.cluster import join
from segcli.training.processes.launch import STORE_VARIABLE
from segcli.training.recording.records import Records
from segcli.training.sampling.batches import Batch
from tests.reliability.helpers import DATA_SCAN, STEP, run_hooked

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
LOSSES = ("loss=nll", "loss=focal", "loss=focal loss.normalization=batch_size", "loss.size_average=false")


def run_pair(function, first, second=None):
    """Run `function` as ranks 0 and 1, each with its arguments. Returns the statuses and the outputs."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        shared = LOOPBACK | {STORE_VARIABLE: f"{folder}/store", "WORLD_SIZE": "2"}
        children = [
            stack.enter_context(Child(function, *arguments, env=shared | {"RANK": str(rank)}))
            for rank, arguments in enumerate((first, second or first))
        ]
        statuses, outputs = [child.wait() for child in children], [child.output for child in children]
        assert [child.session() for child in children] == [[], []]
        return statuses, outputs


def train_pair(*arguments, hooks=((), ())):
    return run_pair(run_hooked, (arguments, hooks[0]), (arguments, hooks[1]))


def four_batches():
    """With no pixel ignored, a third, most, and all."""
    generator, batches = torch.Generator().manual_seed(0), []
    for ignored in (0, 0.3, 0.9, 1):
        target = torch.randint(3, (2, 16, 16), generator=generator)
        target[torch.rand(target.shape, generator=generator) < ignored] = IGNORE
        batches.append(Batch(torch.randn(2, 3, 16, 16, generator=generator), target))
    return batches


def learn(settings, batches, cluster):
    """The loss, the gradients and the average's state. Each rank starts from weights of its own."""
    fixed = ["train.freeze_batch_norm=true", "train.weight_decay=0", "train.average=0.9"]
    config = compose([*settings.split(), *fixed])
    torch.manual_seed(cluster.rank)
    model = build("mini", 3, widths=[8, 16])
    for name, buffer in model.named_buffers():
        if name.endswith("running_var"):
            buffer.uniform_(0.5, 2)
    learner = Learner(model, Criterion(config.loss, [0.5, 1, 2]), config, torch.device("cpu"), cluster)
    (loss,) = cluster.sum(float(learner.backward(batches, 0)))
    return loss, {name: p.grad for name, p in model.named_parameters()}, learner.averaged.state_dict()


def learn_a_share(folder):
    with join() as cluster:
        share = four_batches()[2 * cluster.rank :][:2]
        torch.save([learn(settings, share, cluster) for settings in LOSSES], folder / f"{cluster.rank}.pt")


def train_and_keep_evaluations(arguments, folder):
    """Leaves the last evaluation in `folder`, and a mark for each process that saves a checkpoint."""
    publish, save = Records.publish, checkpoint.save

    def keeping(records, progress, evaluation=None):
        (folder / "evaluation").write_bytes(pickle.dumps(evaluation))
        publish(records, progress, evaluation)

    def marking(*given):
        (folder / f"writer-{os.environ['RANK']}").touch()
        save(*given)

    with mock.patch.object(Records, "publish", keeping), mock.patch.object(checkpoint, "save", marking):
        run_hooked(arguments, ())


def train_by_own_clock(arguments, seconds_per_step, folder):
    step, steps = Learner.step, []

    def counting(*given):
        steps.append(None)
        (folder / f"steps-{os.environ['RANK']}").write_text(str(len(steps)))
        return step(*given)

    started = time.monotonic()
    with (
        mock.patch.object(Learner, "step", counting),
        mock.patch.object(loop, "monotonic", lambda: started + seconds_per_step * len(steps)),
    ):
        run_hooked(arguments, ())


def train_and_recalibrate(arguments, hooks):
    """However short the run."""
    with mock.patch.object(recalibration, "STEPS_PER_BATCH", 1):
        run_hooked(arguments, hooks)


def train_on_own_copy(arguments, root):
    """As on a machine that has `root` at the data's path."""
    with mock.patch(DATA_SCAN, lambda config, *specs: open_dataset(replace(config, root=str(root)), *specs)):
        run_hooked(arguments, ())


def train_on_card(arguments, free):
    """The CPU stands in for a GPU with that many bytes free, of which a crop takes 20,000."""
    with mock.patch.object(Room, "measure", lambda *_: Room(free, 20_000)):
        run_hooked(arguments, ())


def torchrun(arguments):
    from torch.distributed.run import main

    main([str(argument) for argument in arguments])


def die_once(marker):
    if os.environ["RANK"] == "1" and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    # `-m segcli` for torchrun, except that rank 1 is killed once, in its sixth step.
    run_hooked(sys.argv[2:], [(STEP, 6, die_once, Path(sys.argv[1]))])
