"""Training on masks that a teacher fills, or that are spread from strokes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import segcli
from scripts.reliability.kill_check import differences
from scripts.scoring.strokes import draw_strokes
from segcli import checkpoint
from segcli.config import compose
from segcli.data import IGNORE, open_dataset, shapes
from segcli.errors import JobError
from segcli.features.probe import TILE, stepped, tiles_of
from segcli.prediction import Network, Segmenter
from segcli.training import job
from segcli.training.loop import Loop
from segcli.training.processes import sharing
from segcli.training.processes.stopping import Interrupted
from segcli.training.targets import filling
from segcli.training.targets.teacher import SHARPNESS, Teacher
from segcli.training.targets.unlabelled import open_pool
from tests.conftest import TINY
from tests.data.helpers import save
from tests.prediction.helpers import CPU, random_image, spec_of
from tests.reliability.helpers import SHORT, last, stopping_after
from tests.reliability.ranks import train_pair


@pytest.fixture
def pool(tmp_path):
    for number in range(6):
        save(tmp_path / f"pool/{number}.png", shapes.draw(100 + number, 48)[0])
    return tmp_path / "pool"


@pytest.fixture
def teacher_takes(monkeypatch):
    def for_each_image(seconds):
        answers, labels = [], Teacher.labels
        monkeypatch.setattr(Teacher, "labels", lambda *given: answers.append(1) or labels(*given))
        for module in (sharing, filling):
            monkeypatch.setattr(module, "monotonic", lambda: seconds * len(answers))

    return for_each_image


@pytest.fixture
def train(cli, tiny_data, tmp_path):
    def run(*arguments, name="run", code=0):
        finished = cli("train", "--data", tiny_data, "--out", tmp_path / name, *TINY, *arguments)
        assert finished.code == code, finished.err
        return finished

    return run


@pytest.fixture
def trained_on(monkeypatch):
    """Each run's training masks, by their images' names."""
    runs, run = [], Loop.run

    def keeping(loop):
        split = loop.undistorted.split
        # Of an image's views, the first shows it as it is.
        runs.append({name: split.load(split.names.index(name))[1] for name in split.names})
        run(loop)

    monkeypatch.setattr(Loop, "run", keeping)
    return runs


def test_the_flags_choose_the_default_model(tmp_path):
    def model(*settings):
        return compose(settings, data_dir=tmp_path).model.name

    assert model("train.unlabelled=a") == "dinov2"
    assert model("train.unlabelled=a", "train.teacher=b") == model("train.teacher=b") == "mobile"
    assert model("train.teacher=b", "model=mini") == "mini"


def test_labels_are_drawn_by_the_teacher_s_odds_in_the_student_s_order():
    logits = torch.tensor([0.0, 0.5, -9]).view(1, 3, 1, 1)
    network = Network(lambda image: logits.expand(1, 3, *image.shape[2:]), 1, 0, CPU)
    teacher = Teacher(Segmenter(network, spec_of()), order=[2, 0, 1])
    first, drawn = teacher.labels(random_image(100, 100), torch.Generator().manual_seed(0))
    assert (first == 2).all() and drawn.unique().tolist() == [1, 2]
    assert (drawn == 2).numpy().mean() == pytest.approx(1 / (1 + np.exp(-SHARPNESS * 0.5)), abs=0.02)


def test_a_student_trains_on_the_teacher_s_answers(train, tiny_run, pool, trained_on, tmp_path):
    result = train("--teacher", tiny_run, "--unlabelled", pool, "train.max_steps=1", "--json")
    assert "answers for 16 of the 16 labelled images and 6 of the 6 unlabelled images" in result.err
    assert (result.json()["run"], result.json()["finished"]) == (str(tmp_path / "run"), True)
    teacher = segcli.load(tiny_run)
    for file in pool.iterdir():
        # At 0.8 the lot draws the first choice 94 times in 100, and the second look may overrule it.
        sure, answer = teacher.probabilities(file).max(0) > 0.8, teacher.predict(file)
        assert (trained_on[0][file.name].numpy() == answer)[sure].mean() > 0.9
    assert last(tmp_path / "run").class_weights != last(tiny_run).class_weights


def test_it_resumes_to_the_same_bits_without_its_teacher(cli, train, tiny_run, pool, tmp_path):
    teacher, run = shutil.copytree(tiny_run, tmp_path / "teacher"), tmp_path / "run"
    arguments = "--teacher", teacher, "--unlabelled", pool, *SHORT
    train(*arguments, name="whole")
    with stopping_after(5):
        train(*arguments, code=1)
    shutil.rmtree(teacher)
    moved = pool.rename(tmp_path / "moved")
    lost = (moved / "0.png").rename(tmp_path / "0.png")
    resume = "train", "--out", run, "--resume", "--unlabelled", moved
    assert "has lost 1 image" in cli(*resume).err
    lost.rename(moved / "0.png")
    assert cli(*resume).code == 0
    assert differences(run, tmp_path / "whole") == []
    for file in run.glob("targets/*.npz"):
        file.write_bytes(file.read_bytes()[:-9])
    assert f"Delete {run / 'targets'}" in cli(*resume, "train.max_steps=9").err


def test_without_a_teacher_it_trains_its_own_and_resumes_inside_that(cli, train, pool, tmp_path):
    arguments, run = ("--unlabelled", pool, *SHORT), tmp_path / "run"
    train(*arguments, name="whole")
    assert last(tmp_path / "whole/teacher").step == 8
    with stopping_after(1):
        assert "--resume" in train(*arguments, code=1).err
    assert "--resume" in train(*arguments, code=2).err
    assert cli("train", "--out", run, "--resume").code == 0
    assert differences(run, tmp_path / "whole") == []


def test_two_processes_share_the_targets_out(tiny_data, pool, tmp_path):
    run = tmp_path / "run"
    statuses, outputs = train_pair(
        "train", "--data", tiny_data, "--out", run, "--unlabelled", pool, *TINY, *SHORT
    )
    assert statuses == [0, 0], outputs
    assert "6 of the 6 unlabelled" in outputs[0] and outputs[1] == "" and last(run).step == 8


@pytest.mark.parametrize(
    ("minutes", "seconds_each", "labelled", "unlabelled"),
    [(4, 30, 0, 3), (20, 150, 0, 5), (20, 100, 0, 6), (20, 50, 3, 6)],
)
def test_short_of_time_it_begins_with_the_unlabelled_images_which_alone_get_more_of_a_long_run(
    train, tiny_run, pool, trained_on, teacher_takes, minutes, seconds_each, labelled, unlabelled
):
    teacher_takes(seconds_each)
    told = train("--teacher", tiny_run, "--unlabelled", pool, "train.max_steps=1", f"--time={minutes}m").err
    assert f"{labelled} of the 16 labelled images and {unlabelled} of the 6 unlabelled" in told
    assert len(trained_on[0]) == 16 + unlabelled


@pytest.mark.parametrize("minutes", [4, 20])
def test_labelled_images_get_the_same_share_of_any_run(train, tiny_run, teacher_takes, minutes):
    teacher_takes(60 * minutes / 8)
    told = train("--teacher", tiny_run, "train.max_steps=1", f"--time={minutes}m").err
    assert "3 of the 16 labelled images" in told


def test_a_student_on_frozen_features_keeps_the_time_to_compute_them(
    cli, tiny_dinov2, tiny_data, tiny_run, pool, teacher_takes, tmp_path
):
    teacher_takes(150)
    arguments = "--teacher", tiny_run, "--unlabelled", pool, "train.max_steps=1", "--time=20m"
    told = cli("train", "--data", tiny_data, "--out", tmp_path / "run", *tiny_dinov2, *arguments).err
    assert "3 of the 6 unlabelled" in told


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("data.classes=[a,b,c,d]", "it lacks a, b"), ("data.channels=1", "data.channels=3")],
)
def test_a_teacher_must_fit_the_data(train, tiny_run, tmp_path, setting, cause):
    error = train("--teacher", tiny_run, setting, code=2).err
    assert str(tiny_run) in error and cause in error and not (tmp_path / "run").exists()


def test_a_folder_that_cannot_serve_is_named(train, pool, tmp_path):
    assert "is not a folder" in train("--unlabelled", tmp_path / "absent", code=2).err
    (tmp_path / "empty").mkdir()
    assert "holds no images" in train("--unlabelled", tmp_path / "empty", code=2).err
    (pool / "broken.png").write_bytes(b"no image")
    assert "broken.png" in train("--unlabelled", pool, code=2).err
    assert not (tmp_path / "run").exists()


def test_no_validation_or_test_image_gets_in(tiny_data, pool):
    data = shutil.copytree(tiny_data, pool / "data")
    dataset = open_dataset(compose(data_dir=data).data)
    held_out = data / dataset.splits["val"].names[0]
    shutil.copy(held_out, pool / "copy.png")
    Image.open(held_out).save(pool / "saved again.jpg", quality=95)
    shutil.copy(pool / "0.png", pool / "twice.png")
    for unread in ("test/a.png", "valid/b.png", "masks/c.png"):
        save(pool / unread, "Reading this would be an error.")
    assert open_pool(pool, dataset).split.names == [f"{number}.png" for number in range(6)]


def test_a_copy_of_a_lone_scene_does_not_get_in(pool, tmp_path):
    image, mask = shapes.draw(0, 512)
    save(tmp_path / "data/images/scene.png", image)
    save(tmp_path / "data/masks/scene.png", mask.astype(np.uint8))
    save(pool / "scene.png", image)
    dataset = open_dataset(compose(["data.class_from=values"], data_dir=tmp_path / "data").data)
    assert "val" in dataset.splits and "scene.png" not in open_pool(pool, dataset).split.names


def test_predictions_are_no_unlabelled_images(cli, tiny_run, tiny_data, pool):
    assert cli("predict", tiny_run, pool, "--out", pool / "out", "--overlays", "--confidence").code == 0
    found = open_pool(pool, open_dataset(compose(data_dir=tiny_data).data))
    assert len(found.split) == 6 and "written by predict: 18 files" in found.notes[0]


def test_strokes_are_spread_and_stay_as_drawn(cli, tiny_dinov2, tmp_path, trained_on):
    random, truths = np.random.default_rng(0), {}
    for number in range(4):
        truth = np.zeros((63, 65), np.uint8)
        truth[10 + number : 40, 20 : 50 + number] = 1
        image = np.array([[40, 90, 160], [200, 120, 30]])[truth] + random.integers(30, size=(63, 65, 3))
        save(tmp_path / f"data/images/{number}.png", image.astype(np.uint8))
        save(tmp_path / f"data/masks/{number}.png", draw_strokes(truth, random))
        truths[f"images/{number}.png"] = truth
    arguments = (
        "train",
        "--data",
        tmp_path / "data",
        "data.partial=true",
        "data.val_share=0",
        "train.max_steps=1",
    )
    assert "model=dinov2 first spreads" in cli(*arguments, *TINY, "--out", tmp_path / "plain").err
    told = cli(*arguments, *tiny_dinov2, "train.max_steps=12", "--out", tmp_path / "spread").err
    assert "strokes spread over 4 of" in told
    drawn, spread = trained_on
    for name, truth in truths.items():
        assert (drawn[name] == IGNORE).float().mean() > 0.7
        assert (spread[name].numpy() == truth).mean() > 0.95
        assert torch.equal(spread[name][drawn[name] != IGNORE], drawn[name][drawn[name] != IGNORE])


@pytest.mark.parametrize("beyond", [1, 2, 61, 701])
def test_the_probe_s_tiles_cover_a_large_image(tiny_dinov2, beyond):
    model = checkpoint.build_model(compose(tiny_dinov2), spec_of(), pretrained=False).eval()
    image = torch.zeros(3, 17, TILE + beyond, dtype=torch.uint8)
    covered = torch.zeros_like(stepped(image[0].short()))
    for tile in tiles_of(image, model):
        covered[tile.region] = torch.ones_like(tile.colours[..., 0])
    assert covered.all()


def test_json_is_one_document_when_runs_fail_or_stop(train, monkeypatch):
    run = job.train

    def failing_with(error):
        def second_fails(request, *others):
            if "seed=2" in request.overrides:
                raise error
            return run(request, *others)

        monkeypatch.setattr(job, "train", second_fails)

    cases = [(JobError("full"), 1, "-m", "seed=1,2"), (Interrupted(2, "stopped"), 130, "-m", "seed=2,3")]
    for number, (error, code, *words) in enumerate([*cases, (Interrupted(2, "stopped"), 130, "seed=2")]):
        failing_with(error)
        printed = train(*words, "train.max_steps=1", "--json", name=f"run{number}", code=code).out
        assert json.loads(printed)["problems"]


def test_an_encoder_that_spread_the_strokes_can_still_be_tuned(train, tiny_dinov2, tmp_path):
    settings = "data.partial=true", "data.classes=none", "train.freeze=[]", "train.max_steps=1"
    assert "strokes spread" in train(*tiny_dinov2, *settings).err
    assert any(key.startswith("optimizer.model.encoder.") for key in last(tmp_path / "run").training)


def test_a_teacher_for_another_bit_depth_is_refused(train, tiny_run, tmp_path):
    saved = checkpoint.load(tiny_run)
    checkpoint.save(replace(saved, spec=replace(saved.spec, eight_bit=False)), tmp_path / "deep.safetensors")
    assert "bit depth" in train("--teacher", tmp_path / "deep.safetensors", code=2).err
