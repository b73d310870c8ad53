"""Work before the first step, shared between the processes and cut off by the clock."""

from collections.abc import Callable
from time import monotonic

from segcli.training.processes.cluster import Cluster


def share_out(
    label: str,
    work: Callable[[int], object],
    count: int,
    seconds: float,
    cluster: Cluster,
    all_need_all: bool = False,
) -> int:
    """Has the processes do `work(0)`, `work(1)` and so on. Returns how many were done when time was up."""
    began, done = monotonic(), 0
    with cluster.showing(label, 1.0) as bar:
        while done < count:
            with cluster.together():
                if done + cluster.rank < count:
                    work(done + cluster.rank)
            turn = range(done, done := min(done + cluster.size, count))
            if all_need_all:
                with cluster.together():
                    for number in set(turn) - {turn.start + cluster.rank}:
                        work(number)  # A look-up where the processes share a disk.
            spent = monotonic() - began
            if cluster.max(spent >= seconds)[0]:
                break
            if bar is not None:
                bar.update(max(done / count, spent / max(seconds, 1e-9)), f"{done} done")
    return done
