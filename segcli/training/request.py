"""From what the user typed to the config of a new, resumed or fine-tuning run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from segcli import checkpoint
from segcli.checkpoint import BEST, LAST, Checkpoint
from segcli.config import Config, amend, compose, flatten
from segcli.config.layers import given_layers
from segcli.errors import UserError
from segcli.training.run_folder import CONFIG

LENGTH_KEYS = ("epochs", "max_steps", "time")
_TRAIN_KEYS = (*LENGTH_KEYS, "patience", "workers", "val_every", "save_every", "save_seconds", "tensorboard")
# What may differ between a run and its continuation. The data's content is compared separately.
CHANGEABLE = {"device", "backend", "data.root", "data.cache_mb", "train.precision"} | {
    f"train.{key}" for key in _TRAIN_KEYS
}


@dataclass(frozen=True)
class Start:
    config: Config
    saved: Checkpoint | None = None  # the state to resume
    init: Checkpoint | None = None  # the weights to fine-tune
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    overrides: Sequence[str] = ()
    file: Path | None = None
    data_dir: Path | None = None
    out: Path | None = None
    resume: bool = False

    def laid_over(self, config: Config) -> Config:
        return amend(config, self.overrides, file=self.file, data_dir=self.data_dir)

    def new_run(self) -> Start:
        config = compose(self.overrides, file=self.file, data_dir=self.data_dir)
        if config.train.init is None:
            return Start(config)
        init = checkpoint.load(config.train.init)
        inherited = replace(config, model=init.config.model)
        return Start(self.laid_over(inherited), init=init)

    def resumed_run(self, run: Path) -> Start:
        if (run / LAST).exists():
            saved = checkpoint.load(run / LAST)
            if saved.progress is None:
                raise UserError(f"{run / LAST} holds no training state. Fine-tune it with --init instead.")
            config, notes = self._continue(saved.config, run)
            return Start(config, saved=saved, notes=[f"Resuming {run} at step {saved.step}.", *notes])
        if (run / BEST).exists():
            raise UserError(
                f"{run} has lost its {LAST}. Start a new run from its best weights with --init {run}."
            )
        config, notes = self._continue(compose(file=run / CONFIG), run)
        init = None if config.train.init is None else checkpoint.load(config.train.init)
        return Start(
            config, init=init, notes=[f"{run} has no checkpoint yet, so it starts at step 0.", *notes]
        )

    def _continue(self, saved: Config, run: Path) -> tuple[Config, list[str]]:
        asked = [layer.get("train", {}) for layer in given_layers(self.overrides, self.file, self.data_dir)]
        base = saved
        if any(section.get(key) is not None for section in asked for key in LENGTH_KEYS):
            # A new length replaces the old one, of whichever kind that was.
            base = replace(saved, train=replace(saved.train, epochs=None, max_steps=None, time=None))
        config = self.laid_over(base)
        # What is still open was worked out at the first start, and stays as it was.
        open_keys = ("crop", "batch_size", "lr", "weight_decay", *(LENGTH_KEYS if base is saved else ()))
        kept = {key: getattr(saved.train, key) for key in open_keys if getattr(config.train, key) is None}
        config = replace(config, train=replace(config.train, **kept))

        before, after = flatten(saved), flatten(config)
        changes = {
            key: f"{key} from {before[key]} to {after[key]}" for key in before if before[key] != after[key]
        }
        if refused := [text for key, text in changes.items() if key not in CHANGEABLE]:
            raise UserError(
                f"--resume cannot change {'; '.join(refused)}. Leave that out, "
                f"or start a new run from these weights with --init {run}."
            )
        return config, [f"Changing {text}." for text in changes.values()]
