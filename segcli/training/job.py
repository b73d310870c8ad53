"""Runs one training: finds and locks its folder, prepares it, and trains in it."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

from segcli import backends
from segcli.config import Config
from segcli.errors import JobError, UserError
from segcli.training.planning.request import Request, Start, own_teacher
from segcli.training.processes import faults, launch
from segcli.training.processes.cluster import Cluster
from segcli.training.processes.stopping import StopRequest, stop_requests
from segcli.training.recording import run_folder
from segcli.training.recording.progress import Progress
from segcli.training.recording.run_folder import TEACHER, RunFolder
from segcli.training.trainer import Trainer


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
        trainer = Trainer(start, cluster)
        del start  # The trainer lets go of its tensors once it has copied them.
        config, progress = trainer.config, trainer.progress
        folder = found or cluster.from_leader(lambda: _new_folder(request.out, config, held))
        trainer.begin(folder)
        with _logging_failure(folder) if cluster.leads else nullcontext(), faults.explained():
            if trainer.filler.needs_own_teacher:
                trainer.say(
                    "teacher", ["A first model learns from the labels, and then answers for the rest."]
                )
                first_run = cluster.from_leader(lambda: own_teacher(config, folder.path / TEACHER))
                if stopped_by := _run(first_run, monotonic(), cluster, stop).stopped_by:
                    return Outcome(folder.path, progress, config, stopped_by)
                stop.patient = False
            stopped_by = trainer.run(stop, started)
        if stopped_by and cluster.leads:
            with suppress(UserError, JobError):
                folder.log(
                    f"Stopped by {signal.Signals(stopped_by).name}, and saved at step {progress.step}."
                )
        return Outcome(folder.path, progress, config, stopped_by)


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


@contextmanager
def _logging_failure(folder: RunFolder) -> Iterator[None]:
    """Put the error into the log, and say what is left of the run."""
    try:
        yield
    except (UserError, JobError) as error:
        if folder.saved_step is not None:
            error.args = (f"{error}\n{folder.path} is safe up to step {folder.saved_step}.",)
        with suppress(UserError, JobError):
            folder.log(f"error: {error}")
        raise
