"""The processes that share a run. With one process, every method does next to nothing."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from segcli import devices
from segcli.errors import JobError, UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    """Decisions travel over gloo on the CPU, so that agreeing never waits for a GPU."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files and prints."""
        return self.rank == 0

    def pick_device(self, name: str) -> torch.device:
        device = devices.pick(name)
        if self.size > 1 and device.type == "cuda":
            device = devices.pick(f"cuda:{(device.index or 0) + int(os.environ.get('LOCAL_RANK', 0))}")
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def gradient_group(self, device: torch.device) -> Any:
        return dist.new_group(backend="nccl") if device.type == "cuda" and dist.is_nccl_available() else None

    def sum(self, *values: float) -> list[float]:
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total)
        return total.tolist()

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` in the leader, and hand its result or its error to every process."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome[0] = work()
            except (UserError, JobError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    def share_buffers(self, model: nn.Module) -> None:
        """Give every process the leader's batch-norm statistics, which are the ones that get saved."""
        if self.size > 1:
            ours = list(model.buffers())
            for buffer, theirs in zip(ours, self.from_leader(lambda: [b.cpu() for b in ours]), strict=True):
                buffer.copy_(theirs)


def restarted() -> bool:
    """Whether torchrun has started this process again after a failure."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0


@contextmanager
def join() -> Iterator[Cluster]:
    """Join the processes that torchrun or `--devices` started, if any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Cluster()
        return
    dist.init_process_group("gloo")
    try:
        yield Cluster(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
