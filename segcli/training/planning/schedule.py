"""When a run validates and ends, and its learning rate on the way."""

import math
from dataclasses import dataclass, replace

from segcli.config import TrainConfig
from segcli.training.learning import recalibration
from segcli.training.recording.progress import Progress

MAX_VALIDATIONS = 20
TRAINING_PER_VALIDATION = 20  # at least this many times as much work between validations as in one
LATEST_VALIDATION = 0.9  # share of the run after which only the last one is worth its time
FORWARD_SHARE = 0.4  # of a training step's cost per pixel, scoring included
SAVES_PER_VALIDATION = 2  # the last checkpoint and the best
EXIT_SECONDS = 1.5
UNMEASURED_SECONDS = 20  # With less left, a first validation and its saves might end the run unfinished.
POLY_POWER = 0.9


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    steps_per_epoch: float
    validation_cost: float  # in training steps, estimated from pixel counts
    on_gpu: bool = False

    @property
    def steps(self) -> int | None:
        return self.config.steps(self.steps_per_epoch)

    def share(self, progress: Progress) -> float:
        """How much of the run is done, from 0 to 1, by steps or by the clock, whichever is further."""
        by_steps = 0.0 if self.steps is None else progress.step / self.steps
        budget = self.config.seconds
        if budget is None or progress.step == 0:
            return min(by_steps, 1.0)
        spent = progress.seconds - progress.setup_seconds
        room = budget - progress.setup_seconds - self._reserve(progress)
        return min(max(by_steps, spent / room if room > 0 else 1.0), 1.0)

    def _reserve(self, progress: Progress) -> float:
        """The time to keep for one more step, the recalibration, the last validation and the last saves."""
        steps = 1 + FORWARD_SHARE * recalibration.batch_count(self.config, progress.step)
        return steps * progress.step_seconds + self._closing_seconds(progress)

    def _closing_seconds(self, progress: Progress) -> float:
        return 1.25 * self._validation_seconds(progress) + EXIT_SECONDS

    def _validation_seconds(self, progress: Progress) -> float:
        saves = SAVES_PER_VALIDATION * progress.save_seconds
        if progress.validation_seconds:
            return max(progress.validation_seconds, saves)
        return 1.5 * self.validation_cost * progress.step_seconds + max(saves, 1)

    def _ends_within(self, progress: Progress, seconds: float) -> bool:
        return self.share(replace(progress, seconds=progress.seconds + seconds)) >= 1

    def save_due(self, progress: Progress, unsaved_seconds: float) -> bool:
        if self._ends_within(progress, progress.save_seconds):
            return False  # the last validation is about to save, and there is no time to do so twice
        # A run that has not saved by half of its time does not know what to keep back for that.
        unmeasured = not progress.save_seconds and progress.seconds >= (self.config.seconds or math.inf) / 2
        if unmeasured or unsaved_seconds >= self.config.save_seconds:
            return True
        by_steps = self.config.save_every is not None and progress.step % self.config.save_every == 0
        return by_steps and not self.validation_due(progress)  # which saves anyway

    def must_wrap_up(self, progress: Progress) -> bool:
        """Whether the time that is left suffices only to validate and to save."""
        budget = self.config.seconds or math.inf
        return progress.seconds + self._closing_seconds(progress) >= budget

    def rate(self, progress: Progress) -> float:
        """The share of `train.lr` for the next step."""
        share, warmup = self.share(progress), self.config.warmup
        if share < warmup:
            first_step = 0.0 if self.steps is None else 1 / self.steps
            return min(max((share + first_step) / warmup, 0.01), 1.0)
        decayed = (share - warmup) / (1 - warmup) if warmup < 1 else 0.0
        if self.config.decay == "poly":
            return float((1 - decayed) ** POLY_POWER)
        return (1 + math.cos(math.pi * decayed)) / 2 if self.config.decay == "cosine" else 1.0

    def validation_due(self, progress: Progress) -> bool:
        since, share = progress.step - progress.validated_step, self.share(progress)
        if since == 0:
            return False
        if share >= 1:
            return True
        if self._ends_within(progress, self._validation_seconds(progress)):
            return False  # this one would end the run, without its recalibration
        if self.config.val_every is not None:
            return progress.step % self.config.val_every == 0
        gap = max(TRAINING_PER_VALIDATION * self.validation_cost, 10)
        spaced = since >= gap and share - progress.validated_share >= 1 / MAX_VALIDATIONS
        # The estimate leaves out saving and counting, which take many of a GPU's steps. On a CPU, a run
        # of a fixed length must not look at the clock, or it could not be repeated exactly.
        timed = self.on_gpu or self.config.seconds is not None
        if timed and progress.history and progress.validation_seconds:
            trained = progress.seconds - progress.history[-1]["seconds"]
            spaced = spaced and trained >= TRAINING_PER_VALIDATION * progress.validation_seconds
        if not progress.history and self._ends_within(progress, UNMEASURED_SECONDS):
            return False
        return spaced and share < LATEST_VALIDATION

    def out_of_patience(self, progress: Progress) -> bool:
        return self.config.patience is not None and progress.validations_since_peak >= self.config.patience

    def finished(self, progress: Progress) -> bool:
        validated = progress.validated_step == progress.step
        return validated and (self.share(progress) >= 1 or self.out_of_patience(progress))

    def seconds_left(self, progress: Progress, step_seconds: float) -> float:
        limits = []
        if self.steps is not None:
            steps_left = (self.steps - progress.step) * (
                1 + 1 / TRAINING_PER_VALIDATION
            ) + self.validation_cost
            limits.append(steps_left * step_seconds)
        if self.config.seconds is not None:
            limits.append(self.config.seconds - progress.seconds)
        return max(min(limits), 0.0)
