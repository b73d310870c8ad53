"""Starts a run's stream of batches, which are made on its GPU if the images lie there."""

from collections.abc import Iterator
from contextlib import ExitStack

from segcli import machine
from segcli.training.preparation import Setup
from segcli.training.sampling.batches import Batch, Batches
from segcli.training.sampling.loader import stream
from segcli.training.sampling.resident import ResidentBatches, ResidentSet

MOST_WORKERS, MOST_PLANNING_WORKERS = 8, 3


def open_feed(setup: Setup, held: ExitStack) -> tuple[Iterator[Batch], Batches | ResidentBatches]:
    """This process's batches from where the run stands, and the undistorted ones for the recalibration."""
    cluster, device, split = setup.learner.cluster, setup.learner.device, setup.batches.split
    size, processes = setup.batches.batch_size, machine.local_processes()
    first, every = setup.progress.samples + cluster.rank * size, cluster.size * size
    cores, on_gpu = max(machine.usable_cores() // processes, 1), device.type == "cuda"
    resident = setup.resident and not setup.schedule.finished(setup.progress)
    if (workers := setup.template.config.train.workers) is None:
        # On a CPU the kernels already keep every core busy.
        workers = min(cores - 1, MOST_PLANNING_WORKERS if resident else MOST_WORKERS) if on_gpu else 0
    if not resident:
        split.budget.share_between(processes * (workers + 1))
        return held.enter_context(stream(setup.batches, first, every, workers, on_gpu)), setup.undistorted

    split.budget.share_between(processes)  # Only validation still draws on it.
    with cluster.showing("loading", len(split)) as bar:
        stored = ResidentSet.load(
            split, device, min(cores, MOST_WORKERS), None if bar is None else bar.advance
        )
    batches = ResidentBatches(setup.batches, stored)
    plans = held.enter_context(stream(batches.plans, first, every, workers, on_gpu))
    return map(batches.make, plans), ResidentBatches(setup.undistorted, stored)
