"""What `segcli eval` does: opens the model and the data, picks the split, and counts."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from segcli import backends, checkpoint, console, onnx_file
from segcli.config import Config, amend, compose
from segcli.config.data import DataConfig
from segcli.data import Dataset, DataSpec, Learnt, Split, open_dataset
from segcli.errors import UserError
from segcli.evaluation.counting import count, evaluate_segmenter
from segcli.evaluation.objects import Matching, ObjectScores
from segcli.evaluation.saved_masks import SavedMasks
from segcli.evaluation.scores import Evaluation, or_null
from segcli.evaluation.selection import Selection, select
from segcli.models.loss import Criterion
from segcli.prediction import Options, Segmenter
from segcli.prediction.manifest import learnt_in
from segcli.prediction.predictor import from_checkpoint, from_onnx, is_onnx
from segcli.prediction.tables import write_csv


@dataclass(frozen=True)
class Request:
    model: Path
    data: Path | None
    split: str | None
    overrides: Sequence[str]
    options: Options
    mask_values: str = "auto"
    matching: Matching | None = None
    """Given if objects are to be scored, whatever the labels hold."""
    brief: bool = False
    """For a caller that scores many runs: no word on how the data was read, and no contours."""


@dataclass(frozen=True)
class Outcome:
    evaluation: Evaluation
    selection: Selection
    predict: Callable[[int, Tensor], Tensor]
    """Gives the predicted mask again, from an image's index and pixels."""
    settings: dict[str, Any]
    objects: ObjectScores | None = None
    step: int | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {**self.selection.to_json(), "partial": self.evaluation.strokes, **self.evaluation.to_json()}
        if self.objects is not None:
            score = self.objects.score
            fields["object_f1"], fields["match_iou"] = or_null(score.value), self.objects.min_iou
            fields["object_f1_interval"] = score.interval and list(score.interval)
            for index, row in enumerate(fields["classes"]):
                row |= self.objects.of_class(index)
        return fields


def matching_for(
    objects: bool,
    pixel_size: str | None,
    min_area: str | float | None,
    split_touching: bool,
    match_iou: float | None,
) -> Matching | None:
    matching = Matching.parse(pixel_size, min_area, split_touching, match_iou)
    return matching if objects or matching != Matching() else None


class Opened(NamedTuple):
    """A model, and the images to score it on."""

    config: Config
    segmenter: Segmenter
    selection: Selection


def run(request: Request) -> Outcome:
    """Score a checkpoint, an ONNX file or a folder of predicted masks."""
    if _holds_masks(request.model):
        return _score_masks(request)
    if request.mask_values != "auto":
        raise UserError(f"--mask-values is for a folder of masks, and {request.model} is a model. Drop it.")
    return _score_onnx(request) if is_onnx(request.model) else _score_checkpoint(request)


def write_image_scores(path: Path, evaluation: Evaluation) -> None:
    scores = ["pixels", "loss", "pixel_accuracy", "mean_iou", "boundary_f1"]
    rows = (
        [image.name, *(getattr(image, score) for score in scores), *image.iou.tolist()]
        for image in evaluation.images
    )
    write_csv(path, ["image", *scores, *(f"iou_{name}" for name in evaluation.classes)], rows)


def _require_effect(request: Request, kind: str, settings: Sequence[str]) -> None:
    """Refuse a setting that would be dropped in silence."""
    groups = [setting.removesuffix(".*") for setting in settings]
    for override in request.overrides:
        if "=" in override and override.lstrip("+").split("=")[0].split(".")[0] not in groups:
            amend(Config(), [override])  # Names the nearest key, if this one is mistyped.
            raise UserError(f"{override} has no effect on eval of {kind}, which takes {', '.join(settings)}.")


def _holds_masks(path: Path) -> bool:
    run_files = ("config.yaml", checkpoint.BEST, checkpoint.LAST)
    return path.is_dir() and not any((path / name).exists() for name in run_files)


def _score_checkpoint(request: Request) -> Outcome:
    loaded = checkpoint.load(request.model)
    opened = open_checkpoint(request, loaded)
    config = opened.config
    criterion = Criterion(config.loss, loaded.class_weights, loaded.temperature)
    outcome = _score_model(request, opened, criterion.to(opened.segmenter.network.device))
    settings = outcome.settings | {"model": asdict(config.model), "loss": asdict(config.loss)}
    if loaded.thresholds and not loaded.spec.tuned_on:  # Tuned by a release that did not record them.
        console.note("If these are the images that `tune` was given, its goal is met here by construction.")
    return replace(outcome, settings=settings | {"thresholds": loaded.thresholds}, step=loaded.step)


def open_checkpoint(request: Request, loaded: checkpoint.Checkpoint) -> Opened:
    _require_effect(request, "a checkpoint", ["data.*", "loss.*", "device", "backend"])
    # Where and how it was trained says nothing about this machine.
    trained = replace(loaded.config, device="auto", backend="auto")
    config = amend(trained, request.overrides, data_dir=request.data)
    same_folder = config.data.root == trained.data.root
    if same_folder and config.data.root is not None and not Path(config.data.root).exists():
        raise UserError(
            f"The model's data, {config.data.root}, is not there. Give its place with --data DIR."
        )
    segmenter = replace(from_checkpoint(loaded, config.device, request.options), spec=loaded.listed_spec)
    return _with_data(request, config, segmenter, same_folder)


def _score_onnx(request: Request) -> Outcome:
    _require_effect(request, "an ONNX file", ["data.*", "device"])
    model = onnx_file.load(request.model)
    spec, scale = model.spec, model.built_in_scale
    trained = Config(
        data=DataConfig(exif=spec.exif, max_pixels=spec.max_pixels, scale=scale, partial=spec.partial)
    )
    config = amend(trained, request.overrides, data_dir=request.data)
    if config.data.scale != scale:
        raise UserError(
            f"{request.model} has data.scale={scale:g} built in. Drop data.scale, or score the checkpoint."
        )
    # The file does the shrinking, which must not happen twice.
    config = replace(config, data=replace(config.data, scale=1.0))
    segmenter = from_onnx(model, config.device, request.options)
    if config.data.root is None and open_dataset(config.data).fingerprint != spec.fingerprint:
        raise UserError(f"{request.model} does not say where its data is. Give it with --data DIR.")
    return _score_model(request, _with_data(request, config, segmenter, same_folder=False), None)


def _with_data(request: Request, config: Config, segmenter: Segmenter, same_folder: bool) -> Opened:
    spec = replace(segmenter.spec, scale=config.data.scale)
    # Each image is read once, so a cache would only take memory.
    dataset = _open(replace(config.data, cache_mb=0), spec, request.brief)
    segmenter = replace(segmenter, spec=dataset.spec)
    other_data = bool(dataset.changes) and not same_folder
    if dataset.changes and same_folder and not request.brief:
        console.note(f"The data differs from that of training: {dataset.changes}.")
    if dataset.spec.learnt is None and dataset.changes:
        console.warn(
            "This model is from before segcli recorded what a model learns from, and its data is not as it "
            "was. If it was trained on any of these images, the scores are too high."
        )
    return Opened(config, segmenter, select(dataset, config.data, request.split, other_data=other_data))


def _object_scores(request: Request, split: Split) -> ObjectScores | None:
    wanted = request.matching is not None or split.spec.instances
    return ObjectScores(split, request.matching or Matching()) if wanted else None


def _score_model(request: Request, opened: Opened, criterion: Criterion | None) -> Outcome:
    config, segmenter, selection = opened.config, opened.segmenter, opened.selection.without_tuned()
    split = selection.split
    objects = _object_scores(request, split)
    with backends.use(config.backend), console.progress("Evaluating", len(split)) as bar:
        observe = objects.add if objects else None
        evaluation = evaluate_segmenter(
            segmenter, split, criterion, boundary=not request.brief, advance=bar.advance, observe=observe
        )
    wrong = {image.index: image.pixels - int(image.correct.sum()) for image in evaluation.images}
    if own_answers := [index for index, pixels in wrong.items() if selection.is_own_answer(index, pixels)]:
        rest = replace(selection.without_predictions(own_answers), trusted=True)
        return _score_model(request, opened._replace(selection=rest), criterion)

    def predict(index: int, image: Tensor) -> Tensor:
        with backends.use(config.backend):
            mask, maps = segmenter.gather(image)
        return objects.written(index, mask, maps) if objects else mask

    if objects and split.spec.instances:
        evaluation = evaluation.with_objects(objects.by_image)
    settings = {
        **asdict(request.options),
        "device": str(segmenter.network.device),
        "data": asdict(config.data),
    }
    return Outcome(evaluation, selection, predict, settings, objects)


def _score_masks(request: Request) -> Outcome:
    _require_effect(request, "a folder of masks", ["data.*"])
    config = compose(request.overrides, data_dir=request.data)
    if config.data.root is None:
        raise UserError(
            f"{request.model} holds no {checkpoint.BEST}. Give a run folder, or, to score the masks in this "
            "one, give the labelled images with --data DIR."
        )
    if request.options != Options():
        raise UserError(f"{request.model} holds finished masks, so --tile, --flip and --scales do not apply.")
    dataset = _open(config.data, None, request.brief)
    dataset.spec = replace(dataset.spec, listing=(), learnt=Learnt(learnt_in(request.model)))
    selection = select(dataset, config.data, request.split, other_data=True, has_model=False)
    masks = SavedMasks(request.model, selection.split, dataset.spec, request.mask_values)
    if own_answers := [index for index in masks.exact_predictions() if selection.is_own_answer(index, 0)]:
        selection = selection.without_predictions(own_answers)
        masks = SavedMasks(request.model, selection.split, dataset.spec, masks.values)
    split = selection.split
    objects = _object_scores(request, split)
    with console.progress("Evaluating", len(split)) as bar:
        observe = objects.add if objects else None
        evaluation = count(masks.compare, split, dataset.spec, advance=bar.advance, observe=observe)
    settings = {"mask values": masks.values, "data": asdict(config.data)}
    return Outcome(evaluation, selection, lambda index, _: masks.mask(index), settings, objects)


def _open(config: DataConfig, spec: DataSpec | None, quiet: bool) -> Dataset:
    dataset = open_dataset(config, spec)
    if quiet:
        return dataset
    for guess in dataset.guesses:
        console.note(guess)
    for warning in dataset.warnings:
        console.warn(warning)
    return dataset
