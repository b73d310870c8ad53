"""Runs one training: finds and locks its folder, prepares it, and starts the loop."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from segcli import backends, console
from segcli.config import Config
from segcli.errors import JobError, UserError
from segcli.training.features import encoding
from segcli.training.feeding import open_feed
from segcli.training.loop import Loop
from segcli.training.planning.request import Request, Start, own_teacher
from segcli.training.preparation import Setup, describe_counts, prepare
from segcli.training.processes import faults, launch
from segcli.training.processes.cluster import Cluster
from segcli.training.processes.stopping import StopRequest, stop_requests
from segcli.training.recording import run_folder
from segcli.training.recording.monitor import Monitor
from segcli.training.recording.progress import Progress
from segcli.training.recording.records import Records
from segcli.training.recording.run_folder import TEACHER, RunFolder
from segcli.training.targets import filling

STROKE_ADVICE = (
    "This model learns from the drawn pixels alone. model=dinov2 first spreads them over each image."
)


@dataclass(frozen=True)
class Outcome:
    path: Path
    progress: Progress
    config: Config
    stopped_by: int  # a signal number, or 0 for a run that reached its end

    def to_json(self) -> dict[str, Any]:
        fields = {key: getattr(self.progress, key) for key in ("step", "seconds", "images", "best")}
        return {
            "run": str(self.path),
            "model": self.config.model.name,
            "finished": not self.stopped_by,
        } | fields


def train(request: Request, started: float | None = None, cluster: Cluster | None = None) -> Outcome:
    """Run or resume a training. `started` is the `time.monotonic()` from which a time budget counts."""
    started = monotonic() if started is None else started
    cluster = cluster or Cluster()
    with faults.explained(), stop_requests(watch_parent=launch.by_launcher()) as stop:
        return _run(request, started, cluster, stop)


def _run(request: Request, started: float, cluster: Cluster, stop: StopRequest) -> Outcome:
    with ExitStack() as held:
        restarted = cluster.restarted()
        start, found = cluster.from_leader(lambda: _begin(request, restarted, held))
        held.enter_context(backends.use(start.config.backend))
        setup = prepare(start, cluster)
        del start  # its tensors have been copied
        config, progress = setup.template.config, setup.progress
        folder = found or cluster.from_leader(lambda: _new_folder(request.out, config, held))

        with cluster.together():
            records = _open_records(setup, folder) if cluster.leads else None

        def say(label: str, lines: list[str]) -> None:
            with cluster.together():
                for number, line in enumerate(lines if cluster.leads else []):
                    folder.say(f"{'' if number else label:<8}{line}")

        with _logging_failure(records):
            if filling.needs_own_teacher(setup, folder.path):
                say("teacher", ["A first model learns from the labels alone, and then answers for the rest."])
                first_run = cluster.from_leader(lambda: own_teacher(config, folder.path / TEACHER))
                if stopped_by := _run(first_run, monotonic(), cluster, stop).stopped_by:
                    return Outcome(folder.path, progress, config, stopped_by)
                stop.patient = False
            if filling.applies(setup):
                elapsed = progress.seconds + monotonic() - started
                setup, lines = filling.with_filled_masks(setup, folder.path, elapsed)
                say("targets", lines)
            if encoding.applies(setup.learner.model):
                setup, lines = encoding.with_cached_features(setup, monotonic() - started)
                say("cache", lines)
        with cluster.together():
            if records is not None:
                records.template, records.val = setup.template, setup.val
                if progress.history:
                    records.publish(progress)
            batches, undistorted = open_feed(setup, held)
        loop = Loop(
            setup.learner,
            batches,
            undistorted,
            setup.template.spec,
            setup.val,
            setup.schedule,
            progress,
            records,
            Monitor(folder if cluster.leads else None, setup.schedule),
            stop,
            started - progress.seconds,
        )
        with _logging_failure(records):
            loop.run()
        if loop.stopped_by and cluster.leads:
            with suppress(UserError, JobError):
                folder.log(
                    f"Stopped by {signal.Signals(loop.stopped_by).name}, and saved at step {progress.step}."
                )
        return Outcome(folder.path, progress, config, loop.stopped_by)


def _begin(request: Request, restarted: bool, held: ExitStack) -> tuple[Start, RunFolder | None]:
    """Decide between a new run and a resumed one, whose folder is locked before it is read."""
    out, notes = request.out, []
    if request.resume or restarted:
        if out is None:
            raise UserError(
                "--resume needs the run's folder: write --out RUN --resume."
                if request.resume
                else "torchrun restarted the job, which can only resume if it was started with --out RUN."
            )
        if run_folder.holds_run(out):
            folder = held.enter_context(run_folder.claim(out))
            return request.resumed_run(out), folder
        if not (request.overrides or request.file or request.data_dir or restarted):
            raise UserError(f"{out} holds no run to resume. Check the path, or leave --resume out.")
        # A job script that always says --resume has to work the first time too.
        notes.append(f"{out} holds no run yet, so a new one starts.")
    if out is not None:
        run_folder.require_unused(out)
    start = request.new_run()
    return replace(start, notes=[*notes, *start.notes]), None


def _new_folder(out: Path | None, config: Config, held: ExitStack) -> RunFolder:
    folder = held.enter_context(run_folder.claim(out or run_folder.unused_path(config.model.name)))
    run_folder.require_unused(folder.path)  # another run may have come and gone during the data scan
    return folder


def _open_records(setup: Setup, folder: RunFolder) -> Records:
    records = Records(folder, setup.template, setup.learner, setup.val)
    if setup.resumed:
        # At once, so that changed settings hold even if the run is killed before its next save.
        records.save(setup.progress)
    folder.write_config(setup.template.config)
    _introduce(setup, folder)
    return records


@contextmanager
def _logging_failure(records: Records | None) -> Iterator[None]:
    """Put the error into the log, and say what is left of the run."""
    try:
        with faults.explained():
            yield
    except (UserError, JobError) as error:
        if records is not None:
            if records.saved_step is not None:
                error.args = (f"{error}\n{records.folder.path} is safe up to step {records.saved_step}.",)
            with suppress(UserError, JobError):
                records.folder.log(f"error: {error}")
        raise


def _describe_pool(setup: Setup) -> list[str]:
    if setup.pool is None:
        return []
    images = f"{setup.template.config.train.unlabelled}: {len(setup.pool.split)} unlabelled"
    return [f"        {line}" for line in (images, *setup.pool.notes)]


def _introduce(setup: Setup, folder: RunFolder) -> None:
    config, dataset, learner, schedule = setup.template.config, setup.dataset, setup.learner, setup.schedule
    progress, counts = setup.progress, describe_counts(setup.progress.images)
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    length = " or ".join(
        filter(None, [f"{schedule.steps} steps" if schedule.steps else "", config.train.time])
    )
    height, width = setup.batches.augmenter.crop
    processes = f" × {learner.cluster.size} processes" if learner.cluster.size > 1 else ""
    narrow = getattr(learner.model.encoder, "cpu_precision", "float32")
    mixed = "" if narrow == "float32" else f" and {narrow}"
    for line in (
        f"data    {config.data.root or 'built-in shapes'}: {counts}; {len(dataset.spec.classes)} classes",
        *(f"        {guess}" for guess in dataset.guesses),
        *_describe_pool(setup),
        f"model   {config.model.title}, {parameters / 1e6:.2f} M parameters, "
        f"on {learner.device}{processes} in {str(learner.dtype).removeprefix('torch.')}{mixed}",
        f"recipe  {length}, batches of {setup.batches.batch_size} at {height}×{width}, "
        f"{config.loss.name} loss, {config.train.optimizer} at {config.train.lr:g}",
        *([f"        frozen: {', '.join(config.train.freeze)}"] if config.train.freeze else []),
        f"run     {folder.path}",
        *setup.notes,
        *[STROKE_ADVICE] * (dataset.spec.partial and not filling.applies(setup)),
    ):
        folder.say(line)
    for warning in dataset.warnings:
        folder.warn(warning)
    if progress.step and schedule.finished(progress):
        keys = (
            "train.patience"
            if schedule.out_of_patience(progress)
            else "train.max_steps, train.epochs or --time"
        )
        folder.say(
            f"This run has finished, after {progress.step} steps and {console.duration(progress.seconds)}. "
            f"To extend it, give a larger total with {keys}."
        )
