"""What `segcli suggest` does: predicts the images that have no labels, and chooses among them."""

import os
from collections.abc import Container, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from segcli import checkpoint, console, memory
from segcli.config import Config
from segcli.config.data import DataConfig
from segcli.data import DataSpec, Picture, image_facts
from segcli.errors import JobError, UserError
from segcli.labelling.choosing import STRIDE, Chooser, Doubts
from segcli.labelling.features import cache_features
from segcli.labelling.handing_over import Place, hand_over
from segcli.labelling.labelled import Labelled
from segcli.prediction import Options, Segmenter, open_model
from segcli.prediction.destination import is_predicted_mask
from segcli.prediction.inputs import Input, find_images, read_frames
from segcli.prediction.manifest import taking_turns
from segcli.prediction.outputs import require_writable
from segcli.prediction.predictor import from_checkpoint, is_onnx
from segcli.wording import counted


@dataclass
class Suggestions:
    images: list[dict[str, Any]] = field(default_factory=list)
    candidates: int = 0
    labelled: int = 0
    near_duplicates: int = 0
    problems: list[str] = field(default_factory=list)
    """A message for each input that could not be read."""


def suggest(
    model: Path, inputs: Sequence[str], count: int, out: Path | None, data: Path | None, device: str
) -> Suggestions:
    """`data` stands in for the model's own data folder. An input that fails is reported, and left out."""
    segmenter, config = open_segmenter(model, device)
    segmenter.network.require_probabilities("suggest")
    sources, problems = find_images(inputs, is_predicted_mask)
    if not sources:
        raise UserError("\n".join(problems))
    if out is not None:
        require_writable(out)
    # Whoever comes second must see what the first has handed over, before choosing.
    with taking_turns(out) if out else nullcontext():
        labelled = _labelled(segmenter.spec, config.data, data, inputs, out)
        return _suggest(segmenter, sources, problems, labelled, count, out)


def _suggest(
    segmenter: Segmenter,
    sources: list[Path],
    problems: list[str],
    labelled: Labelled,
    count: int,
    out: Path | None,
) -> Suggestions:
    result = Suggestions(problems=problems)
    for problem in problems:
        console.error(problem)
    images = [source for source in sources if source.resolve() not in labelled.masks]
    unlabelled = [source for source in images if source.resolve() not in labelled.images]
    result.labelled = len(images) - len(unlabelled)
    surveyed = list(_survey(segmenter, unlabelled, labelled.thumbnails, result))
    if not surveyed and result.problems:
        return result
    if not surveyed:
        raise UserError(
            f"Nothing is left to suggest: {counted(result.labelled, 'image')} with labels already, "
            "and no others. Give new images."
        )
    places, doubts, thumbnails = zip(*surveyed, strict=True)
    chooser = Chooser(doubts, thumbnails, list(labelled.thumbnails.values()), segmenter.spec.titles)
    choices = list(islice(chooser, min(count, len(places))))
    result.candidates = len(places)
    result.near_duplicates += chooser.passed_over
    chosen = [places[choice.image] for choice in choices]
    copies = hand_over(segmenter, chosen, out) if out else {}
    result.images = [
        {
            "image": str(place.source),
            "score": round(choice.score, 4),
            "reason": choice.reason,
            "frame": place.frame,
            "copy": str(copies[place]) if out else None,
        }
        for place, choice in zip(chosen, choices, strict=True)
    ]
    return result


def open_segmenter(model: Path, device: str) -> tuple[Segmenter, Config]:
    if is_onnx(model):
        return open_model(model, device, Options()), Config()
    loaded = checkpoint.load(model)
    segmenter = from_checkpoint(loaded, device, Options())
    # A tuned encoder's features would be of no use to the next round.
    if set(loaded.config.train.freeze or ()) >= set(dict(loaded.model.encoder.named_children())):
        cache_features(loaded.model, loaded.config)
    return segmenter, loaded.config


def _labelled(
    spec: DataSpec, trained: DataConfig, data: Path | None, inputs: Sequence[str], out: Path | None
) -> Labelled:
    """Those in the model's data folder as it is now, in the input folders, and in `out`."""
    labelled = Labelled(spec)
    if data is not None:
        labelled.add(replace(trained, root=str(data)))
    elif trained.root is None:
        console.warn("The model names no data folder. To pass over its images, give that with --data DIR.")
    else:
        try:
            labelled.add(trained)
        except UserError as error:
            console.warn(f"The images that the model was trained on may be suggested again. {error}")
    for folder in map(os.path.expanduser, inputs):
        with suppress(UserError):  # It is no folder, or holds no labels, as most will not.
            labelled.add(DataConfig(root=folder))
    if out is not None:
        with suppress(UserError):
            labelled.add(DataConfig(root=str(out)), with_predictions=True)
    return labelled


def _survey(
    segmenter: Segmenter, sources: list[Path], labelled: Container[str], result: Suggestions
) -> Iterator[tuple[Place, Doubts, str]]:
    """Each image's or frame's doubts and thumbnail, which is all that is kept of it."""
    seen = set()
    with console.progress("Predicting", len(sources)) as bar:
        for number, source in enumerate(sources):
            try:
                for image, share in read_frames(source, segmenter.spec):
                    facts = image_facts(Picture(image.array.transpose(1, 2, 0)), segmenter.spec.channels)
                    if facts.digest in labelled:
                        result.labelled += 1
                    elif facts.digest in seen:
                        result.near_duplicates += 1
                    else:
                        seen.add(facts.digest)
                        yield Place(source, image.frame), doubts_of(segmenter, image), facts.thumbnail
                    bar.update(number + share * (image.frame or 1))
            except UserError as error:
                result.problems.append(str(error) if source.name in str(error) else f"{source}: {error}")
                console.error(result.problems[-1])
            except Exception as error:
                if not memory.ran_out(error):
                    raise
                raise JobError(
                    f"{source}: memory ran out. Free some, or cut the image into parts."
                ) from error


def doubts_of(segmenter: Segmenter, image: Input) -> Doubts:
    return Doubts.of(_logits(segmenter, image))


def _logits(segmenter: Segmenter, image: Input) -> Iterator[Tensor]:
    for region, logits in segmenter.blocks(image.pixels):
        logits = segmenter.calibrated(logits[:, ::STRIDE, ::STRIDE]).flatten(1).cpu()
        if image.no_data is not None:
            logits = logits[:, torch.from_numpy(~image.no_data[region][::STRIDE, ::STRIDE]).flatten()]
        yield logits
