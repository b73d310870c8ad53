"""From a config to everything that the loop needs: data, model, optimiser and schedule. Writes nothing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from segcli import checkpoint, console, machine
from segcli.checkpoint import Checkpoint
from segcli.config import Config
from segcli.data import Dataset, Split, open_dataset
from segcli.data.large_images import with_tiles
from segcli.errors import UserError, first_line
from segcli.models.base import SegNet
from segcli.models.geometry import Geometry
from segcli.models.loss import Criterion
from segcli.prediction.unfamiliar import usual_ranges
from segcli.training.learning import biases, recalibration
from segcli.training.learning.learner import Learner
from segcli.training.planning import recipe
from segcli.training.planning.class_weights import class_weights
from segcli.training.planning.fine_tuning import take_weights
from segcli.training.planning.footprint import Room
from segcli.training.planning.request import Start
from segcli.training.planning.schedule import FORWARD_SHARE, Schedule
from segcli.training.processes import faults
from segcli.training.processes.cluster import Cluster
from segcli.training.recording.progress import Progress
from segcli.training.recording.records import tensorboard_writer_type
from segcli.training.sampling.batches import Batches
from segcli.training.sampling.resident import ResidentSet
from segcli.training.targets.teacher import open_teacher
from segcli.training.targets.unlabelled import Pool, open_pool


@dataclass(frozen=True)
class Setup:
    """A run that has passed every check."""

    template: Checkpoint  # all but the weights
    dataset: Dataset
    learner: Learner
    batches: Batches
    undistorted: Batches
    val: Split | None
    schedule: Schedule
    progress: Progress
    notes: list[str]
    resumed: bool
    pool: Pool | None
    resident: bool  # whether the training images are to lie on the GPU


def prepare(start: Start, cluster: Cluster) -> Setup:
    config, saved, notes = start.config, start.saved, list(start.notes)
    with cluster.together():
        device = cluster.pick_device(config.device)
        _check_requirements(config, device, cluster)
        with _silenced(not cluster.leads):
            dataset = _open(config, saved, start.init)
            if config.train.teacher is not None and saved is None:
                open_teacher(config.train.teacher, dataset.spec)
            pool = open_pool(Path(config.train.unlabelled), dataset) if config.train.unlabelled else None
        spec, split = dataset.spec, _joined(dataset.splits["train"], pool)
        sizes = recipe.scaled_sizes(split, spec)
        config = recipe.complete(config, sizes, cluster.size)
        weights = class_weights(config.loss, split) if saved is None else saved.class_weights

        torch.manual_seed(config.seed)
        fetch = saved is None and start.init is None and cluster.leads
        model = checkpoint.build_model(config, spec, pretrained=fetch)
        if start.init is not None:
            notes.append(take_weights(model, spec, start.init))
        if model.margins is not None:
            model.margins = biases.margins(split)
        crop = recipe.crop_size(config, sizes)
        room = Room.measure(model, crop, device)
    room = min(cluster.gather(room))  # All processes do what the fullest card has room for.
    config = recipe.complete(start.config, sizes, cluster.size, room.crops)
    with cluster.together():
        if resident := _fits_on_gpu(split, config, room, notes):
            _, val = with_tiles(dataset, split.subset([]), notes)
        else:
            split, val = with_tiles(dataset, split, notes)
        if saved is None:
            spec = replace(spec, usual=usual_ranges(split))
        batches = Batches(split, spec, config, crop, model.geometry)
        undistorted = Batches(split, spec, recalibration.undistorted(config), crop, model.geometry)
        _require_batch_statistics(config, batches, model.geometry)
        _require_memory(config, batches, model, device)
        schedule = plan_schedule(config, batches, val, cluster.size, device)
        config = recipe.choose_frozen(config, schedule.steps, spec.channels, device.type == "cpu")
        _freeze(model, config.train.freeze or [])
    fingerprints = cluster.gather(dataset.fingerprint)
    learner = Learner(model, Criterion(config.loss, weights), config, device, cluster)
    progress = Progress(dataset.fingerprint, images=_counts(dataset), processes=cluster.size)
    with cluster.together():
        if len(set(fingerprints)) > 1:
            raise UserError(
                f"The machines see different data in {config.data.root}. Give each the same copy."
            )
        if saved is not None:
            progress = _restore(saved, learner, schedule)
    if progress.processes != cluster.size:
        notes.append(
            f"Changing processes from {progress.processes} to {cluster.size}, and so the whole batch."
        )
        progress.processes = cluster.size
    template = Checkpoint(config, spec, {}, weights)
    return Setup(
        template,
        dataset,
        learner,
        batches,
        undistorted,
        val,
        schedule,
        progress,
        notes,
        bool(saved),
        pool,
        resident,
    )


def with_split(setup: Setup, split: Split) -> Setup:
    """The run on other masks, from which the class weights, the margins and the sampling then follow."""
    config, learner = setup.template.config, setup.learner
    if (weights := class_weights(config.loss, split)) is not None:
        learner.criterion.weight = torch.tensor(weights, device=learner.device)
    for model in (learner.model, learner.result):
        if model.margins is not None:
            model.margins.copy_(biases.margins(split))
    batches, undistorted = (
        Batches(split, split.spec, each, setup.batches.augmenter.crop, learner.model.geometry)
        for each in (config, recalibration.undistorted(config))
    )
    return replace(
        setup,
        template=replace(setup.template, class_weights=weights),
        batches=batches,
        undistorted=undistorted,
        schedule=plan_schedule(config, batches, setup.val, learner.cluster.size, learner.device),
    )


def _joined(labelled: Split, pool: Pool | None) -> Split:
    return replace(labelled, samples=[*labelled.samples, *(pool.split.samples if pool else ())])


def _fits_on_gpu(split: Split, config: Config, room: Room, notes: list[str]) -> bool:
    if not room.free:
        return False
    assert config.train.batch_size is not None
    needed, spare = ResidentSet.bytes_for(split), room.for_images(config.train.batch_size)
    where = "so they stay there" if needed <= spare else "so the CPU makes the crops, which is slower"
    notes.append(
        f"loader  the images take {needed / 1e9:.2f} GB and the GPU can spare {spare / 1e9:.2f}, {where}"
    )
    return needed <= spare


@contextmanager
def _silenced(quiet: bool) -> Iterator[None]:
    before, console.stderr.quiet = console.stderr.quiet, quiet
    try:
        yield
    finally:
        console.stderr.quiet = before


def _check_requirements(config: Config, device: torch.device, cluster: Cluster) -> None:
    if config.train.tensorboard and cluster.leads:
        tensorboard_writer_type()
    if config.train.sync_batch_norm and cluster.size > 1 and device.type != "cuda":
        raise UserError("train.sync_batch_norm=true needs CUDA GPUs. Leave it out on a CPU.")


def _freeze(model: SegNet, names: list[str]) -> None:
    parts = dict(model.encoder.named_children())
    if unknown := [name for name in names if name not in parts]:
        raise UserError(
            f"train.freeze names {unknown[0]}, which is no part of this encoder. "
            f"Choose from {', '.join(parts)}, or train all of it with train.freeze=[]."
        )
    model.freeze(names)


def _counts(dataset: Dataset) -> dict[str, int]:
    return {name: len(split) for name, split in dataset.splits.items()}


def describe_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _open(config: Config, saved: Checkpoint | None, init: Checkpoint | None) -> Dataset:
    dataset = open_dataset(config.data, saved.spec if saved else None, init.spec if init else None)
    where = config.data.root or "the built-in set"
    if "train" not in dataset.splits or not dataset.splits["train"].class_pixels.any():
        raise UserError(f"{where} has no labelled training images. `segcli check` shows its splits.")
    if saved is not None and saved.progress and saved.progress.get("data_fingerprint") != dataset.fingerprint:
        run, before, now = saved.path.parent, saved.progress.get("images", {}), _counts(dataset)
        change = "the same number of images, but other names, pictures or masks"
        if before != now:
            change = f"{describe_counts(now)} images in place of {describe_counts(before)}"
        raise UserError(
            f"The data has changed since {run} began: {where} has {change}. "
            f"Put it back as it was, or start a new run from these weights with --init {run}."
        )
    return dataset


def _require_batch_statistics(config: Config, batches: Batches, geometry: Geometry) -> None:
    crop = batches.augmenter.crop
    if batches.batch_size == 1 and max(crop) <= geometry.total_stride and not config.train.freeze_batch_norm:
        raise UserError(
            f"One crop of {crop[0]}×{crop[1]} pixels is too little for batch norm in {config.model.name}. "
            f"Use train.batch_size=2 or a train.crop above {geometry.total_stride}."
        )


def _require_memory(config: Config, batches: Batches, model: SegNet, device: torch.device) -> None:
    """Refuses a batch that cannot fit, which the system would answer by killing the run without a word."""
    if device.type != "cpu":
        return
    height, width = batches.augmenter.size
    # A lower bound: the image, its labels, one feature map, and the logits with their gradient.
    floats = model.in_channels + 2 + model.cost.width + 2 * model.num_classes / model.geometry.stride**2
    needed = 4 * floats * batches.batch_size * height * width
    if needed > (present := machine.usable_memory()):
        raise UserError(
            f"A batch of {batches.batch_size} crops of {height}×{width} pixels takes over "
            f"{needed / 1e9:,.1f} GB in {config.model.name}, and this run may use {present / 1e9:.1f} GB. "
            "Lower train.batch_size, train.crop or model.widths."
        )


def plan_schedule(
    config: Config, batches: Batches, val: Split | None, processes: int, device: torch.device
) -> Schedule:
    samples_per_step = batches.batch_size * config.train.accumulate * processes
    val_pixels = 0 if val is None else int(recipe.scaled_sizes(val, val.spec).prod(1).sum())
    validation_cost = FORWARD_SHARE * val_pixels / (samples_per_step * math.prod(batches.augmenter.crop))
    return Schedule(
        config.train, len(batches.split) / samples_per_step, validation_cost, device.type == "cuda"
    )


def _restore(saved: Checkpoint, learner: Learner, schedule: Schedule) -> Progress:
    assert saved.progress is not None
    try:
        with faults.explained():
            learner.restore(saved)
        progress = Progress(**saved.progress)
    except (TypeError, KeyError, ValueError) as error:
        raise UserError(
            f"The training state in {saved.path} cannot be used ({first_line(error)}). "
            f"Start a new run from its weights with --init {saved.path}."
        ) from None
    # In a run that was made longer, the latest validation lies at a smaller share.
    progress.validated_share = min(progress.validated_share, schedule.share(progress))
    return progress
