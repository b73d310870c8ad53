import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

from segcli.config import LossConfig
from segcli.data import IGNORE
from segcli.evaluation import evaluate, evaluate_segmenter
from segcli.evaluation.counting import confusion_matrix, count
from segcli.evaluation.intervals import Score, describe, mean_iou_name
from segcli.models.loss import Criterion
from tests.prediction.helpers import (
    CPU,
    all_logits,
    random_image,
    random_model,
    segmenter_of,
    spec_of,
    split_of,
)


def score(truths, predictions, classes):
    spec = spec_of(classes)
    split = split_of(spec, [(random_image(*truth.shape), truth) for truth in truths])
    return count(lambda index: (truths[index], predictions[index], 0.0, None), split, spec, boundary=False)


def random_split(spec, sizes=((33, 47), (20, 31), (41, 18))):
    torch.manual_seed(2)
    return split_of(spec, [(random_image(*size), torch.randint(-1, 3, size)) for size in sizes])


def test_scores_equal_those_of_scikit_learn():
    # Class 3 is only in the truth, class 4 only predicted, and class 5 in neither.
    torch.manual_seed(0)
    truths = [torch.randint(-1, 4, size) for size in [(30, 41), (7, 5), (19, 60)]]
    predictions = [torch.where(torch.rand(t.shape) < 0.6, t, torch.randint(3, t.shape)) for t in truths]
    predictions = [p.clamp(min=0).masked_fill(p == 3, 4) for p in predictions]
    found = score(truths, predictions, 6)

    true, predicted = (
        torch.cat([mask.flatten() for mask in masks]).numpy() for masks in (truths, predictions)
    )
    true, predicted = true[true != IGNORE], predicted[true != IGNORE]
    each = {"labels": range(6), "average": None, "zero_division": np.nan}
    assert found.confusion.dtype == np.int64
    np.testing.assert_array_equal(found.confusion, metrics.confusion_matrix(true, predicted, labels=range(6)))
    np.testing.assert_allclose(found.accuracy, metrics.recall_score(true, predicted, **each))
    np.testing.assert_allclose(found.precision, metrics.precision_score(true, predicted, **each))
    np.testing.assert_allclose(found.dice, metrics.f1_score(true, predicted, **each))
    np.testing.assert_allclose(found.iou, [*metrics.jaccard_score(true, predicted, average=None), np.nan])
    assert found.pixel_accuracy == pytest.approx(metrics.accuracy_score(true, predicted))
    assert found.mean_iou == pytest.approx(metrics.jaccard_score(true, predicted, average="macro"))
    assert found.mean_accuracy == pytest.approx(
        metrics.recall_score(true, predicted, labels=range(4), average="macro")
    )
    assert found.to_json()["classes"][4:] == [
        {"name": "c4", "iou": 0, "accuracy": None, "precision": 0, "dice": 0, "pixels": 0},
        {"name": "c5", "iou": None, "accuracy": None, "precision": None, "dice": None, "pixels": 0},
    ]


def test_many_classes_do_not_overflow_the_masks_type():
    truth, prediction = (
        torch.tensor([[299, IGNORE]], dtype=torch.int16),
        torch.tensor([[255, 0]], dtype=torch.uint8),
    )
    confusion = confusion_matrix(truth, prediction, 300)
    assert confusion[299, 255] == confusion.sum() == 1


def test_a_split_with_every_pixel_ignored_has_no_scores():
    found = score([torch.full((4, 4), IGNORE)] * 2, [torch.zeros(4, 4, dtype=torch.int64)] * 2, 2).to_json()
    assert {found[key] for key in ("loss", "pixel_accuracy", "mean_iou", "mean_iou_interval")} == {None}


def test_the_interval_is_as_wide_as_the_scores_of_fresh_samples_are_spread():
    random = np.random.default_rng(0)

    def sample():
        truth = torch.arange(100).view(10, 10) % 2
        wrong = [torch.from_numpy(random.random((10, 10)) < random.uniform(0, 0.5)) for _ in range(40)]
        return score([truth] * 40, [truth ^ mask for mask in wrong], 2)

    samples = [sample() for _ in range(60)]
    low, high = samples[0].score.interval
    assert low < samples[0].mean_iou < high
    assert samples[0].score.interval == (low, high)
    width = np.mean([np.diff(found.score.interval) for found in samples[:10]])
    assert width == pytest.approx(2 * 1.96 * np.std([found.mean_iou for found in samples]), rel=0.2)


@pytest.mark.parametrize("images", [2, 3, 5, 15])
def test_the_interval_of_a_few_images_holds_the_score_of_many(images):
    random = np.random.default_rng(0)
    totals = random.lognormal(8, 0.5, (1000, images, 1))
    hits = totals * random.beta(8, 2, totals.shape)
    intervals = [Score("mIoU", *counts).interval for counts in zip(hits, totals, strict=True)]
    assert np.mean([low <= 0.8 <= high for low, high in intervals]) > 0.92


def test_three_perfect_images_of_strokes_are_neither_certain_nor_plain_miou():
    perfect = Score(mean_iou_name(strokes=True), np.full((3, 2), 50), np.full((3, 2), 50))
    assert str(perfect) == "mIoU on strokes 100.0 (95% interval 85.7 to 100.0, 3 images)"
    assert str(Score.from_json(perfect.to_json())) == str(perfect)
    assert describe("mIoU", 0.948, None, 1) == "mIoU 94.8 (1 image, too few for an interval)"


def test_one_image_has_no_interval():
    assert score([torch.eye(3).long()], [torch.eye(3).long()], 2).score.interval is None


def test_shards_add_up_to_the_whole_split():
    spec, model, criterion = spec_of(), random_model(), Criterion(LossConfig())
    split = random_split(spec)
    whole, *shards = (
        evaluate(model, split, spec, criterion, device=CPU, indices=indices)
        for indices in (None, [1], [], [0, 2])
    )
    first, empty, second = pickle.loads(pickle.dumps(shards))
    assert (first + empty + second).to_json() == whole.to_json()
    with pytest.raises(ValueError, match="different images"):
        first + whole


@pytest.mark.parametrize(("scale", "tile"), [(1, 0), (0.5, 0), (0.5, 8)])
def test_loss_and_counts_are_taken_at_the_masks_own_size(scale, tile):
    spec, weights = spec_of(scale=scale), [0.5, 1.0, 3.0]
    split, segmenter = random_split(spec), segmenter_of(random_model(), spec, tile=tile)
    found = evaluate_segmenter(segmenter, split, Criterion(LossConfig(), weights), boundary=False)

    pairs = [split.load(index) for index in range(len(split))]
    logits = torch.cat([all_logits(segmenter, image).flatten(1).T for image, _ in pairs])
    target = torch.cat([mask.flatten() for _, mask in pairs]).long()
    total = F.cross_entropy(logits, target, torch.tensor(weights), ignore_index=IGNORE, reduction="sum")
    assert found.loss == pytest.approx(total.item() / split.class_pixels.sum(), rel=1e-5)
    np.testing.assert_array_equal(found.pixels, split.class_pixels.sum(0))
    assert math.isnan(found.boundary_f1)


@pytest.mark.parametrize("training", [True, False])
def test_the_model_is_scored_in_eval_mode_and_left_as_it_was(training):
    spec, model = spec_of(), random_model()
    split = random_split(spec)
    expected = evaluate(model, split, spec, None, device=CPU, boundary=False)
    model.train(training).encoder.eval()
    modes = [layer.training for layer in model.modules()]
    found = evaluate(model, split, spec, None, device=CPU, boundary=False)
    np.testing.assert_array_equal(found.confusion, expected.confusion)
    assert [layer.training for layer in model.modules()] == modes
