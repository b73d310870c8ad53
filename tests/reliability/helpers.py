"""Makes things happen at an exact point of a run. Child processes import this, so it stays light."""

import itertools
import json
import os
import pkgutil
import signal
from contextlib import ExitStack, contextmanager
from unittest import mock

from scripts.reliability.processes import Child
from segcli import checkpoint, cli

STEP = "segcli.training.learning.learner.Learner.step"
VALIDATED_IMAGE = "segcli.evaluation.counting.confusion_matrix"
DATA_SCAN = "segcli.training.planning.request.open_dataset"
RENAME = "pathlib.Path.replace"

# No save by the clock, however slow the machine.
SHORT = ("train.max_steps=8", "train.val_every=4", "train.lr=0.01", "train.save_seconds=1e6")


@contextmanager
def before_call(target, number, action, *arguments):
    """Run `action(*arguments)` just before the `number`th call of `target`, counted from 1."""
    original, calls = pkgutil.resolve_name(target), itertools.count(1)

    def hooked(*args, **kwargs):
        if next(calls) == number:
            action(*arguments)
        return original(*args, **kwargs)

    with mock.patch(target, hooked):
        yield


def run_hooked(arguments, hooks):
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(before_call(*hook))
        cli.main([str(argument) for argument in arguments])


def start(*arguments, hooks=(), env=None):
    """A segcli command in a process of its own. Each hook holds the arguments of `before_call`."""
    return Child(run_hooked, arguments, hooks, env=env or {})


def signal_self(number):
    signal.raise_signal(number)


def signal_group(number):
    assert os.getsid(0) == os.getpid(), "only for a process that leads its own session"
    os.killpg(0, number)


def fail(error):
    raise error


def stopping_after(steps):
    return before_call(STEP, steps, signal_self, signal.SIGTERM)


def last(run):
    return checkpoint.load(run / checkpoint.LAST)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def with_splits(root, training):
    """Moves a generated set's first images into train/, and the others into val/."""
    for file in sorted(root.glob("*/*.png")):
        folder = file.parent / ("train" if int(file.stem) < training else "val")
        folder.mkdir(exist_ok=True)
        file.rename(folder / file.name)
    return root
