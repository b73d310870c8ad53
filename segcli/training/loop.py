"""The training loop: steps, validations and saves, until the schedule ends or a signal asks to stop."""

import math
import operator
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import reduce
from time import monotonic

import torch
from torch import Tensor

from segcli import console, ops
from segcli.data import Split
from segcli.errors import JobError, UserError
from segcli.evaluation import Evaluation, evaluate
from segcli.evaluation.object_thresholds import ThresholdSearch, best_thresholds
from segcli.evaluation.scores import or_null
from segcli.training.learning import biases, recalibration
from segcli.training.learning.learner import Learner
from segcli.training.planning.schedule import Schedule
from segcli.training.processes import faults
from segcli.training.processes.stopping import StopRequest
from segcli.training.recording.monitor import Monitor
from segcli.training.recording.progress import Progress
from segcli.training.recording.records import SCORES, Records
from segcli.training.sampling.batches import Batch, Batches
from segcli.training.sampling.resident import ResidentBatches

# Reading a loss waits for the GPU, so there it is done only now and then.
STEPS_PER_LOSS_READ = 20


class _Stopped(Exception):
    pass


def _scores(evaluation: Evaluation) -> dict[str, float | None]:
    scores = {name: or_null(getattr(evaluation, name)) for name in SCORES if name != "object_f1"}
    scores |= {"images": evaluation.score.images, "strokes": int(evaluation.strokes)}
    scores |= evaluation.score.fields("mean_iou")
    if objects := evaluation.object_score:
        scores |= objects.fields("object_f1")
    if not evaluation.strokes:  # People draw strokes where they are sure, which would flatter the model.
        scores["temperature"] = evaluation.confidence.best_temperature
    return scores


@dataclass
class Loop:
    learner: Learner
    batches: Iterator[Batch]
    undistorted: Batches | ResidentBatches  # for the recalibration
    val: Split | None
    schedule: Schedule
    progress: Progress
    records: Records | None  # only the leader writes
    monitor: Monitor
    stop: StopRequest
    started: float  # the moment at which `progress.seconds` was 0
    stopped_by: int = 0  # the signal that all processes have agreed on
    _unread_losses: list[Tensor] = field(default_factory=list)
    _saved_step: int = 0
    _saved_seconds: float = 0.0

    def run(self) -> None:
        progress, schedule = self.progress, self.schedule
        self.stop.patient, self.stop.acknowledge = True, self.monitor.stopping
        if progress.step and schedule.finished(progress):
            self.monitor.finished_before(progress)
            return
        self._agree()
        if progress.step == 0:
            progress.setup_seconds = progress.seconds
        self._saved_step, self._saved_seconds = progress.step, progress.seconds
        with self.monitor.showing():
            while not self.stopped_by and not schedule.finished(progress):
                if schedule.validation_due(progress):
                    self._validate()
                else:
                    self._step()
                    if schedule.save_due(progress, progress.seconds - self._saved_seconds):
                        self._save()
            if self.stopped_by:
                self._save()

    def _step(self) -> None:
        progress = self.progress
        with self._saving_on_failure(), self.learner.cluster.together():
            batches = [next(self.batches) for _ in range(self.schedule.config.accumulate)]
        loss = self.learner.step(batches, self._rate(), progress.step, self.schedule.share(progress))
        self._unread_losses.append(loss)
        progress.step += 1
        progress.samples += len(batches[0].image) * len(batches) * self.learner.cluster.size
        if self.learner.device.type == "cpu" or len(self._unread_losses) >= STEPS_PER_LOSS_READ:
            self._read_losses()
        self._agree()
        if progress.step == 1 and self.schedule.on_gpu:
            # It compiles and times kernels. Taken for a usual step, it would end a timed run at once.
            progress.setup_seconds = progress.seconds
        self.monitor.stepped(progress)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """For work between two steps: when all processes fail in it, what was learnt can be saved."""
        try:
            yield
        except (UserError, JobError):
            if self.progress.step > self._saved_step:
                self._save()
            raise

    def _rate(self) -> float:
        assert self.schedule.config.lr is not None
        return self.schedule.config.lr * self.schedule.rate(self.progress)

    def _agree(self) -> None:
        """Take the furthest clock and anyone's stop signal, so that all processes decide alike."""
        seconds, signal = self.learner.cluster.max(monotonic() - self.started, self.stop.pending())
        self.progress.seconds, self.stopped_by = seconds, int(signal)

    def _read_losses(self) -> None:
        if not self._unread_losses:
            return
        ops.check_labels()
        cluster, progress = self.learner.cluster, self.progress
        losses = cluster.sum(*torch.stack(self._unread_losses).tolist())
        self._unread_losses.clear()
        if not all(map(math.isfinite, losses)):
            with cluster.together():
                raise faults.diverged(progress.step)
        for loss in losses:
            progress.loss_sum += loss
            progress.loss_steps += 1
            self.monitor.saw_loss(loss)

    def _save(self) -> None:
        progress = self.progress
        self._read_losses()
        began = monotonic()
        with self.learner.cluster.together():
            if self.records is not None:
                self.records.save(progress)
        progress.seconds, took = self.learner.cluster.max(monotonic() - self.started, monotonic() - began)
        progress.save_seconds = max(took, progress.save_seconds)
        self._saved_step, self._saved_seconds = progress.step, progress.seconds

    def _validate(self) -> None:
        progress, share, began = self.progress, self.schedule.share(self.progress), self.progress.seconds
        self._read_losses()
        line: dict[str, float | None] = {
            "step": progress.step,
            "epoch": round(progress.step / self.schedule.steps_per_epoch, 3),
            "lr": self._rate(),
            "train_loss": progress.loss_sum / progress.loss_steps,
        }
        offsets = self._recalibrate() if share >= 1 else None
        if self.stopped_by:
            return  # the resumed run begins with this recalibration
        evaluation = None if self.val is None else self._evaluate(self.val, offsets)
        self._agree()
        if self.val is not None:
            if evaluation is None:
                return  # stopped halfway; the resumed run begins with this validation
            line |= _scores(evaluation)
        if offsets is not None:
            biases.shift(self.learner.result, offsets)
        score = None if evaluation is None else evaluation.object_score or evaluation.score
        progress.record(line | {"seconds": round(progress.seconds, 2)}, share, score)
        self._save()
        with self.learner.cluster.together():
            if self.records is not None:
                self.records.publish(progress, evaluation)
                self.records.log_scalars(progress.history[-1])
        self._agree()
        # The longest counts: only a new best score pays for the best checkpoint and the pictures.
        progress.validation_seconds = max(progress.seconds - began, progress.validation_seconds or 0)
        with self.learner.cluster.together():
            self.monitor.validated(progress, evaluation)

    def _recalibrate(self) -> Tensor | None:
        """Returns the offsets for the classifier's biases, which are the leader's, unless it is stopped."""
        config = self.schedule.config
        if count := recalibration.batch_count(config, self.progress.step):
            showing = self.learner.cluster.showing("recalibrating", count)
            with self._saving_on_failure(), showing as bar, suppress(_Stopped):
                offsets = recalibration.recalibrate(
                    self.learner.result, self._undistorted_batches(count, bar), count
                )
                self.learner.cluster.copy_from_leader([offsets])
                return offsets
        return None

    def _undistorted_batches(self, count: int, bar: console.Bar | None) -> Iterator[Batch]:
        """All processes agree on each batch, since synchronised batch norm would wait for one that left."""
        cluster, size = self.learner.cluster, self.undistorted.batch_size
        for index in range(count):
            self._agree()
            if self.stopped_by:
                raise _Stopped
            # No loader process makes these, so they can take much longer than the steps suggest.
            if index >= recalibration.FEWEST_BATCHES and self.schedule.must_wrap_up(self.progress):
                return
            with cluster.together():
                batch = self.undistorted[size * (index * cluster.size + cluster.rank)]
            yield batch
            if bar is not None:
                bar.advance()

    def _evaluate(self, val: Split, offsets: Tensor | None) -> Evaluation | None:
        """Each process scores its own images. None if any of them was asked to stop meanwhile."""
        learner, cluster = self.learner, self.learner.cluster
        # The leader's batch-norm statistics are the ones that get saved.
        cluster.copy_from_leader(learner.result.buffers())
        shard, part = range(cluster.rank, len(val), cluster.size), None
        search = ThresholdSearch(val)
        showing = cluster.showing("validating", len(shard))
        shifted = nullcontext() if offsets is None else biases.shifted(learner.result, offsets)
        with self._saving_on_failure(), cluster.together(), shifted, showing as bar, suppress(_Stopped):

            def advance() -> None:
                if self.stop.pending():
                    raise _Stopped
                if bar is not None:
                    bar.advance()

            part = evaluate(
                learner.result,
                val,
                val.spec,
                learner.criterion,
                device=learner.device,
                boundary=False,
                indices=shard,
                advance=advance,
                observe=search.add,
            )
        parts = [part for part in cluster.gather(part) if part is not None]
        if len(parts) < cluster.size:
            return None
        evaluation = reduce(operator.add, parts)
        if learner.result.object_thresholds is None:
            return evaluation
        thresholds, counts = best_thresholds(reduce(operator.or_, cluster.gather(search.counts)))
        learner.result.object_thresholds.copy_(torch.tensor(thresholds))
        return evaluation.with_objects(counts)
