"""Calibrated probabilities, and flags for images that are unlike the training images."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import segcli
from segcli import checkpoint
from segcli.data import IGNORE, open_dataset, shapes
from segcli.evaluation import evaluate
from segcli.evaluation.confidence import Confidence
from tests.conftest import TINY
from tests.data.helpers import save


@pytest.mark.parametrize("temperature", [0.7, 1, 2.3])
def test_the_temperature_that_logits_are_off_by_is_found(temperature):
    torch.manual_seed(0)
    logits = 2 * torch.randn(900, 900, 4)
    truth = torch.distributions.Categorical(logits=logits).sample()
    truth[:100] = IGNORE
    halves = zip((temperature * logits.permute(2, 0, 1)).chunk(2, 1), truth.chunk(2), strict=True)
    found = sum((Confidence.of(*half) for half in halves), Confidence.none())
    assert found.best_temperature == pytest.approx(temperature, rel=0.04)
    assert (found.error < 0.015) == (temperature == 1)


def test_the_error_is_the_gap_between_confidence_and_accuracy():
    logits, truth = torch.tensor([0.9, 0.1]).log().view(2, 1, 1).expand(2, 20, 20), torch.zeros(20, 20)
    truth[:5] = 1
    assert Confidence.of(logits, truth).error == pytest.approx(0.9 - 0.75)
    nothing = Confidence.of(logits, torch.full_like(truth, IGNORE))
    assert math.isnan(nothing.error) and nothing.best_temperature == 1


def test_the_best_checkpoint_has_its_temperature_built_in(cli, tiny_data, tmp_path):
    # With one validation, the best step is the last on every processor.
    run, settings = tmp_path / "run", ("train.max_steps=60", "train.val_every=60", "train.lr=0.01")
    assert cli("train", "--data", tiny_data, "--out", run, *TINY, *settings).code == 0
    best, last = checkpoint.load(run), checkpoint.load(run / checkpoint.LAST)
    assert best.step == last.step and abs(best.temperature - 1) > 0.05 and last.temperature == 1
    image = torch.from_numpy(shapes.draw(0, 48)[0]).permute(2, 0, 1)[None].float()
    torch.testing.assert_close(best.model(image) * best.temperature, last.model(image), atol=1e-4, rtol=1e-4)
    calibrated, raw = (cli("eval", saved.path, "--json").json() for saved in (best, last))
    assert calibrated["calibration_error"] != raw["calibration_error"]
    val = open_dataset(best.config.data, best.spec).splits["val"]
    left = evaluate(best.model, val, best.spec, None, device=torch.device("cpu")).confidence.best_temperature
    assert left == pytest.approx(1, abs=0.03)
    assert calibrated["loss"] == pytest.approx(raw["loss"], rel=1e-4)


def test_unfamiliar_images_are_flagged_with_a_reason(cli, tiny_run, tmp_path):
    image = shapes.draw(99, 48)[0]
    changed = {
        "darker": image // 8,
        "smoother": ndimage.gaussian_filter(image, (5, 5, 0)),
        "stronger in red": np.dstack([image[..., 0] // 4 + 190, image[..., 1:] // 2]),
    }
    for name, pixels in {"usual": image, **changed}.items():
        save(tmp_path / f"in/{name}.png", pixels)
    save(tmp_path / "in/broken.png", "no image")
    result = cli("predict", tiny_run, tmp_path / "in", "--out", tmp_path / "out", "--json")
    fields = json.loads(result.out)
    assert (result.code, fields["masks"], len(fields["problems"])) == (2, 4, 1)
    reasons = {each["image"]: each["reason"] for each in fields["unfamiliar"]}
    assert len(reasons) == 3 and "check their masks: 3 of 4" in result.err
    for name in changed:
        assert name in reasons[str(tmp_path / f"in/{name}.png")]


def test_any_size_is_judged_and_a_model_without_ranges_flags_nothing(tiny_run, tmp_path):
    saved, black = checkpoint.load(tiny_run), np.zeros((1, 1, 3), np.uint8)
    checkpoint.save(replace(saved, spec=replace(saved.spec, usual=())), tmp_path / "old.safetensors")
    assert "darker" in segcli.load(tiny_run).unlike_training(black)
    assert segcli.load(tmp_path / "old.safetensors").unlike_training(black) is None
