"""A run of each checkpoint format, as its release wrote it, must open whole. Never rewrite a fixture.

Each folder holds a run of a tiny model, the data that it was trained on, and what that release gave:
the scores, the probabilities for the first image, and the names and shapes of every model's weights.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import segcli
from segcli import checkpoint, models
from segcli.config import compose

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(params=range(1, checkpoint.FORMAT + 1))
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"format-{request.param}", tmp_path / "copy"))
    return json.loads(Path("expected.json").read_text())


def test_it_predicts_and_scores_as_it_did(cli, expected):
    chances = segcli.load("run").probabilities("data/images/0000.png")
    # Rounding may move an argmax on another processor, and with it a few pixels.
    assert np.isclose(chances, np.load("probabilities.npy"), atol=1e-4).mean() > 0.95
    scores = cli("eval", "run", "--json").json()
    assert [row["name"] for row in scores["classes"]] == expected["classes"]
    assert scores["mean_iou"] == pytest.approx(expected["mean_iou"], abs=0.01)


def test_it_resumes_as_it_did(cli, expected):
    before = Path("run/metrics.jsonl").read_text()
    finished = cli("train", "--out", "run", "--resume", f"train.max_steps={expected['resumed_to']}")
    assert finished.code == 0, finished.err
    after = Path("run/metrics.jsonl").read_text()
    assert after.startswith(before)
    assert json.loads(after.splitlines()[-1])["loss"] == pytest.approx(expected["resumed_loss"], rel=0.02)


def test_its_config_means_the_same(expected):
    saved = checkpoint.load("run").config
    assert compose(file=Path("run/config.yaml")).train == saved.train
    assert compose(file=Path("run/config.yaml")).model == saved.model


def test_every_model_keeps_the_names_and_shapes_of_its_weights(expected):
    for name, shapes in expected["weights"].items():
        with torch.device("meta"):
            weights = models.build(name, 4, pretrained=False).state_dict()
        assert {key: "x".join(map(str, tensor.shape)) for key, tensor in weights.items()} == shapes
