"""One training, in the order in which it happens: data, settings, model, samples, batches, steps."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from time import monotonic

import torch

from segcli import checkpoint, console, machine
from segcli.checkpoint import LAST, Checkpoint
from segcli.config import Config
from segcli.data import DataSpec, Split, learnt_from
from segcli.errors import UserError, first_line
from segcli.models.base import SegNet
from segcli.models.loss import Criterion
from segcli.prediction.unfamiliar import usual_ranges
from segcli.training.features import encoding
from segcli.training.features.batches import FeatureBatches
from segcli.training.features.choice import Choice, Chooser
from segcli.training.learning import biases, recalibration
from segcli.training.learning.learner import Learner, choose_precision, wants_16_bits
from segcli.training.loop import Loop
from segcli.training.planning import recipe, requirements
from segcli.training.planning.class_weights import class_weights
from segcli.training.planning.fine_tuning import take_weights
from segcli.training.planning.footprint import Room
from segcli.training.planning.request import Start, with_data
from segcli.training.planning.schedule import FORWARD_SHARE, Schedule
from segcli.training.processes import faults
from segcli.training.processes.cluster import Cluster
from segcli.training.processes.stopping import StopRequest
from segcli.training.recording.monitor import Monitor
from segcli.training.recording.progress import Progress
from segcli.training.recording.records import Records
from segcli.training.recording.run_folder import RunFolder
from segcli.training.sampling.batches import Batch, Batches
from segcli.training.sampling.loader import stream
from segcli.training.sampling.resident import ResidentBatches, ResidentSet
from segcli.training.sampling.tiles import describe_tiles, tiled
from segcli.training.targets.filling import Filler
from segcli.training.targets.objects import with_objects
from segcli.training.targets.unlabelled import open_pool

MAX_WORKERS, MAX_PLANNING_WORKERS = 8, 3
STANDARDISING_CROPS = 24


class Trainer:
    """Building one runs every check, and writes nothing. `begin` and then `run` train in a folder."""

    def __init__(self, start: Start, cluster: Cluster) -> None:
        self.cluster, self.saved = cluster, start.saved
        self.resumed, self.warnings = start.saved is not None, start.warnings
        self.untrained = start.saved is None and start.init is None

        with cluster.together(), _silenced(not cluster.leads):
            self.device = device = cluster.pick_device(start.config.device)
            requirements.check_tools(start.config, device, cluster)
            start, dataset = with_data(start)
            self.dataset, self.notes = dataset, list(start.notes)
            unlabelled = start.config.train.unlabelled
            self.pool = open_pool(Path(unlabelled), dataset) if unlabelled else None
            spec, split = dataset.spec, dataset.splits["train"]
            if self.pool is not None:
                split = replace(split, samples=[*split.samples, *self.pool.split.samples])
                spec = replace(
                    spec, learnt=spec.learnt and spec.learnt | learnt_from(self.pool.split.samples)
                )

        # What the data decides about the model is settled here, before the model is built.
        sizes = recipe.scaled_sizes(split, spec)
        config = recipe.complete(start.config, sizes, cluster.size)
        self.crop = recipe.crop_size(config, sizes)

        with cluster.together():
            model = self._build(config, spec)
            requirements.check_settings(config, model, split, self.crop, device)
        self.choice = cluster.from_leader(lambda: self._choose_features(model, config, start))
        with cluster.together():
            if self.choice.config.model != config.model:
                model = self._build(config := self.choice.config, spec)
            self.model = model
            if start.init is not None:
                self.notes.append(take_weights(model, spec, start.init))
            room = Room.measure(model, self.crop, device)

        # The batch depends on the model's size. All processes do what the fullest GPU has room for.
        room = min(cluster.gather(room))
        config = recipe.complete(replace(start.config, model=config.model), sizes, cluster.size, room.crops)
        batch_size = config.train.batch_size
        assert batch_size is not None
        self.samples_per_step = batch_size * config.train.accumulate * cluster.size
        self.steps = config.train.steps(len(split) / self.samples_per_step)
        self.config = config = recipe.choose_frozen(config, self.steps, spec.channels, device.type == "cpu")

        fingerprints = set(cluster.gather(dataset.fingerprint))
        with cluster.together():
            if len(fingerprints) > 1:
                raise UserError(
                    f"The machines see different data in {config.data.root}. Give each the same copy."
                )
            self.resident = self._fits_on_gpu(split, batch_size, room)
            self.split = split if self.resident else tiled(split, spec.scale)
            self.val: Split | None = tiled(dataset.splits["val"], 1) if "val" in dataset.splits else None
            self.spec = spec if self.resumed else replace(spec, usual=usual_ranges(self.split))
            self.progress = self._progress()

        cluster.copy_from_leader(model.state_dict().values())  # Only the leader has fetched weights.
        model.freeze(config.train.freeze or [])
        if wants_16_bits(config.train, device):
            model.prefer_16_bits()
        model.to(device)
        self._random_state = torch.get_rng_state()

    def begin(self, folder: RunFolder) -> None:
        self.folder = folder
        labelled = len(self.dataset.splits["train"])
        self.filler = Filler(
            self.config, self.split, labelled, self.pool, self.model, self.cluster, folder.path, self.resumed
        )
        with self.cluster.together():
            if self.cluster.leads:
                if self.saved is not None:
                    # At once, so that changed settings hold even if the run is killed before its next save.
                    amended = replace(
                        self.saved, config=self.config, spec=self.spec, progress=vars(self.progress)
                    )
                    checkpoint.save(amended, folder.path / LAST)
                    folder.saved_step = self.progress.step
                folder.write_config(self.config)
                self._introduce()

    def run(self, stop: StopRequest, started: float) -> int:
        """Returns the signal that stopped it, or 0. The time budget counts from the moment `started`."""
        config, cluster, progress, model = self.config, self.cluster, self.progress, self.model
        started += self.choice.download_seconds - progress.seconds
        deadline = started + (config.train.seconds or math.inf)

        # The source of samples: the labels, as a teacher or the strokes fill them, and their features.
        split, val, features = self.split, self.val, None
        if self.filler.applies:
            split, lines = self.filler.filled(deadline - monotonic())
            self.say("targets", lines)
        split = with_objects(split)
        if encoding.applies(model):
            steps = config.train.steps(len(split) / self.samples_per_step)
            encoder = encoding.Encoder(model, config, self.crop, progress, cluster)
            features, val, lines = encoder.encode(
                split, val, steps and steps * self.samples_per_step, deadline - monotonic()
            )
            self.say("cache", lines)

        batches = self.make_batches(split, features, config)
        undistorted = self.make_batches(split, features, recalibration.undistorted(config), first_round=True)
        schedule = self._schedule(split, val)
        weights = class_weights(config.loss, split) if self.saved is None else self.saved.class_weights
        if self.untrained and model.feature_stride is not None:
            _standardise_features(model, undistorted, self.device)
        learner = self.make_learner(split, weights)

        with ExitStack() as held:
            with cluster.together():
                template, records = Checkpoint(config, self.spec, {}, weights), None
                if cluster.leads:
                    records = Records(self.folder, template, learner, val)
                    if progress.history:
                        records.publish(progress)
                resident = self.resident and not schedule.finished(progress)
                feed, plain = self._feed(batches, undistorted, resident, held)
            monitor = Monitor(self.folder if cluster.leads else None, schedule)
            loop = Loop(learner, feed, plain, val, schedule, progress, records, monitor, stop, started)
            loop.run()
        return loop.stopped_by

    def say(self, label: str, lines: list[str]) -> None:
        with self.cluster.together():
            if self.cluster.leads:
                self.folder.say_under(label, lines)

    def _build(self, config: Config, spec: DataSpec) -> SegNet:
        torch.manual_seed(config.seed)
        return checkpoint.build_model(config, spec, pretrained=self.untrained and self.cluster.leads)

    def _choose_features(self, model: SegNet, config: Config, start: Start) -> Choice:
        """Only a new run on published, frozen features has a choice."""
        train, split = config.train, self.dataset.splits["train"]
        open_patch = start.config.model.patch is None
        frozen = train.freeze in (None, config.model.card.recipe.frozen_in_short_runs)
        new = self.untrained and config.model.pretrained and frozen
        if not (new and model.feature_stride and (start.open_encoder or open_patch)):
            return Choice(config, [])
        crops = (train.batch_size or 1) * train.accumulate * self.cluster.size
        pixels = (train.steps(len(split) / crops) or 0) * crops * math.prod(self.crop)
        chooser = Chooser(model, config, tiled(split, split.spec.scale), self.device)
        with torch.random.fork_rng(devices=[]):
            return chooser.choose(start.open_encoder, open_patch, pixels)

    def _fits_on_gpu(self, split: Split, batch_size: int, room: Room) -> bool:
        if not room.free:
            return False
        needed, spare = ResidentSet.bytes_for(split), room.for_images(batch_size)
        where = "so they stay there" if needed <= spare else "so the CPU makes the crops, which is slower"
        self.notes.append(
            f"loader  the images take {needed / 1e9:.2f} GB and the GPU can spare {spare / 1e9:.2f}, {where}"
        )
        return needed <= spare

    def _progress(self) -> Progress:
        """Where the run stands. A resumed model gets its weights here, since its features depend on them."""
        processes = self.cluster.size
        if self.saved is None:
            images = {name: len(split) for name, split in self.dataset.splits.items()}
            return Progress(self.dataset.fingerprint, images=images, processes=processes)
        with _restoring(self.saved):
            checkpoint.load_weights(self.model, self.saved.weights)
            progress = Progress(**self.saved.progress or {})
        if progress.processes != processes:
            self.notes.append(
                f"Changing processes from {progress.processes} to {processes}, and so the whole batch."
            )
        return replace(progress, processes=processes)

    def make_batches(
        self, split: Split, features: encoding.Features | None, config: Config, first_round: bool = False
    ) -> Batches:
        """Whatever a step learns from joins the `Batch` that these make."""
        if features is None:
            return Batches(split, split.spec, config, self.crop, self.model.geometry)
        views = features.first_round if first_round else features.views
        return FeatureBatches(views, features.files, config, self.crop, self.model, features.cache)

    def _schedule(self, split: Split, val: Split | None) -> Schedule:
        val_pixels = 0 if val is None else int(recipe.scaled_sizes(val, val.spec).prod(1).sum())
        validation_cost = FORWARD_SHARE * val_pixels / (self.samples_per_step * math.prod(self.crop))
        on_gpu, progress = self.device.type == "cuda", self.progress
        schedule = Schedule(self.config.train, len(split) / self.samples_per_step, validation_cost, on_gpu)
        # In a run that was made longer, the latest validation lies at a smaller share.
        progress.validated_share = min(progress.validated_share, schedule.share(progress))
        return schedule

    def make_learner(self, split: Split, weights: list[float] | None) -> Learner:
        if self.model.margins is not None:
            self.model.margins[: self.model.num_classes] = biases.margins(split)
        torch.set_rng_state(self._random_state)  # A teacher may have drawn from it, or not, when resuming.
        learner = Learner(
            self.model, Criterion(self.config.loss, weights), self.config, self.device, self.cluster
        )
        with self.cluster.together():
            if self.saved is not None:
                with _restoring(self.saved):
                    learner.restore(self.saved)
        self.saved = None  # Its tensors have been copied.
        return learner

    def _feed(
        self, batches: Batches, undistorted: Batches, resident: bool, held: ExitStack
    ) -> tuple[Iterator[Batch], Batches | ResidentBatches]:
        """This process's batches from where the run stands, made on its GPU if the images lie there."""
        cluster, split, size = self.cluster, batches.split, batches.batch_size
        first, every = self.progress.samples + cluster.rank * size, cluster.size * size
        processes, on_gpu = machine.local_processes(), self.device.type == "cuda"
        cores = max(machine.usable_cores() // processes, 1)
        if (workers := self.config.train.workers) is None:
            # On a CPU the kernels already keep every core busy.
            workers = min(cores - 1, MAX_PLANNING_WORKERS if resident else MAX_WORKERS) if on_gpu else 0
        if not resident:
            split.budget.share_between(processes * (workers + 1))
            return held.enter_context(stream(batches, first, every, workers, on_gpu)), undistorted

        split.budget.share_between(processes)  # Only validation still draws on it.
        with cluster.showing("loading", len(split)) as bar:
            advance = None if bar is None else bar.advance
            stored = ResidentSet.load(split, self.device, min(cores, MAX_WORKERS), advance)
        made = ResidentBatches(batches, stored)
        plans = held.enter_context(stream(made.plans, first, every, workers, on_gpu))
        return map(made.make, plans), ResidentBatches(undistorted, stored)

    def _introduce(self) -> None:
        config, train, dataset, say = self.config, self.config.train, self.dataset, self.folder.say_under
        counts = ", ".join(f"{len(split)} {name}" for name, split in dataset.splits.items())
        data = [f"{config.data.root or 'built-in shapes'}: {counts}; {len(self.spec.classes)} classes"]
        pool = (
            [f"{train.unlabelled}: {len(self.pool.split)} unlabelled", *self.pool.notes] if self.pool else []
        )
        say("data", [*data, *dataset.guesses, *pool])

        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        processes = f" × {self.cluster.size} processes" if self.cluster.size > 1 else ""
        precision = str(choose_precision(train.precision, self.device)).removeprefix("torch.")
        if (narrow := getattr(self.model.encoder, "cpu_precision", "float32")) != "float32":
            precision += f" and {narrow}"
        size = f"{parameters / 1e6:.2f} M parameters"
        say("model", [f"{config.model.title}, {size}, on {self.device}{processes} in {precision}"])
        say("encoder", self.choice.lines)

        length = " or ".join(filter(None, [f"{self.steps} steps" if self.steps else "", train.time]))
        batch = f"batches of {train.batch_size} at {self.crop[0]}×{self.crop[1]}"
        frozen = [f"frozen: {', '.join(train.freeze)}"] if train.freeze else []
        say(
            "recipe",
            [f"{length}, {batch}, {config.loss.name} loss, {train.optimizer} at {train.lr:g}", *frozen],
        )
        say("run", [str(self.folder.path)])

        tiles, warnings = describe_tiles(self.split, self.val)
        say("tiles", tiles)
        for note in self.notes:
            self.folder.say(note)
        if self.filler.has_strokes and not self.filler.applies:
            self.folder.say("This model learns from the drawn pixels alone. model=dinov2 first spreads them.")
        for warning in (*self.warnings, *dataset.warnings, *warnings):
            self.folder.warn(warning)


@torch.no_grad()
def _standardise_features(model: SegNet, batches: Batches, device: torch.device) -> None:
    some = (batches[first] for first in range(0, STANDARDISING_CROPS, batches.batch_size))
    maps = (
        model.features(each.image.to(device)) if each.features is None else each.features for each in some
    )
    model.standardise.fit(torch.cat([each[..., ::2, ::2].clone() for each in maps]))


@contextmanager
def _restoring(saved: Checkpoint) -> Iterator[None]:
    try:
        with faults.explained():
            yield
    except (TypeError, KeyError, ValueError) as error:
        raise UserError(
            f"The training state in {saved.path} cannot be used ({first_line(error)}). "
            f"Start a new run from its weights with --init {saved.path}."
        ) from None


@contextmanager
def _silenced(quiet: bool) -> Iterator[None]:
    before, console.stderr.quiet = console.stderr.quiet, quiet
    try:
        yield
    finally:
        console.stderr.quiet = before
