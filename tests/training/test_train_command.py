import json
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from segcli import checkpoint
from segcli.training.planning.request import Request
from tests.conftest import TINY


@pytest.fixture
def train(cli, tiny_data, tmp_path):
    def run(*arguments, name="run", data=tiny_data, code=0):
        finished = cli("train", "--data", data, "--out", tmp_path / name, *TINY, *arguments)
        assert finished.code == code, finished.err
        return finished

    return run


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def weights(run, name=checkpoint.LAST):
    return checkpoint.load(run / name).weights


@pytest.mark.slow
def test_with_no_arguments_it_learns_the_built_in_set(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    finished = cli("train")
    assert finished.code == 0, finished.err
    assert "segcli eval runs/mini-1" in finished.out
    assert "\x1b" not in finished.err and "\r" not in finished.err
    best = max(line["mean_iou"] for line in metrics(tmp_path / "runs/mini-1"))
    assert best >= 0.8
    assert cli("eval", "runs/mini-1", "--json").json()["mean_iou"] == pytest.approx(best)


def test_a_run_folder_holds_what_is_promised(tiny_run):
    names = {
        "config.yaml",
        "best.safetensors",
        "last.safetensors",
        "metrics.jsonl",
        "train.log",
        "report.html",
    }
    assert {path.name for path in tiny_run.glob("[!.]*")} == names
    lines = metrics(tiny_run)
    assert lines[-1]["step"] == checkpoint.load(tiny_run / checkpoint.LAST).step == 60
    assert checkpoint.load(tiny_run).step == max(lines, key=lambda line: line["mean_iou"])["step"]


def test_the_saved_config_repeats_the_run(cli, tiny_run, tmp_path):
    assert cli("train", "--config", tiny_run / "config.yaml", "--out", tmp_path / "again").code == 0
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tiny_run), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "left"),
    [
        ("seed=3", []),
        ("loss.class_weights=median", ["train.fit_biases"]),
        ("train.optimizer=sgd train.lr=0.1", ["train.weight_decay"]),
        ("train.optimizer=sgd train.weight_decay=null", ["train.lr"]),
    ],
)
def test_what_a_saved_config_worked_out_for_other_settings_is_named(tiny_run, settings, left):
    notes = Request(settings.split(), tiny_run / "config.yaml").new_run().notes
    assert re.findall(r"(\S+)=null", "".join(notes)) == left


def test_an_earlier_run_is_never_overwritten(cli, train, tmp_path, monkeypatch, tiny_data):
    train("train.max_steps=1")
    before = (tmp_path / "run" / checkpoint.LAST).read_bytes()
    assert "already holds a run" in train("train.max_steps=2", code=2).err
    assert (tmp_path / "run" / checkpoint.LAST).read_bytes() == before
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert cli("train", "--data", tiny_data, *TINY, "train.max_steps=1").code == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["mini-1", "mini-2"]


def test_a_mistake_is_one_short_message_and_leaves_no_folder(train, tmp_path):
    assert (
        train("train.lrr=1", code=2).err == "error: There is no setting train.lrr. Did you mean train.lr?\n"
    )
    assert "Lower train.batch_size" in train("train.batch_size=60000", "train.crop=16000", code=2).err
    assert "4 classes" in train("loss.class_weights=[1,2]", code=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "settings",
    [
        "loss=focal loss.gamma=1 model.output_stride=2",
        "train.optimizer=sgd train.lr=0.2 train.decay=cosine model.padding=valid loss.class_weights=median",
        "loss.num_gradients=100 train.lr=0.02 model.pool=avg augment.rotate=true augment.vflip=true",
        "model=basic model.widths=[8,8] train.average=0.9 model.encoder_addition=true",
        "model=resnet18 model.encoder=test_resnet model.pretrained=false model.widths=[8,8,8,8,8]",
        "backend=reference train.accumulate=2 train.precision=bfloat16",
    ],
)
def test_training_lowers_the_loss(train, tmp_path, settings):
    train("train.lr=0.01", *settings.split(), "train.max_steps=40", "train.val_every=10")
    losses = [line["train_loss"] for line in metrics(tmp_path / "run")]
    assert len(losses) == 4
    assert losses[-1] < 0.95 * losses[0]


def test_accumulating_equals_one_larger_batch(train, tmp_path):
    shared = ("train.freeze_batch_norm=true", "train.optimizer=sgd", "train.max_steps=2", "model.pool=avg")
    train(*shared, name="whole")
    train(*shared, "train.batch_size=2", "train.accumulate=2", name="halves")
    torch.testing.assert_close(
        weights(tmp_path / "halves"), weights(tmp_path / "whole"), rtol=1e-4, atol=1e-5
    )


def write_pairs(folder, sizes, rare=False):
    random = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    for number, size in enumerate(sizes):
        Image.fromarray(random.integers(256, size=size, dtype=np.uint8)).save(folder / f"images/{number}.png")
        mask = random.random(size) < (0.02 if rare else 0.5)
        Image.fromarray(mask.astype(np.uint8)).save(folder / f"masks/{number}.png")
    return folder


def test_few_images_of_mixed_sizes_smaller_than_the_crop(cli, train, tmp_path):
    data = write_pairs(tmp_path / "data", [(9, 13), (21, 50), (33, 17), (40, 41), (5, 5)])
    train("train.batch_size=8", "train.epochs=3", data=data)
    assert metrics(tmp_path / "run")[-1]["step"] == 2
    scored = [cli("eval", tmp_path / "run", "--split", split, "--json").json() for split in ("train", "val")]
    assert sum(np.sum(each["confusion"]) for each in scored) == 9 * 13 + 21 * 50 + 33 * 17 + 40 * 41 + 25


def test_without_a_validation_split_the_latest_weights_are_the_best(train, tmp_path):
    train("data.val_share=0", "train.max_steps=6", "train.val_every=2")
    assert checkpoint.load(tmp_path / "run").step == 6
    assert "mean_iou" not in metrics(tmp_path / "run")[-1]


def test_a_model_that_predicts_one_class_draws_a_warning(train, tmp_path):
    data = write_pairs(tmp_path / "data", [(32, 32)] * 6, rare=True)
    finished = train("loss.class_weights=none", "train.lr=0.05", "train.max_steps=30", data=data)
    assert "everywhere" in finished.err and "loss.class_weights=median" in finished.err


def test_early_stopping(train, tmp_path):
    frozen = ("train.lr=1e-20", "train.freeze_batch_norm=true")
    finished = train(*frozen, "train.max_steps=50", "train.val_every=2", "train.patience=3")
    assert "Stopping early" in finished.err
    assert metrics(tmp_path / "run")[-1]["step"] == 8


def test_fine_tuning_keeps_the_classes_that_it_knows_by_name(cli, tiny_run, tiny_data, tmp_path):
    old = checkpoint.load(tiny_run)
    data = shutil.copytree(tiny_data, tmp_path / "data")
    names = ["new", old.spec.classes[2], old.spec.classes[1], "other", "spare"]
    (data / "classes.txt").write_text("\n".join(names))
    arguments = ("--data", data, "--init", tiny_run, "train.lr=1e-20", "train.max_steps=1")
    finished = cli("train", *arguments, "--out", tmp_path / "tuned")
    assert "2 of the 5 classes" in finished.err
    new = checkpoint.load(tmp_path / "tuned" / checkpoint.LAST)
    assert new.config.model == old.config.model
    torch.testing.assert_close(
        new.weights["classifier.weight"][[2, 1]], old.weights["classifier.weight"][1:3]
    )
    key = "encoder.0.block.convs.0.weight"
    torch.testing.assert_close(new.weights[key], old.weights[key])
    refused = cli("train", *arguments, "model=basic", "--out", tmp_path / "other")
    assert refused.code == 2 and "do not fit" in refused.err


def test_a_sweep_runs_every_combination_and_ranks_them(cli, train, tmp_path):
    finished = train("-m", "loss=nll,focal", "train.lr=1e-9,1e-2", "train.max_steps=8")
    runs = sorted((tmp_path / "run").iterdir())
    ranked = cli("compare", *runs, "--json").json()
    assert {(entry["settings"]["loss.name"], entry["settings"]["train.lr"]) for entry in ranked} == {
        (loss, lr) for loss in ("nll", "focal") for lr in (1e-9, 1e-2)
    }
    scores = [entry["scores"]["mean_iou"] for entry in ranked]
    assert scores == sorted(scores, reverse=True) and scores[0] > scores[-1]
    assert finished.out == cli("compare", *runs).out


def test_a_sweep_finds_a_mistake_before_its_first_run(train, tmp_path):
    assert "train.lr=0" in train("-m", "train.lr=1e-3,0", code=2).err
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_the_scores(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("train.tensorboard=true", "train.max_steps=4", "train.val_every=2")
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("val/mean_iou")
    expected = [(line["step"], pytest.approx(line["mean_iou"])) for line in metrics(tmp_path / "run")]
    assert [(event.step, event.value) for event in events] == expected
