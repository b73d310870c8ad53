"""Several runs in one folder: a sweep over settings, or the folds of a cross-validation."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from segcli import console
from segcli.config.layers import given_layers, given_value
from segcli.errors import JobError, UserError
from segcli.training import job
from segcli.training.planning.request import Request, open_data
from segcli.training.recording import run_folder


@dataclass
class Series:
    kind: str  # "sweep" or "folds"
    request: Request
    runs: dict[str, list[str]]  # each one's settings, by its folder's name
    finished: list[Path] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        out, resume = self.request.out, self.request.resume
        if out is None and resume:
            raise UserError(f"Resuming needs the folder of the {self.kind}: give --out.")
        if out is not None and not resume:
            run_folder.require_unused(out)
        self.folder = out or run_folder.unused_path(self.kind)

    @classmethod
    def sweep(cls, request: Request, runs: dict[str, list[str]]) -> "Series":
        for settings in runs.values():  # A mistake in the last combination should not show up hours later.
            replace(request, overrides=settings).settings()
        return cls("sweep", request, runs)

    @classmethod
    def folds(cls, request: Request, count: int) -> "Series":
        if count < 2:
            raise UserError(f"--folds is {count}. Give 2 or more; 5 is usual.")
        layers = given_layers(request.overrides, request.file, None)
        for key in ("data.fold", "data.val_share"):
            if given_value(layers, key) is not None:
                raise UserError(f"--folds chooses the validation images itself. Leave out {key}.")
        if any(setting.startswith("data.folds=") for setting in request.overrides):
            raise UserError("--folds sets data.folds. Leave that out.")

        def settings(fold: int) -> list[str]:
            return [*request.overrides, f"data.folds={count}", f"data.fold={fold}"]

        open_data(replace(request, overrides=settings(count - 1)).settings())  # refuses too many folds
        return cls("folds", request, {f"fold-{fold}": settings(fold) for fold in range(count)})

    def train(self) -> int:
        """Returns the signal that stopped it, or 0. A run that fails does not stop the others."""
        model: list[str] = []
        for number, (name, settings) in enumerate(self.runs.items(), 1):
            varied = [setting for setting in settings if setting not in self.request.overrides]
            console.note(f"\nRun {number} of {len(self.runs)}: {' '.join(varied or settings)}")
            request = replace(self.request, overrides=[*model, *settings], out=self.folder / name)
            try:
                outcome = job.train(request)
            except (UserError, JobError) as error:
                if number == 1 and isinstance(error, UserError):
                    raise  # most likely all runs share the mistake, and the user is still watching
                console.error(str(error))
                continue
            if outcome.stopped_by:
                console.note(f"Stopped and saved at step {outcome.progress.step}.")
                return outcome.stopped_by
            self.finished.append(outcome.path)
            # The default depends on the network, which must not change the model between two runs.
            if request.takes_default_model:
                model = [f"model.name={outcome.config.model.name}"]
        return 0

    def require_complete(self) -> None:
        if failed := len(self.runs) - len(self.finished):
            raise JobError(f"{failed} of the {len(self.runs)} runs failed; see above.")

    def pool_folds(self) -> dict[str, Any]:
        from segcli.evaluation.several_runs import pool_folds

        self.require_complete()
        device = [each for each in self.request.overrides if each.startswith("device=")]
        return pool_folds(self.folder, self.finished, device)
