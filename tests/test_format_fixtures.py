"""Runs and exports, as their releases wrote them, must open whole. Never rewrite a fixture.

A run's folder holds the data that it was trained on, and what that release gave: the scores, the
probabilities for the first image, and the names and shapes of weights. `fixtures/make.py` adds one.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from scipy import ndimage

import segcli
from segcli import checkpoint, models
from segcli.config import compose
from segcli.config.cards import cards
from tests.fixtures.seeded import restore

FIXTURES = Path(__file__).with_name("fixtures")
RUNS = sorted(file.parent.name for file in FIXTURES.glob("*/expected.json"))


@pytest.fixture(params=RUNS)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "copy"))
    for file in Path("run").glob("*.safetensors"):
        restore(file)
    return json.loads(Path("expected.json").read_text())


def test_every_format_and_model_has_one():
    assert {f"format-{number}" for number in range(1, checkpoint.FORMAT + 1)} <= set(RUNS)
    pinned = (json.loads((FIXTURES / name / "expected.json").read_text())["weights"] for name in RUNS)
    assert set().union(*pinned) == set(cards())


def test_it_predicts_and_scores_as_it_did(cli, expected):
    chances = segcli.load("run").probabilities("data/images/0000.png")
    # Rounding may move an argmax on another processor, and with it a few pixels.
    assert np.isclose(chances, np.load("probabilities.npy"), atol=1e-4).mean() > 0.95
    scores = cli("eval", "run", "--json").json()
    assert [row["name"] for row in scores["classes"]] == expected["classes"]
    assert scores["mean_iou"] == pytest.approx(expected["mean_iou"], abs=0.01)
    assert checkpoint.load("run").temperature == expected.get("temperature", 1)


def test_it_resumes_as_it_did(cli, expected):
    """A student's teacher is gone, so it must read its stored targets."""
    before = Path("run/metrics.jsonl").read_text()
    finished = cli("train", "--out", "run", "--resume", f"train.max_steps={expected['resumed_to']}")
    assert finished.code == 0, finished.err
    after = Path("run/metrics.jsonl").read_text()
    assert after.startswith(before)
    for name in ("loss", "train_loss"):
        if loss := expected.get(f"resumed_{name}"):
            assert json.loads(after.splitlines()[-1])[name] == pytest.approx(loss, rel=0.02)


def test_its_config_means_the_same(expected):
    saved, composed = checkpoint.load("run").config, compose(file=Path("run/config.yaml"))
    if saved.train.unlabelled:
        saved.train.unlabelled = str(Path(saved.train.unlabelled).resolve())
    assert (composed.train, composed.model) == (saved.train, saved.model)


def test_every_model_keeps_the_names_and_shapes_of_its_weights(expected):
    for name, shapes in expected["weights"].items():
        with torch.device("meta"):
            weights = models.build(name, 4, pretrained=False).state_dict()
        kept = {key: tensor for key, tensor in weights.items() if not key.startswith("standardise.")}
        assert {key: "x".join(map(str, tensor.shape)) for key, tensor in kept.items()} == shapes


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("exports/*.json")), ids=lambda file: file.stem)
def test_an_export_predicts_and_scores_as_it_did(cli, file):
    data, given, file = FIXTURES / "format-1/data", json.loads(file.read_text()), file.with_suffix(".onnx")
    mask = segcli.load(file).predict(data / "images/0000.png")
    assert (mask == [[*map(int, row)] for row in given["mask"]]).mean() > 0.97
    scores = cli("eval", file, "--data", data, "--json").json()
    assert [row["name"] for row in scores["classes"]] == given["classes"]
    assert scores["mean_iou"] == pytest.approx(given["mean_iou"], abs=0.01)


def test_an_export_of_objects_finds_those_of_its_run():
    run, exported = FIXTURES / "format-2", segcli.load(FIXTURES / "exports/format-2-objects.onnx")
    image = run / "data/images/0000.png"
    assert (
        np.isclose(exported.probabilities(image), np.load(run / "probabilities.npy"), atol=1e-4).mean() > 0.95
    )
    numbers = exported.numbers(image)
    assert numbers.max() > ndimage.label(numbers, np.ones((3, 3)))[1]  # Only the maps part those that touch.
    assert (numbers == segcli.load(run / "run").numbers(image)).mean() > 0.97


def test_exported_weights_rebuild_their_model():
    file, run = FIXTURES / "exports/weights.safetensors", FIXTURES / "format-1"
    with safetensors.safe_open(file, "pt") as reader:
        model = models.build(**json.loads(reader.metadata()["segcli.build"]))
    model.load_state_dict(safetensors.torch.load_file(file))
    image = torch.tensor(np.array(Image.open(run / "data/images/0000.png"))).permute(2, 0, 1)
    with torch.no_grad():
        chances = model.eval()(image[None].float())[0].softmax(0)
    assert np.isclose(chances, np.load(run / "probabilities.npy"), atol=1e-4).mean() > 0.95
