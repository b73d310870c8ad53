"""The training loop: steps, validations and saves, until the schedule ends or a signal asks to stop."""

import math
import operator
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import reduce
from time import monotonic

from torch import Tensor

from segcli import console, ops
from segcli.data import DataSpec, Split
from segcli.errors import UserError
from segcli.evaluation import Evaluation, evaluate
from segcli.training import faults
from segcli.training.batches import Batch
from segcli.training.learner import Learner
from segcli.training.monitor import Monitor
from segcli.training.progress import Progress
from segcli.training.records import SCORES, Records
from segcli.training.schedule import Schedule
from segcli.training.stopping import StopRequest

# Reading a loss waits for the GPU, so there it is done only now and then.
STEPS_PER_LOSS_READ = 20


class _Stopped(Exception):
    pass


@dataclass
class Loop:
    learner: Learner
    batches: Iterator[Batch]
    spec: DataSpec
    val: Split | None
    schedule: Schedule
    progress: Progress
    records: Records | None  # only the leader writes
    monitor: Monitor
    stop: StopRequest
    started: float  # the moment at which `progress.seconds` was 0
    stopped_by: int = 0  # the signal that all processes have agreed on
    _unread_losses: list[Tensor] = field(default_factory=list)

    def run(self) -> None:
        progress, schedule = self.progress, self.schedule
        self._agree()
        if progress.step == 0:
            progress.setup_seconds = progress.seconds
        self._saved_step, self._saved_seconds = progress.step, progress.seconds
        with self.monitor.showing():
            while not self.stopped_by and not schedule.finished(progress):
                if schedule.validation_due(progress):
                    self._validate()
                    continue
                self._step()
                if self._save_due() and not schedule.validation_due(progress):
                    self._save()
        if self.stopped_by:
            self._save()

    def _step(self) -> None:
        progress, config = self.progress, self.schedule.config
        try:
            batches = [next(self.batches) for _ in range(config.accumulate)]
        except UserError:
            # A file went missing between two steps, so all that was learnt can still be saved.
            if self.learner.cluster.size == 1 and progress.step > self._saved_step:
                self._save()
            raise
        self._unread_losses.append(self.learner.step(batches, self._rate(), progress.step))
        progress.step += 1
        progress.samples += len(batches[0][0]) * len(batches) * self.learner.cluster.size
        if self.learner.device.type == "cpu" or len(self._unread_losses) >= STEPS_PER_LOSS_READ:
            self._read_losses()
        self._agree()
        self.monitor.stepped(progress)

    def _rate(self) -> float:
        assert self.schedule.config.lr is not None
        return self.schedule.config.lr * self.schedule.rate(self.progress)

    def _agree(self) -> None:
        """Take the leader's clock and anyone's stop signal, so that all processes decide alike."""
        cluster = self.learner.cluster
        seconds = monotonic() - self.started if cluster.leads else 0.0
        seconds, signals, signalled = cluster.sum(seconds, self.stop.signal, bool(self.stop.signal))
        self.progress.seconds = seconds
        if signalled:
            self.stopped_by = round(signals / signalled)

    def _read_losses(self) -> None:
        if not self._unread_losses:
            return
        ops.check_labels()
        for loss in self.learner.cluster.sum(*map(float, self._unread_losses)):
            if not math.isfinite(loss):
                raise faults.diverged(self.progress.step)
            self.progress.loss_sum += loss
            self.progress.loss_steps += 1
            self.monitor.saw_loss(loss)
        self._unread_losses.clear()

    def _save_due(self) -> bool:
        config, progress = self.schedule.config, self.progress
        by_steps = config.save_every is not None and progress.step % config.save_every == 0
        return by_steps or progress.seconds - self._saved_seconds >= config.save_seconds

    def _save(self) -> None:
        self._read_losses()
        if self.records is not None:
            self.records.save(self.progress)
        self._saved_step, self._saved_seconds = self.progress.step, self.progress.seconds

    def _validate(self) -> None:
        progress, share, began = self.progress, self.schedule.share(self.progress), self.progress.seconds
        self._read_losses()
        line = {
            "step": progress.step,
            "epoch": round(progress.step / self.schedule.steps_per_epoch, 3),
            "lr": self._rate(),
            "train_loss": progress.loss_sum / progress.loss_steps,
        }
        try:
            evaluation = None if self.val is None else self._evaluate(self.val)
        except _Stopped:
            return self._agree()
        except UserError:
            if self.learner.cluster.size == 1:
                self._save()
            raise
        if evaluation is not None:
            scores = {name: getattr(evaluation, name) for name in SCORES}
            line |= {name: score if math.isfinite(score) else None for name, score in scores.items()}
        self._agree()
        progress.record(line | {"seconds": round(progress.seconds, 2)}, share)
        self._save()
        if self.records is not None:
            self.records.publish(progress, evaluation)
            self.records.log_scalars(progress.history[-1])
        self._agree()
        # The longest counts: only a new best score pays for the best checkpoint and the pictures.
        progress.validation_seconds = max(progress.seconds - began, progress.validation_seconds or 0)
        self.monitor.validated(progress, evaluation)
        return None

    def _evaluate(self, val: Split) -> Evaluation:
        learner, cluster = self.learner, self.learner.cluster
        cluster.share_buffers(learner.result)
        shard = range(cluster.rank, len(val), cluster.size)
        part = None
        with console.progress("validating", len(shard)) if cluster.leads else nullcontext() as bar:

            def advance() -> None:
                if self.stop.signal:
                    raise _Stopped
                if bar is not None:
                    bar.advance()

            try:
                options = {"boundary": False, "indices": shard, "advance": advance}
                part = evaluate(
                    learner.result, val, self.spec, learner.criterion, device=learner.device, **options
                )  # type: ignore[arg-type]
            except _Stopped:
                pass
        parts = [part for part in cluster.gather(part) if part is not None]
        if len(parts) < cluster.size:
            raise _Stopped
        return reduce(operator.add, parts)
