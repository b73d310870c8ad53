"""Makes batches ahead of the training step, in other processes if asked.

torch's DataLoader reports a dead worker from a signal handler, in the middle of a step, when nothing
can be saved. This reports it between steps.
"""

import itertools
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset

from segcli.errors import JobError, first_line
from segcli.training.sampling.batches import Batch
from segcli.training.sampling.plans import Plan

SPARE_SLOTS = 2  # finished batches that can wait while every worker is busy
_CURE = "Use fewer train.workers; 0 loads in the training process."
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}
_work: tuple[Dataset[Any], list[Any]]  # set in each worker
Made = TypeVar("Made", Batch, Plan)


@contextmanager
def stream(
    batches: Dataset[Made], first: int, every: int, workers: int, pin: bool
) -> Iterator[Iterator[Made]]:
    """The batches or plans that start at samples `first`, `first + every`, and so on without end."""
    starts = itertools.count(first, every)
    if not workers:
        made = (batches[start] for start in starts)
        yield (batch.map(Tensor.pin_memory) for batch in made) if pin else made
        return
    slots = _shared_slots(batches[first], workers + SPARE_SLOTS)
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else None)
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, context, _start_worker, (batches, slots)) as pool:
        try:
            with _stop_signals_held():
                orders = deque(pool.submit(_fill, slot, next(starts)) for slot in range(len(slots)))

            def take() -> Made:
                try:
                    slot = orders.popleft().result()
                    batch = slots[slot].map(Tensor.pin_memory if pin else Tensor.clone)
                    orders.append(pool.submit(_fill, slot, next(starts)))
                except BrokenExecutor:
                    raise JobError(f"A loader process died, most often for lack of memory. {_CURE}") from None
                return batch

            yield (take() for _ in itertools.count())
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()


@contextmanager
def _stop_signals_held() -> Iterator[None]:
    """New workers inherit this, so no signal reaches them before they can ignore it."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _shared_slots(like: Made, count: int) -> list[Made]:
    try:
        return [like.map(lambda tensor: tensor.clone().share_memory_()) for _ in range(count)]
    except RuntimeError as error:
        raise JobError(
            f"The loader cannot get shared memory ({first_line(error)}). Enlarge /dev/shm. {_CURE}"
        ) from error


def _start_worker(*work: Any) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)
    # Ctrl-C and job schedulers signal every process; the trainer still needs these to finish its step.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_trainer, daemon=True).start()


def _end_with_trainer() -> None:
    trainer = multiprocessing.parent_process()
    assert trainer is not None
    trainer.join()
    os._exit(1)


def _fill(slot: int, start: int) -> int:
    batches, slots = _work
    for shared, made in zip(slots[slot], batches[start], strict=True):
        if shared is not None and made is not None:
            shared.copy_(made)
    return slot
