"""Each output must be scored, and predicted, at the very pixel whose label trains it."""

from fractions import Fraction

import pytest
import torch

from segcli import ops
from segcli.data import IGNORE
from segcli.evaluation import evaluate_segmenter
from segcli.models.loss import align_target
from segcli.prediction import Predictor
from tests.prediction.helpers import random_image, random_model, segmenter_of, split_of


def outputs_at_their_labels(model, image):
    """A mask with the raw outputs' classes where the loss takes its labels from, and ignored elsewhere."""
    geometry = model.geometry
    # Training may crop anywhere. This crop has the pooling grid of the reflected image.
    start = -geometry.margin % geometry.total_stride
    with torch.no_grad():
        logits = model(image[None, :, start:, start:])[0]
    pixel_numbers = torch.arange(image[0].numel()).view(image.shape[1:])
    target = align_target(pixel_numbers[None, start:, start:], geometry)
    trained_on = ops.adjust_target(target, logits.shape[1:], Fraction(1, geometry.stride))[0]
    truth = torch.full_like(pixel_numbers, IGNORE)
    labelled = trained_on != IGNORE
    truth.view(-1)[trained_on[labelled]] = logits.argmax(0)[labelled]
    if geometry.border:
        # At the far edges, the reflection fills pooling windows that the crop leaves partial.
        truth[-geometry.reach :] = truth[:, -geometry.reach :] = IGNORE
    return truth


def balanced(model, image):
    """Shifts the classifier's bias so that every class is predicted often."""
    with torch.no_grad():
        bias = next(value for name, value in model.classifier.named_parameters() if name.endswith("bias"))
        bias -= model(image[None]).mean((0, 2, 3))
    return model


@pytest.mark.parametrize("tile", [0, 56])
@pytest.mark.parametrize("size", [(131, 157), (134, 129)])
@pytest.mark.parametrize(
    ("padding", "output_stride"), [("valid", 1), ("valid", 2), ("valid", 4), ("same", 2), ("same", 4)]
)
def test_eval_and_predict_put_each_output_on_its_label(padding, output_stride, size, tile):
    image = random_image(*size)
    model = balanced(random_model(padding=padding, output_stride=output_stride), image)
    truth = outputs_at_their_labels(model, image)
    labelled = truth != IGNORE
    assert labelled.sum() > 100

    segmenter = segmenter_of(model, tile=tile)
    predicted = torch.from_numpy(Predictor(segmenter).predict(image.permute(1, 2, 0).numpy()))
    assert predicted.shape == size
    assert (predicted == truth)[labelled].all()

    shifted = [truth.roll(step, axis) for step in (1, -1) for axis in (0, 1)]
    split = split_of(segmenter.spec, [(image, mask) for mask in (truth, torch.zeros_like(truth), *shifted)])
    exact, dense, *off_by_one = evaluate_segmenter(segmenter, split, None, boundary=False).images
    assert exact.pixel_accuracy == 1
    assert dense.pixels == truth.numel()
    assert all(counts.pixel_accuracy < 0.97 for counts in off_by_one)
