"""The worst and the best images of a split, as small pictures."""

import base64
import io
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from segcli.data import IGNORE, DataSpec, Split, rescale, rescale_mask
from segcli.display import to_display
from segcli.evaluation import Evaluation, ImageCounts
from segcli.models.base import SegNet
from segcli.prediction import Network, Segmenter, evaluating

EXAMPLES_PER_END = 3
LONGEST_SIDE = 480
ERROR_COLOR = (230, 30, 60)


@dataclass(frozen=True)
class Example:
    """One image's scores, and its pictures as data URIs by their captions."""

    counts: ImageCounts
    worst: bool
    pictures: dict[str, str]
    has_ignored: bool


def pick_examples(
    model: SegNet, split: Split, spec: DataSpec, evaluation: Evaluation, *, device: torch.device
) -> list[Example]:
    """The examples of a model that is on `device`, which is left in the mode in which it was."""
    with evaluating(model):
        segmenter = Segmenter(Network.from_model(model, device), spec)
        return render_examples(evaluation, split, spec, lambda _, image: segmenter.mask(image))


def render_examples(
    evaluation: Evaluation, split: Split, spec: DataSpec, predict: Callable[[int, Tensor], Tensor]
) -> list[Example]:
    """The images with the lowest mIoU, then those with the highest; none appears twice."""
    scored = [counts for counts in evaluation.images if counts.pixels]
    ranked = sorted(scored, key=lambda counts: counts.mean_iou)
    worst = ranked[: min(EXAMPLES_PER_END, (len(ranked) + 1) // 2)]
    # An image of one class throughout scores best, and shows nothing.
    varied = [counts for counts in ranked[len(worst) :] if np.count_nonzero(counts.truth) > 1]
    best = varied[::-1][:EXAMPLES_PER_END]
    examples = []
    for position, counts in enumerate(worst + best):
        image, truth = split.load(counts.index)
        pictures = _pictures(image, truth, predict(counts.index, image), spec)
        examples.append(Example(counts, position < len(worst), pictures, counts.pixels < truth.numel()))
    return examples


def _pictures(image: Tensor, truth: Tensor, prediction: Tensor, spec: DataSpec) -> dict[str, str]:
    shrink = min(1.0, LONGEST_SIDE / max(truth.shape))
    photo = to_display(rescale(image, replace(spec, scale=shrink)), spec)
    true, predicted = (rescale_mask(mask.numpy(), shrink) for mask in (truth, prediction))
    ignored = true == IGNORE
    # Ignored pixels are transparent, so that the page's hatching shows through them.
    colors = np.array([(*color, 255) for color in spec.colors] + [(0, 0, 0, 0)], dtype=np.uint8)
    errors = np.array(photo.convert("L").point(lambda grey: 150 + grey * 2 // 5).convert("RGB"))
    errors[(true != predicted) & ~ignored] = ERROR_COLOR
    return {
        "Image": data_uri(photo, "jpeg", quality=85),
        "Truth": data_uri(Image.fromarray(colors[np.where(ignored, -1, true)]), "png"),
        "Prediction": data_uri(Image.fromarray(colors[predicted]), "png"),
        "Errors": data_uri(Image.fromarray(errors), "jpeg", quality=80, subsampling=0),
    }


def data_uri(picture: Image.Image, kind: str, **options: int) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
