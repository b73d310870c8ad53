"""What `segcli eval` does: opens the model and the data, picks the split, and counts."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from segcli import backends, checkpoint, console, onnx_file
from segcli.config import Config, amend, compose
from segcli.config.data import DataConfig
from segcli.data import Dataset, DataSpec, Split, open_dataset
from segcli.errors import UserError
from segcli.evaluation.counting import count, evaluate_segmenter
from segcli.evaluation.objects import Matching, ObjectScores
from segcli.evaluation.saved_masks import SavedMasks
from segcli.evaluation.scores import Evaluation
from segcli.models.loss import Criterion
from segcli.prediction import Options, Segmenter
from segcli.prediction.predictor import from_checkpoint, from_onnx, is_onnx
from segcli.prediction.tables import write_csv

EVERYTHING = "all"
SPLIT_SPELLINGS = {"valid": "val", "validation": "val"}


@dataclass(frozen=True)
class Request:
    model: Path
    data: Path | None
    split: str | None
    overrides: Sequence[str]
    options: Options
    mask_values: str = "auto"
    matching: Matching | None = None
    """Given if objects are to be scored too."""
    boundary: bool = True
    quiet: bool = False
    """Leaves out how the data was read, for a caller that opens it many times."""


@dataclass(frozen=True)
class Outcome:
    evaluation: Evaluation
    split_name: str
    split: Split
    predict: Callable[[int, Tensor], Tensor]
    """Gives the predicted mask again, from an image's index and pixels."""
    settings: dict[str, Any]
    objects: ObjectScores | None = None
    step: int | None = None

    def to_json(self) -> dict[str, Any]:
        fields = {
            "split": self.split_name,
            "partial": self.split.spec.partial,
            "uncorrected": self.split.spec.uncorrected,
            **self.evaluation.to_json(),
        }
        for index, row in enumerate(fields["classes"]):
            row |= self.objects.of_class(index) if self.objects else {}
        return fields


def matching_for(
    objects: bool,
    pixel_size: str | None,
    min_area: str | float | None,
    split_touching: bool,
    match_iou: float | None,
) -> Matching | None:
    matching = Matching.parse(pixel_size, min_area, split_touching, match_iou)
    if not objects and matching != Matching():
        raise UserError(
            "--pixel-size, --min-area, --split-touching and --match-iou apply to objects. Add --objects."
        )
    return matching if objects else None


class Opened(NamedTuple):
    """A model, and the images to score it on."""

    config: Config
    segmenter: Segmenter
    split_name: str
    split: Split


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
    return replace(outcome, settings=settings | {"thresholds": loaded.thresholds}, step=loaded.step)


def open_checkpoint(request: Request, loaded: checkpoint.Checkpoint) -> Opened:
    _require_effect(request, "a checkpoint", ["data.*", "loss.*", "device", "backend"])
    # Where and how it was trained says nothing about this machine.
    trained = replace(loaded.config, device="auto", backend="auto")
    config = amend(trained, request.overrides, data_dir=request.data)
    same_folder = config.data.root == trained.data.root
    if same_folder and config.data.root is not None and not Path(config.data.root).is_dir():
        raise UserError(
            f"The model's data, {config.data.root}, is not there. Give its place with --data DIR."
        )
    return _with_data(request, config, from_checkpoint(loaded, config.device, request.options), same_folder)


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
    spec = replace(segmenter.spec, scale=config.data.scale, exif=config.data.exif)
    segmenter = replace(segmenter, spec=spec)
    # Each image is read once, so a cache would only take memory.
    dataset = _open(replace(config.data, cache_mb=0), spec, request.quiet)
    changed = dataset.fingerprint != spec.fingerprint
    name, split = _pick_split(dataset, request.split, other_data=changed and not same_folder)
    if changed and same_folder and not (dataset.own_val or dataset.pinned_val) and name == "val":
        console.warn("The data or its settings changed since training, so val may hold training images.")
    return Opened(config, segmenter, name, split)


def _score_model(request: Request, opened: Opened, criterion: Criterion | None) -> Outcome:
    config, segmenter, name, split = opened
    objects = ObjectScores(split, request.matching) if request.matching else None
    with backends.use(config.backend), console.progress("Evaluating", len(split)) as bar:
        observe = objects.add if objects else None
        evaluation = evaluate_segmenter(
            segmenter, split, criterion, boundary=request.boundary, advance=bar.advance, observe=observe
        )

    def predict(_: int, image: Tensor) -> Tensor:
        with backends.use(config.backend):
            return segmenter.mask(image)

    settings = {
        **asdict(request.options),
        "device": str(segmenter.network.device),
        "data": asdict(config.data),
    }
    return Outcome(evaluation, name, split, predict, settings, objects)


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
    dataset = _open(config.data, None, request.quiet)
    name, split = _pick_split(dataset, request.split, other_data=True)
    masks = SavedMasks(request.model, split, dataset.spec, request.mask_values)
    objects = ObjectScores(split, request.matching) if request.matching else None
    with console.progress("Evaluating", len(split)) as bar:
        observe = objects.add if objects else None
        evaluation = count(masks.compare, split, dataset.spec, advance=bar.advance, observe=observe)
    settings = {"mask values": masks.values, "data": asdict(config.data)}
    return Outcome(evaluation, name, split, lambda index, _: masks.mask(index), settings, objects)


def _open(config: DataConfig, spec: DataSpec | None, quiet: bool) -> Dataset:
    dataset = open_dataset(config, spec)
    if quiet:
        return dataset
    for guess in dataset.guesses:
        console.note(guess)
    for warning in dataset.warnings:
        console.warn(warning)
    return dataset


def _pick_split(dataset: Dataset, name: str | None, other_data: bool) -> tuple[str, Split]:
    splits = {**dataset.splits, EVERYTHING: dataset.everything}
    if name is None and other_data and not dataset.own_val:
        name = EVERYTHING
        console.note(
            f"This data has no validation split of its own, so all {len(dataset.everything)} images are "
            "scored. If the model was trained on some of them, choose a --split."
        )
    name = "val" if name is None else SPLIT_SPELLINGS.get(name.lower(), name.lower())
    if name not in splits:
        found = ", ".join(f"{key} ({len(split)})" for key, split in splits.items())
        raise UserError(f"The data has no labelled split '{name}'. Give --split one of: {found}.")
    if not splits[name].class_pixels.any():
        raise UserError(
            f"Every pixel of the split '{name}' is ignored. Choose another --split or data.ignore."
        )
    return name, splits[name]
