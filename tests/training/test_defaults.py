"""What a run does when nothing is set: its model, what it is scored on, and what stays unknown."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import tifffile

import segcli
from segcli import checkpoint, hub, store
from segcli.config import compose
from segcli.data import IGNORE, among, open_dataset, shapes
from segcli.training.planning.request import Request
from tests.conftest import TINY
from tests.data.helpers import save

BRIEF = (*TINY, "train.max_steps=1")
SETTINGS = dict(setting.split("=") for setting in BRIEF)


@pytest.fixture
def weights(monkeypatch):
    """The names of the models whose weights can be had."""
    names = {"mini"}
    for question in ("at_hand", "available"):
        monkeypatch.setattr(hub, question, lambda config: config.name in names)
    return names


@pytest.mark.parametrize("at_hand", [["dinov2", "resnet18"], ["resnet18", "mobile"], ["mobile"], ["mini"]])
def test_the_default_is_the_best_model_at_hand(weights, tmp_path, at_hand):
    weights.update(at_hand)
    start = Request(data_dir=tmp_path).new_run()
    assert start.config.model.name == at_hand[0] and bool(start.warnings) == (at_hand[0] != "dinov2")
    assert Request(["model=dinov2"], data_dir=tmp_path).new_run().config.model.name == "dinov2"


def test_a_stated_patch_keeps_the_model_that_has_patches(weights, tmp_path):
    assert Request(["model.patch=8"], data_dir=tmp_path).new_run().config.model.name == "dinov2"


def test_resumed_runs_and_later_folds_keep_the_model(cli, weights, tiny_data, tmp_path):
    command = "train", "--data", tiny_data, "--out", tmp_path, "--folds", 2, "train.max_steps=1"
    assert "this run trains mini" in cli(*command).err
    weights.add("dinov2")
    shutil.rmtree(tmp_path / "fold-1")
    assert cli(*command, "--resume").code == 0
    assert [checkpoint.load(run).config.model.name for run in tmp_path.glob("fold-*")] == ["mini"] * 2


@pytest.fixture(scope="module")
def learnt_all(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("all")
    data = shapes.write_folder(folder / "data", 6, 48)
    assert cli("train", "--data", data, "--out", folder / "run", *BRIEF, "data.val_share=0").code == 0
    return data, folder / "run"


@pytest.mark.parametrize("folds", [(), ("--folds", 3)])
@pytest.mark.parametrize("flag", ["--init", "--teacher"])
def test_no_score_on_what_a_parent_has_learnt(cli, learnt_all, tmp_path, flag, folds):
    data, parent = learnt_all
    finished = cli("train", "--data", data, "--out", tmp_path / "run", flag, parent, *BRIEF, *folds)
    assert finished.code == 2 and "learnt" in finished.err and not (tmp_path / "run").exists()


@pytest.mark.parametrize("flag", ["--init", "--teacher"])
def test_only_new_images_validate(cli, learnt_all, tmp_path, flag):
    data = shapes.write_folder(tmp_path / "data", 16, 48)
    command = "train", "--data", data, flag, learnt_all[1], *BRIEF, "--json"
    best = cli(*command, "--out", tmp_path / "run").json()["best"]
    validated = [row.name for row in checkpoint.load(tmp_path / "run").spec.listing if row.split == "val"]
    assert len(validated) == best["images"] > 1 and min(validated) >= "images/0006.png"
    assert best["mean_iou_low"] < best["mean_iou"] < best["mean_iou_high"]
    assert cli(*command, "--out", tmp_path / "folds", "--folds", 2).json()["images"] == 10


def test_a_released_parent_knows_its_data_in_another_place(cli, learnt_all, tmp_path):
    saved = checkpoint.load(learnt_all[1])
    saved.spec, saved.config.data.root = replace(saved.spec, listing=(), learnt=None), str(tmp_path / "gone")
    checkpoint.save(saved, parent := tmp_path / "parent.safetensors")
    finished = cli("train", "--data", learnt_all[0], "--out", tmp_path / "run", "--init", parent, *BRIEF)
    assert finished.code == 2 and "has learnt from them" in finished.err


def test_the_unlabelled_images_count_as_learnt(cli, learnt_all, tmp_path):
    larger = shapes.write_folder(tmp_path / "larger", 9, 48)
    pool = "--unlabelled", larger / "images"
    assert cli("train", "--data", learnt_all[0], "--out", tmp_path / "run", *pool, *BRIEF).code == 0
    samples = open_dataset(compose(data_dir=larger).data).found
    assert among(checkpoint.load(tmp_path / "run").spec.learnt, samples)[6:].all()
    assert not among(checkpoint.load(tmp_path / "run/teacher").spec.learnt, samples)[6:].any()


def test_too_many_folds_are_refused_before_any_run(cli, tiny_data, tmp_path):
    finished = cli("train", "--data", tiny_data, "--out", tmp_path / "run", "--folds", 10**9, *BRIEF)
    assert finished.code == 2 and "folds" in finished.err and not (tmp_path / "run").exists()


def test_no_data_stays_unknown_among_strokes(cli, tiny_dinov2, tmp_path):
    random, strokes = np.random.default_rng(0), np.zeros((48, 48), np.uint8)
    strokes[30, 5:20], strokes[40, 25:40] = 1, 2
    for number in range(4):
        image = random.random((48, 48), np.float32)
        image[:16] = np.nan
        save(tmp_path / f"data/masks/{number}.png", strokes)
        (tmp_path / "data/images").mkdir(exist_ok=True)
        tifffile.imwrite(tmp_path / f"data/images/{number}.tif", image)
    command = "train", "--data", tmp_path / "data", "data.partial=true", "train.max_steps=1"
    for name, arguments in {
        "spread": tiny_dinov2,
        "taught": (*TINY, "--teacher", tmp_path / "spread"),
    }.items():
        finished = cli(*command, "--out", tmp_path / name, *arguments)
        assert "validation mIoU on strokes" in finished.out, finished.err
        masks = np.stack([store.load(file)[0] for file in (tmp_path / name).glob("targets/*.npz")])
        assert (masks[:, :16] == IGNORE).all() and (masks[:, 16:] != IGNORE).mean() > 0.2


def test_python_has_sweeps_and_folds(tiny_data, tmp_path):
    runs = segcli.sweep(tiny_data, {"train.crop": [24, [32, 24]]}, out=tmp_path / "a", settings=SETTINGS)
    assert sorted(run["settings"]["train.crop"] for run in runs) == [[24, 24], [32, 24]]
    assert runs[0]["scores"]["mean_iou"] >= runs[1]["scores"]["mean_iou"]
    with pytest.raises(segcli.UserError, match="Give a dict"):
        segcli.sweep(tiny_data, ["train.crop=24,32"])
    result = segcli.cross_validate(tiny_data, 2, out=tmp_path / "b", settings=SETTINGS)
    assert result["images"] == 20 and len(result["folds"]) == 2
