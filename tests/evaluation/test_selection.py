"""No score on what a model has learnt from, or on its own answers."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import segcli
from segcli import checkpoint
from segcli.data import shapes
from tests.conftest import TINY
from tests.data.helpers import save

NEW = 3


def add_images(folder, numbers, answer=None):
    for number in numbers:
        image, mask = shapes.draw(number, 48)
        save(folder / f"images/new{number}.png", image)
        save(folder / f"masks/new{number}.png", np.uint8(answer(image) if answer else mask))
    save(folder / "classes.txt", "\n".join(shapes.CLASSES))
    return folder


@pytest.fixture(scope="module")
def held_out(cli, tiny_run):
    return cli("eval", tiny_run, "--json").json()["images"]


@pytest.fixture(scope="module")
def grown(tiny_data, tmp_path_factory):
    """The training data elsewhere, mirrored, and with new images."""
    folder = shutil.copytree(tiny_data, tmp_path_factory.mktemp("grown") / "data")
    for path in folder.glob("*/*.png"):
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(path)
    return add_images(folder, range(100, 100 + NEW))


def test_eval_and_tune_leave_out_what_the_model_has_learnt(cli, tiny_run, grown, held_out, tmp_path):
    assert cli("export", tiny_run, "--out", tmp_path / "m.onnx").code == 0
    tune = ("--class", shapes.CLASSES[1], "--recall", 0.5, "--out", tmp_path / "t.safetensors")
    for words in ("eval", tiny_run), ("eval", tmp_path / "m.onnx"), ("tune", tiny_run, *tune):
        result = cli(*words, "--data", grown, "--json").json()
        assert (result["images"], result["left_out"]["learnt"]) == (held_out + NEW, 20 - held_out)
        assert f"learnt from them: {20 - held_out} images" in cli(*words, "--data", grown).out


def test_the_images_that_tuned_a_model_are_left_out_or_named(cli, tiny_run, grown, held_out, tmp_path):
    tuned, goal = tmp_path / "t.safetensors", ("--class", shapes.CLASSES[1], "--recall", 0.5)
    for model in tiny_run, tuned:  # Tuning again may use the same images.
        assert cli("tune", model, *goal, "--out", tuned, "--json").json()["images"] == held_out
    assert cli("export", tuned, "--out", tmp_path / "t.onnx").code == 0
    for model in tuned, tmp_path / "t.onnx":
        result = cli("eval", model, "--data", grown, "--json").json()
        assert (result["images"], result["left_out"]["tuned"]) == (NEW, held_out)
    assert f"tuned on {held_out} images here" in cli("eval", tuned).out


def test_saved_predictions_are_scored_as_their_model_is(cli, tiny_run, grown, tmp_path):
    assert cli("predict", tiny_run, grown / "images", "--out", tmp_path).code == 0
    saved, direct = (cli("eval", model, "--data", grown, "--json").json() for model in (tmp_path, tiny_run))
    assert saved["left_out"] == direct["left_out"] and saved["confusion"] == direct["confusion"]


def test_labels_that_equal_a_saved_prediction_are_no_truth(cli, tiny_run, tmp_path):
    data = add_images(tmp_path / "data", range(100, 102), segcli.load(tiny_run).predict)
    add_images(data, range(102, 105))
    assert cli("predict", tiny_run, data / "images", "--out", tmp_path / "out").code == 0
    result = cli("eval", tmp_path / "out", "--data", data, "--json").json()
    assert (result["images"], result["left_out"]["predictions"]) == (3, 2)
    assert (
        cli("eval", tmp_path / "out", "--data", data, "data.predictions=trust", "--json").json()["images"]
        == 5
    )


def test_the_split_train_says_what_it_is(cli, tiny_run, held_out, tmp_path):
    done = cli("eval", tiny_run, "--split", "train", "--report", tmp_path / "r.html")
    for text in done.out, (tmp_path / "r.html").read_text():
        assert f"has learnt from {20 - held_out} images here" in text
    assert cli("eval", tiny_run, "--split", "all", "--json").json()["images"] == held_out


def test_what_init_has_learnt_is_left_out_until_none_is_left(cli, tiny_run, tiny_data, held_out, tmp_path):
    data, run = add_images(tmp_path / "data", range(100, 104)), tmp_path / "run"
    assert (
        cli(
            "train",
            "--data",
            data,
            "--init",
            tiny_run,
            "--out",
            run,
            *TINY,
            "train.max_steps=1",
            "data.val_share=0",
        ).code
        == 0
    )
    assert cli("eval", run, "--data", tiny_data, "--json").json()["images"] == held_out
    done = cli("eval", run, "--split", "all")
    assert done.code == 2 and "none is left" in done.err


def test_compare_scores_only_images_that_no_run_has_learnt(cli, tiny_run, tiny_data, grown, tmp_path):
    settings = (*TINY, "train.max_steps=1", "data.val_share=0")
    assert cli("train", "--data", tiny_data, "--out", tmp_path, *settings).code == 0
    entries = cli("compare", tmp_path, tiny_run, "--data", grown, "--json").json()
    assert [(entry["run"], entry["scores"]["images"]) for entry in entries] == [
        (str(tiny_run), NEW),
        (str(tmp_path), NEW),
    ]
    new = add_images(tmp_path / "new", range(100, 100 + NEW))
    alone = cli("eval", tiny_run, "--data", new, "--json").json()
    assert entries[0]["scores"]["mean_iou"] == pytest.approx(alone["mean_iou"])
    assert cli("compare", tmp_path, tiny_run, "--split", "all").code == 2


def test_labels_that_equal_the_models_answer_are_no_truth(cli, tiny_run, tmp_path):
    data = add_images(tmp_path / "data", range(100, 103), segcli.load(tiny_run).predict)
    tune = (
        "tune",
        tiny_run,
        "--class",
        shapes.CLASSES[1],
        "--recall",
        0.5,
        "--out",
        tmp_path / "t.safetensors",
    )
    for words in ("eval", tiny_run), ("compare", tiny_run, tiny_run), tune:
        done = cli(*words, "--data", data)
        assert done.code == 2 and "prediction to the pixel" in done.err
    assert cli("eval", tiny_run, "--data", data, "data.predictions=trust", "--json").json()["mean_iou"] == 1

    add_images(data, [103, 104])
    for words in ("eval", tiny_run), tune:
        result = cli(*words, "--data", data, "--json").json()
        assert (result["images"], result["left_out"]["predictions"]) == (2, 3)


def test_outlines_that_lost_segclis_fields_in_another_tool_are_no_truth(cli, tiny_run, tmp_path):
    images = add_images(tmp_path / "data", range(100, 103)) / "images"
    assert cli("predict", tiny_run, images, "--out", tmp_path / "out", "--annotations", "coco").code == 0
    document = json.loads((tmp_path / "out/coco/annotations.json").read_text())
    for entry in document, *document["images"]:
        del entry["segcli"]
    save(images / "instances.json", document)
    done = cli("eval", tiny_run, "--data", images)
    assert done.code == 2 and "prediction to the pixel" in done.err, done.out + done.err


def test_checked_and_empty_labels_count_though_they_equal_the_answer(cli, tiny_run, tmp_path):
    images = add_images(tmp_path / "data", [100]) / "images"
    assert cli("predict", tiny_run, images, "--out", tmp_path / "out", "--annotations", "labelme").code == 0
    (file,) = (tmp_path / "out/labelme").glob("*.json")
    shutil.copy(images / "new100.png", file.parent)
    assert cli("eval", tiny_run, "--data", file.parent).code == 2
    file.write_text(
        file.read_text()
        .replace('"checked": false', '"checked": true')
        .replace('"checked":false', '"checked":true')
    )
    assert cli("eval", tiny_run, "--data", file.parent, "--json").json()["mean_iou"] == 1

    saved = checkpoint.load(tiny_run)
    saved.weights["classifier.bias"][0] += 1000
    checkpoint.save(saved, blind := tmp_path / "blind.safetensors")
    add_images(tmp_path / "data", [101], segcli.load(blind).predict)
    assert cli("eval", blind, "--data", tmp_path / "data", "--json").json()["images"] == 2


def test_a_model_of_strokes_is_scored_on_whole_masks_as_any_other(cli, tiny_data, tmp_path):
    strokes = shutil.copytree(tiny_data, tmp_path / "strokes")
    save(strokes / "classes.txt", "\n".join(f"{n},{name}" for n, name in enumerate(shapes.CLASSES, 1)))
    for path in strokes.glob("masks/*.png"):
        save(path, (np.array(Image.open(path)) + 1) * (np.arange(48) % 8 == 0).astype(np.uint8))
    run = tmp_path / "run"
    assert (
        cli("train", "--data", strokes, "--out", run, *TINY, "train.max_steps=2", "data.partial=true").code
        == 0
    )
    for command in "eval", "info", "compare":
        assert "strokes" in cli(command, run).out.replace(str(tmp_path), "")
    done = cli("eval", run, "--data", add_images(tmp_path / "whole", range(100, 103)))
    assert "Boundary F1" in done.out and "strokes" not in done.out and "drawn" not in done.out, done.err
