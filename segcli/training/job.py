"""Puts a training run together: its config, data, model and folder, then the loop."""

import math
import os
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

import torch

from segcli import backends, checkpoint
from segcli.checkpoint import Checkpoint
from segcli.config import Config
from segcli.data import Dataset, open_dataset
from segcli.errors import JobError, UserError
from segcli.models.geometry import Geometry
from segcli.models.loss import Criterion
from segcli.training import faults, recipe, run_folder
from segcli.training.batches import Batches
from segcli.training.class_weights import class_weights
from segcli.training.cluster import Cluster, join, restarted
from segcli.training.fine_tuning import take_weights
from segcli.training.learner import Learner
from segcli.training.loader import stream
from segcli.training.loop import Loop
from segcli.training.monitor import Monitor
from segcli.training.progress import Progress
from segcli.training.records import Records, tensorboard_writer_type
from segcli.training.request import Request, Start
from segcli.training.run_folder import CONFIG, RunFolder
from segcli.training.schedule import Schedule
from segcli.training.stopping import stop_requests

FORWARD_SHARE = 0.4  # of a training step's cost per pixel, scoring included


@dataclass(frozen=True)
class Outcome:
    path: Path
    progress: Progress
    config: Config
    stopped_by: int  # a signal number, or 0 for a run that reached its end
    leads: bool


@dataclass(frozen=True)
class Setup:
    """A run that has passed every check, and has written nothing yet."""

    blank: Checkpoint  # all but the weights
    dataset: Dataset
    learner: Learner
    batches: Batches
    schedule: Schedule
    progress: Progress
    notes: list[str]


def train(request: Request, started: float | None = None) -> Outcome:
    """Run or resume a training. `started` is the `time.monotonic()` from which a time budget counts."""
    started = monotonic() if started is None else started
    with faults.explained(), join() as cluster, ExitStack() as held:
        start, folder = cluster.from_leader(lambda: _begin(request, held))
        held.enter_context(backends.use(start.config.backend))
        setup = _set_up(start, cluster)
        del start  # its tensors have been copied
        if folder is None:
            folder = cluster.from_leader(lambda: _new_folder(request.out, setup.blank.config, held))
        loop = _make_loop(setup, folder if cluster.leads else None, started, held)
        try:
            loop.run()
        except (UserError, JobError) as error:
            if cluster.leads and not isinstance(error.__cause__, OSError):
                folder.log(f"error: {error}")
            raise
        return Outcome(folder.path, setup.progress, setup.blank.config, loop.stopped_by, cluster.leads)


def _begin(request: Request, held: ExitStack) -> tuple[Start, RunFolder | None]:
    """Decide between a new run and a resumed one, whose folder is locked before it is read."""
    out = request.out
    if not (request.resume or restarted()):
        if out is not None:
            run_folder.require_unused(out)
        return request.new_run(), None
    if out is None:
        raise UserError(
            "Resuming needs the run's folder: give --out RUN, under torchrun from the first start."
        )
    if any((out / name).exists() for name in (CONFIG, checkpoint.LAST)):
        folder = held.enter_context(run_folder.claim(out))
        return request.resumed_run(out), folder
    if not (request.overrides or request.file or request.data_dir or restarted()):
        raise UserError(f"{out} holds no run to resume. Check the path, or leave --resume out to start one.")
    # A job script that always says --resume has to work the first time too.
    run_folder.require_unused(out)
    start = request.new_run()
    return Start(start.config, init=start.init, notes=[f"{out} holds no run yet, so a new one starts."]), None


def _new_folder(out: Path | None, config: Config, held: ExitStack) -> RunFolder:
    folder = held.enter_context(run_folder.claim(out or run_folder.unused_path(config.model.name)))
    run_folder.require_unused(folder.path)
    return folder


def _set_up(start: Start, cluster: Cluster) -> Setup:
    config, saved, notes = start.config, start.saved, list(start.notes)
    device = cluster.pick_device(config.device)
    if config.train.tensorboard:
        tensorboard_writer_type()
    dataset = _open(config, saved, cluster)
    spec, split, val = dataset.spec, dataset.splits["train"], dataset.splits.get("val")
    sizes = recipe.scaled_sizes(split, spec)
    config = recipe.complete(config, sizes, cluster.size)
    weights = class_weights(config.loss, split)

    torch.manual_seed(config.seed)
    fetch = saved is None and start.init is None and cluster.leads
    model = checkpoint.build_model(config, spec, pretrained=fetch)
    if start.init is not None:
        notes.append(take_weights(model, spec, start.init))
    batches = Batches(split, spec, config, recipe.crop_size(config, sizes), model.geometry)
    _require_batch_statistics(config, batches, model.geometry)
    learner = Learner(model, Criterion(config.loss, weights), config, device, cluster)
    progress = Progress(dataset.fingerprint)
    if saved is not None and saved.progress is not None:
        learner.restore(saved)
        progress = Progress(**saved.progress)

    samples_per_step = batches.batch_size * config.train.accumulate * cluster.size
    val_pixels = 0 if val is None else int(recipe.scaled_sizes(val, spec).prod(1).sum())
    validation_cost = FORWARD_SHARE * val_pixels / (samples_per_step * math.prod(batches.augmenter.crop))
    schedule = Schedule(config.train, len(split) / samples_per_step, validation_cost)
    return Setup(Checkpoint(config, spec, {}, weights), dataset, learner, batches, schedule, progress, notes)


def _open(config: Config, saved: Checkpoint | None, cluster: Cluster) -> Dataset:
    dataset = open_dataset(config.data, None if saved is None else saved.spec)
    where = config.data.root or "the built-in set"
    if "train" not in dataset.splits or not dataset.splits["train"].class_pixels.any():
        raise UserError(
            f"{where} has no labelled training images. `segcli check` shows the splits that it has."
        )
    if saved is not None and saved.progress and saved.progress["data_fingerprint"] != dataset.fingerprint:
        raise UserError(
            f"The images, masks or splits in {where} are not the ones that {saved.path.parent} began with. "
            f"Put them back, or start a new run from its weights with --init {saved.path.parent}."
        )
    if len(set(cluster.gather(dataset.fingerprint))) > 1:
        raise UserError(f"The machines see different data in {where}. Give each the same copy.")
    return dataset


def _require_batch_statistics(config: Config, batches: Batches, geometry: Geometry) -> None:
    crop = batches.augmenter.crop
    if batches.batch_size == 1 and max(crop) <= geometry.total_stride and not config.train.freeze_batch_norm:
        raise UserError(
            f"One crop of {crop[0]}×{crop[1]} pixels is too little for batch norm in {config.model.name}. "
            f"Use train.batch_size=2 or a train.crop above {geometry.total_stride}."
        )


def _make_loop(setup: Setup, folder: RunFolder | None, started: float, held: ExitStack) -> Loop:
    config, progress, learner = setup.blank.config, setup.progress, setup.learner
    cluster, on_gpu, val = learner.cluster, learner.device.type == "cuda", setup.dataset.splits.get("val")
    stop = held.enter_context(stop_requests())
    records = None
    if folder is not None:
        folder.write_config(config)
        _introduce(setup, folder)
        records = Records(folder, setup.blank, learner, val)
        if progress.step:
            records.publish(progress)
    workers = config.train.workers
    if workers is None:
        # On a CPU the kernels already keep every core busy.
        per_device = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = min(per_device - 1, 8) if on_gpu and per_device else 0
    size = setup.batches.batch_size
    batches = stream(
        setup.batches, progress.samples + cluster.rank * size, cluster.size * size, workers, on_gpu
    )
    held.enter_context(closing(batches))  # type: ignore[type-var]
    monitor = Monitor(folder, setup.schedule)
    since = started - progress.seconds
    return Loop(
        learner, batches, setup.blank.spec, val, setup.schedule, progress, records, monitor, stop, since
    )


def _introduce(setup: Setup, folder: RunFolder) -> None:
    config, dataset, learner, schedule = setup.blank.config, setup.dataset, setup.learner, setup.schedule
    counts = ", ".join(f"{len(split)} {name}" for name, split in dataset.splits.items())
    parameters = sum(parameter.numel() for parameter in learner.model.parameters())
    lengths = [f"{schedule.steps} steps" if schedule.steps else None, config.train.time]
    height, width = setup.batches.augmenter.crop
    processes = f" × {learner.cluster.size} processes" if learner.cluster.size > 1 else ""
    for line in (
        f"data    {config.data.root or 'built-in shapes'}: {counts}; {len(dataset.spec.classes)} classes",
        *(f"        {guess}" for guess in dataset.guesses),
        f"model   {config.model.name}, {parameters / 1e6:.2f} M parameters, "
        f"on {learner.device}{processes} in {str(learner.dtype).removeprefix('torch.')}",
        f"recipe  {' or '.join(filter(None, lengths))}, batches of {setup.batches.batch_size} at {height}×{width}, "
        f"{config.loss.name} loss, {config.train.optimizer} at {config.train.lr:g}",
        f"run     {folder.path}",
        *setup.notes,
    ):
        folder.say(line)
    for warning in dataset.warnings:
        folder.warn(warning)
    if setup.progress.step and schedule.finished(setup.progress):
        folder.say(
            "This run has finished. To extend it, give a larger train.max_steps, train.epochs or --time."
        )
