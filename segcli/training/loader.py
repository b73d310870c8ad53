"""Makes batches ahead of the training step, in other processes if asked."""

import itertools
import signal
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from segcli.training.batches import Batch, Batches


def stream(batches: Batches, first: int, every: int, workers: int, pin: bool) -> Iterator[Batch]:
    """The batches that start at `first`, `first + every`, and so on without end."""
    loader = DataLoader(
        batches,
        batch_size=None,
        sampler=itertools.count(first, every),
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_leave_signals_to_the_trainer,
        generator=torch.Generator(),
    )
    for batch in loader:
        if isinstance(batch, Exception):
            raise batch
        yield batch[0], batch[1]


def _leave_signals_to_the_trainer(_: Any) -> None:
    # Ctrl-C and job schedulers signal every process; the trainer still needs these to finish its step.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
