"""The processes that share a run. With one process, every method does next to nothing."""

import os
import secrets
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from segcli import console, devices
from segcli.errors import JobError, UserError, first_line
from segcli.training.processes import faults
from segcli.training.processes.launch import STORE_VARIABLE, process_count

T = TypeVar("T")


@dataclass
class Cluster:
    """Decisions travel over gloo on the CPU, so that agreeing never waits for a GPU."""

    rank: int = 0
    size: int = 1
    common_error: UserError | JobError | None = None  # the one that every process has raised

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files and prints."""
        return self.rank == 0

    def pick_device(self, name: str) -> torch.device:
        device = devices.pick(name)
        if self.size > 1 and device.type != "cpu":
            index, found = (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0)), devices.available()
            if f"cuda:{index}" not in found:
                raise UserError(
                    f"Each process needs a CUDA GPU of its own, but cuda:{index} is not among "
                    f"{', '.join(found)}. Start fewer processes, or use device=cpu."
                )
            device = torch.device("cuda", index)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        return device

    def showing(self, label: str, total: float) -> AbstractContextManager[console.Bar | None]:
        """A progress bar, in the leader only."""
        return console.progress(label, total) if self.leads else nullcontext()

    def gradient_group(self, device: torch.device) -> Any:
        return dist.new_group(backend="nccl") if device.type == "cuda" and dist.is_nccl_available() else None

    def sum(self, *values: float) -> list[float]:
        return self._reduce(values, "SUM")

    def max(self, *values: float) -> list[float]:
        return self._reduce(values, "MAX")

    def _reduce(self, values: tuple[float, ...], operation: str) -> list[float]:
        if self.size == 1:
            return list(values)
        result = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(result, getattr(dist.ReduceOp, operation))
        return result.tolist()

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    @contextmanager
    def together(self) -> Iterator[None]:
        """Wait for all processes to finish the block, which must not communicate. If one fails, all do."""
        own = None
        try:
            with faults.explained():
                yield
        except (UserError, JobError) as error:
            own = error
        if not self.max(own is not None)[0]:
            return
        errors = self.gather(own)
        first = next(filter(None, errors))
        if len(set(map(str, errors))) > 1 and any(errors[1:]):
            distinct = {str(error): rank for rank, error in enumerate(errors) if error is not None}
            first = type(first)("\n".join(f"Process {rank}: {text}" for text, rank in distinct.items()))
        self.common_error = first
        raise first

    def from_leader(self, work: Callable[[], T]) -> T:
        """Run `work` in the leader, and hand its result or its error to every process."""
        with self.together():
            result: list[Any] = [work() if self.leads else None]
        if self.size > 1:
            dist.broadcast_object_list(result)
        return result[0]

    @torch.no_grad()
    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            ours = list(tensors)
            for own, theirs in zip(ours, self.from_leader(lambda: [t.cpu() for t in ours]), strict=True):
                own.copy_(theirs)

    def restarted(self) -> bool:
        """Whether torchrun has started the job again. Only nodes that saw a failure count it."""
        return self.max(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))[0] > 0


@contextmanager
def join() -> Iterator[Cluster]:
    """Join the processes that torchrun or `--devices` started, if any.

    Launchers end all processes once one has exited. So errors are printed here, before any can leave.
    """
    if process_count() == 1:
        yield Cluster()
        return
    cluster = _connect()
    try:
        with faults.explained():
            yield cluster
            dist.barrier()
    except (UserError, JobError) as error:
        if error is not cluster.common_error:
            console.error(f"Process {cluster.rank}: {error}")
        else:
            if cluster.leads:
                console.error(str(error))
            with suppress(RuntimeError):
                dist.barrier()
        raise SystemExit(2 if isinstance(error, UserError) else 1) from None
    except Exception:
        traceback.print_exc()
        raise SystemExit(1) from None
    finally:
        dist.destroy_process_group()


def _connect() -> Cluster:
    try:
        rank, size = int(os.environ["RANK"]), process_count()
        if file := os.environ.get(STORE_VARIABLE):
            store: dist.Store = dist.FileStore(file, size)
        else:
            store = next(dist.rendezvous("env://"))[0]
            store = dist.PrefixStore(fresh_prefix(store, rank, size), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    except (KeyError, ValueError) as error:
        raise UserError(
            f"WORLD_SIZE asks for several processes, but their environment is incomplete ({error}). "
            "Start them with torchrun or --devices, or unset WORLD_SIZE."
        ) from None
    except RuntimeError as error:
        raise JobError(
            f"Cannot reach the other training processes ({first_line(error)}). "
            "Check that all have started, and that GLOO_SOCKET_IFNAME names a network that they share."
        ) from error
    return Cluster(rank, size)


def fresh_prefix(store: Any, rank: int, size: int) -> str:
    """A key prefix that all processes share, and that no earlier attempt has used.

    torchrun keeps its store over restarts, and gloo would dial the dead processes' addresses in it.
    The restart count will not do, as it can differ between nodes.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"segcli/asks/{rank}", token)
        prefix = store.get(f"segcli/answer/{token}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    prefix, deadline = f"segcli/{token}", time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{prefix}/joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("timed out")
        for other in range(1, size):
            store.set(f"segcli/answer/{store.get(f'segcli/asks/{other}').decode()}", prefix)
        time.sleep(0.05)
    return prefix
