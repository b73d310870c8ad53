"""The commands as Python functions. They run the same jobs as the command line."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from segcli import machine
from segcli.config.values import as_overrides
from segcli.files import expand_home
from segcli.prediction import Predictor

if TYPE_CHECKING:
    from segcli.training.planning.request import Request
    from segcli.training.series import Series

Place = str | PathLike[str]


class Model(Predictor):
    """A trained model, with all that can be done with it."""

    path: Path
    """The run folder or the file that it was opened from."""
    _device: str

    @classmethod
    def load(
        cls,
        path: Place,
        *,
        device: str = "auto",
        tile: int | None = None,
        flip: bool = False,
        scales: Sequence[float] = (1.0,),
        bands: int | Sequence[int] | None = None,
    ) -> Self:
        machine.limit_threads()
        model = super().load(path, device=device, tile=tile, flip=flip, scales=scales, bands=bands)
        model.path, model._device = expand_home(path).absolute(), device
        return model

    def __repr__(self) -> str:
        return f"<segcli model {self.path}: {', '.join(self.classes)}>"

    def evaluate(
        self,
        data: Place | None = None,
        split: str | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        objects: bool = False,
        pixel_size: str | None = None,
        min_area: str | float | None = None,
        split_touching: bool = False,
        match_iou: float | None = None,
    ) -> dict[str, Any]:
        """The fields of `segcli eval --json`."""
        from segcli.evaluation import job

        matching = job.matching_for(objects, pixel_size, min_area, split_touching, match_iou)
        overrides = [f"device={self._device}", *as_overrides(settings or {})]
        options = self._segmenter.options
        request = job.Request(self.path, _path(data), split, overrides, options, matching=matching)
        return job.run(request).to_json()

    def export(
        self,
        path: Place | None = None,
        *,
        format: str | None = None,
        size: tuple[int, int] | None = None,
        output: str = "logits",
        int8: bool = False,
        data: Place | None = None,
    ) -> Path:
        """Writes and verifies a file, as `segcli export` does. `size` is a height and a width."""
        from segcli import checkpoint, console
        from segcli.export import export

        saved = checkpoint.load(self.path)
        exported = export(saved, _path(path), format, size, output=output, int8=int8, data=_path(data))
        for warning in exported.warnings:
            console.warn(warning)
        return exported.path


def train(request: "Request") -> Model:
    from segcli.training import job

    outcome = job.train(request)
    if outcome.stopped_by:
        raise KeyboardInterrupt(
            f"Saved at step {outcome.progress.step}. Go on with out='{outcome.path}', resume=True."
        )
    return Model.load(outcome.path, device=outcome.config.device)


def train_series(series: "Series") -> None:
    if series.train():
        raise KeyboardInterrupt(f"Saved. Go on with out='{series.folder}', resume=True.")
    series.require_complete()


def request(
    data: Place | None,
    out: Place | None = None,
    time: str | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    config: Place | None = None,
) -> "Request":
    from segcli.training.planning.request import Request

    machine.limit_threads()
    overrides = as_overrides(settings or {}) + ([] if time is None else [f"train.time={time}"])
    return Request(overrides, _path(config), _path(data), _path(out), resume)


def _path(place: Place | None) -> Path | None:
    return None if place is None else expand_home(place)
