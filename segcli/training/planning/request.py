"""From what the user typed to the config of a new, resumed or fine-tuning run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from segcli import checkpoint, hub
from segcli.checkpoint import BEST, LAST, Checkpoint
from segcli.config import Config, amend, compose, flatten
from segcli.config.cards import OFFLINE_MODELS
from segcli.config.layers import given_layers, given_value, leaves_encoder_open
from segcli.config.model import ModelConfig
from segcli.config.values import as_typed
from segcli.data import Dataset, open_dataset, with_list
from segcli.errors import UserError
from segcli.training.planning.object_sizes import OPEN_KEYS, fit_to_objects
from segcli.training.recording.run_folder import CONFIG, holds_run
from segcli.training.targets.teacher import open_teacher

LENGTH_KEYS = ("epochs", "max_steps", "time")
OWN_TEACHER_SHARE = 0.25
OWN_TEACHER_MIN_STEPS = 200  # With fewer it draws objects too large, and the student copies that.
_LENGTHS = [f"train.{key}" for key in LENGTH_KEYS]
_MODEL_KEYS = ("model.name", "model.encoder", "model.pretrained", "model.encoder_addition")
# The `train` settings that the recipe works out, and the settings that each follows from.
_WORKED_OUT = {
    "crop": ("data.root", "data.scale"),
    "batch_size": ("data.root", "data.scale", "train.crop", "device"),
    "lr": ("model.name", "train.optimizer", "device"),
    "weight_decay": ("train.optimizer",),
    "deep_supervision": ("model.name",),
    "fit_biases": ("loss.class_weights",),
    "freeze": (*_MODEL_KEYS, "data.root", "device", *_LENGTHS),
}
_TRAIN_KEYS = (*LENGTH_KEYS, "patience", "workers", "val_every", "save_every", "save_seconds", "tensorboard")
# What may differ between a run and its continuation. The data's content is compared separately.
CHANGEABLE = {"device", "backend", "data.root", "data.cache_mb", "train.precision"} | {
    f"train.{key}" for key in (*_TRAIN_KEYS, "sync_batch_norm")
}


@dataclass(frozen=True)
class Start:
    config: Config
    saved: Checkpoint | None = None  # the state to resume
    init: Checkpoint | None = None  # the weights to fine-tune
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    open_encoder: bool = False  # whether the recipe may choose another
    open_keys: Sequence[str] = ()  # the settings that may follow from the objects' sizes


@dataclass(frozen=True)
class Request:
    overrides: Sequence[str] = ()
    file: Path | None = None
    data_dir: Path | None = None
    out: Path | None = None
    resume: bool = False

    @property
    def takes_default_model(self) -> bool:
        layers = given_layers(self.overrides, self.file, None)
        keys = "model.name", "model.encoder", "model.patch", "train.init"
        return not any(given_value(layers, key) for key in keys)

    def new_run(self) -> Start:
        """Offline, the default model gives way to the best one whose weights are at hand."""
        start, layers = self.settings(), given_layers(self.overrides, self.file, None)
        keys = [key for key in OPEN_KEYS if given_value(layers, key) is None]
        if start.init is not None:  # It brings its model, and without --data its scale.
            brought = ("model", "data") if start.config.data == start.init.config.data else "model"
            keys = [key for key in keys if not key.startswith(brought)]
        start = replace(start, open_keys=keys)
        wanted = start.config.model
        if not self.takes_default_model or hub.available(wanted):
            return start
        name = next(name for name in OFFLINE_MODELS if hub.at_hand(ModelConfig(name)))
        warning = (
            f"The weights of {wanted.name}, the default, cannot be downloaded, so this run trains {name}, "
            f"the best model at hand. model={wanted.name} stops instead, and says how to get them."
        )
        return replace(
            replace(self, overrides=[f"model.name={name}", *self.overrides]).new_run(), warnings=[warning]
        )

    def settings(self) -> Start:
        """Those of a new run, without asking the network."""
        layers = given_layers(self.overrides, self.file, self.data_dir)
        source = given_value(layers, "train.init")
        if not isinstance(source, str):
            config = compose(self._overrides(), file=self.file, data_dir=self.data_dir)
            return Start(config, notes=self._note_leftovers(config), open_encoder=leaves_encoder_open(layers))
        init = checkpoint.load(source)
        base, notes = Config(model=init.config.model), []
        base.data.bands = init.config.data.bands
        if given_value(layers, "data.root") is None and init.config.data.root is not None:
            base.data = init.config.data
            notes.append(f"Without --data, the data and its settings are those of {source}.")
        config = self._laid_over(base)
        return Start(config, init=init, notes=[*notes, *self._note_leftovers(config)])

    def resumed_run(self, run: Path) -> Start:
        if (run / LAST).exists():
            saved = _load_last(run)
            config = self._continued(saved.config)
            _refuse_changes(saved.config, config, run)
            notes = [f"Resuming {run} at step {saved.step}.", *_describe_changes(saved.config, config)]
            return Start(config, saved=saved, notes=notes)
        if (run / BEST).exists():
            raise UserError(f"{run} has lost its {LAST}. Start a new run from its best weights: --init {run}")
        before = compose(file=run / CONFIG)
        config = self._continued(before)
        _refuse_changes(before, config, None)
        notes = [f"{run} has no checkpoint yet, so it starts at step 0.", *_describe_changes(before, config)]
        return Start(config, init=_init_of(config), notes=notes)

    def _overrides(self) -> list[str]:
        """The overrides, such that a length replaces any weaker source's length, of whichever kind."""
        layers = given_layers(self.overrides, self.file, None)
        for layer in reversed(layers):
            given = {key for key in LENGTH_KEYS if given_value([layer], f"train.{key}") is not None}
            if given:
                return [*(f"train.{key}=null" for key in LENGTH_KEYS if key not in given), *self.overrides]
        return list(self.overrides)

    def _note_leftovers(self, config: Config) -> list[str]:
        """A run's own config holds what the recipe chose for it, which may not suit other settings."""
        filed = given_layers((), self.file, None)
        if any(given_value(filed, f"train.{key}") is None for key in _WORKED_OUT if key != "crop"):
            return []  # no run wrote this file
        typed = given_layers(self.overrides, self.file, None)[-2:]
        now, changed = flatten(config), _changes(compose(file=self.file), config)
        causes = {f"train.{key}": each for key, each in _WORKED_OUT.items()}
        if config.model.patch:
            causes |= dict.fromkeys(("model.encoder", "model.patch"), (*_WORKED_OUT["crop"], *_LENGTHS))
        left = [
            key
            for key in causes
            if now[key] not in (None, [])
            and given_value(typed, key) is None
            and not changed.keys().isdisjoint(causes[key])
        ]
        if not left:
            return []
        return [
            f"{self.file} sets {' '.join(f'{key}={as_typed(now[key])}' for key in left)}, for settings that "
            f"this run changes. To let the recipe choose anew, add {' '.join(f'{key}=null' for key in left)}."
        ]

    def _laid_over(self, config: Config) -> Config:
        return amend(config, self._overrides(), file=self.file, data_dir=self.data_dir)

    def _continued(self, saved: Config) -> Config:
        """What is left open was worked out at the first start, and stays as it was."""
        config = self._laid_over(saved)
        train = config.train
        no_length = all(getattr(train, key) is None for key in LENGTH_KEYS)
        keys = (*_WORKED_OUT, *(LENGTH_KEYS if no_length else ()))
        kept = {key: getattr(saved.train, key) for key in keys if getattr(train, key) is None}
        if isinstance(train.crop, int):
            kept["crop"] = [train.crop, train.crop]
        model, layers = config.model, given_layers(self.overrides, self.file, None)
        if model.name == saved.model.name:
            unstated = [key for key in vars(model) if given_value(layers, f"model.{key}") is None]
            model = replace(model, **{key: getattr(saved.model, key) for key in unstated})
        return replace(config, model=model, train=replace(train, **kept))


@dataclass(frozen=True)
class _Settled(Request):
    config: Config = field(default_factory=Config)

    def new_run(self) -> Start:
        return Start(self.config, init=_init_of(self.config))


def open_data(start: Start) -> Dataset:
    config, saved, teacher = start.config, start.saved, start.config.train.teacher
    parents = [start.init, checkpoint.load(teacher) if teacher and saved is None else None]
    # A run of format 1 gets its list from its data, which may have moved here.
    specs = [with_list(p.listed_spec, replace(p.config.data, root=config.data.root)) for p in parents if p]
    try:
        dataset = open_dataset(config.data, saved.spec if saved else None, specs)
    except UserError as error:
        if saved is None:
            raise
        raise UserError(
            f"{error}\nIf the data cannot be put back as the run read it, mend it and start a new run "
            f"from these weights with --init {saved.path.parent}."
        ) from None
    where = config.data.root or "the built-in set"
    if saved is not None and dataset.changes:
        run = saved.path.parent
        raise UserError(
            f"The data in {where} has changed since {run} began: {dataset.changes}. "
            f"Put it back as it was, or start a new run from these weights with --init {run}."
        )
    if "train" not in dataset.splits or not dataset.splits["train"].class_pixels.any():
        raise UserError(f"{where} has no labelled training images. `segcli check` shows its splits.")
    if teacher and saved is None:
        open_teacher(teacher, dataset.spec)
    return dataset


def with_data(start: Start) -> tuple[Start, Dataset]:
    """The data, and the start as the sizes of its objects complete it."""
    dataset = open_data(start)
    if not (dataset.spec.instances and start.open_keys):
        return start, dataset
    config, notes = fit_to_objects(start.config, dataset.splits["train"], start.open_keys)
    start = replace(start, config=config, notes=[*start.notes, *notes])
    return start, dataset if config.data.scale == dataset.spec.scale else open_data(start)


def _init_of(config: Config) -> Checkpoint | None:
    return None if config.train.init is None else checkpoint.load(config.train.init)


def own_teacher(config: Config, out: Path) -> Request:
    """For a run with unlabelled images and no teacher: the same run, shorter and without them."""
    train, steps = config.train, config.train.max_steps
    shorter = replace(
        train,
        unlabelled=None,
        time=f"{round(OWN_TEACHER_SHARE * train.seconds, 3)}s" if train.seconds else None,
        max_steps=steps and min(steps, max(math.ceil(OWN_TEACHER_SHARE * steps), OWN_TEACHER_MIN_STEPS)),
    )
    return _Settled(out=out, resume=holds_run(out), config=replace(config, train=shorter))


def _load_last(run: Path) -> Checkpoint:
    cure = f"Restore it, or start a new run from the best weights with --init {run}."
    saved = checkpoint.load(run / LAST, cure=cure)
    if saved.progress is None:
        raise UserError(f"{run / LAST} holds no training state. {cure}")
    return saved


def _changes(before: Config, after: Config) -> dict[str, str]:
    old, new = flatten(before), flatten(after)
    changed = [key for key in old if old[key] != new[key]]
    return {key: f"{key} from {as_typed(old[key])} to {as_typed(new[key])}" for key in changed}


def _describe_changes(before: Config, after: Config) -> list[str]:
    return [f"Changing {text}." for text in _changes(before, after).values()]


def _refuse_changes(before: Config, after: Config, trained: Path | None) -> None:
    allowed = set(CHANGEABLE)
    if len({(config.train.batch_size or 0) * config.train.accumulate for config in (before, after)}) == 1:
        allowed |= {"train.batch_size", "train.accumulate"}  # each step still sees the same samples
    if before.train.unlabelled and after.train.unlabelled:
        allowed.add("train.unlabelled")  # the folder may have moved; its images are known by their content
    if refused := [text for key, text in _changes(before, after).items() if key not in allowed]:
        other = f"start a new run from its weights with --init {trained}" if trained else "leave --resume out"
        raise UserError(f"--resume cannot change {'; '.join(refused)}. Leave that out, or {other}.")
