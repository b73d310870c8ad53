import csv
import json
import shutil

import numpy as np
import onnx
import pytest
from PIL import Image

from segcli import checkpoint
from segcli.data import shapes

SCORES = ["pixel_accuracy", "mean_accuracy", "mean_iou", "boundary_f1"]


@pytest.fixture(scope="module")
def scores(cli, tiny_run):
    return cli("eval", tiny_run, "--json").json()


def test_json_holds_the_scores_that_training_saw(scores, tiny_run):
    others = {"split", "images", "loss", "mean_iou_interval", "calibration_error", "confusion", "classes"}
    assert set(scores) == {
        "partial",
        "warnings",
        "uncorrected",
        "learnt",
        "tuned",
        "left_out",
        *others,
        *SCORES,
    }
    assert set(scores["classes"][0]) == {"name", "iou", "accuracy", "precision", "dice", "pixels"}
    assert scores["split"] == "val"
    assert all(0 < scores[key] <= 1 for key in SCORES)
    lines = map(json.loads, (tiny_run / "metrics.jsonl").read_text().splitlines())
    best = max(lines, key=lambda line: line["mean_iou"])
    assert (scores["mean_iou"], scores["loss"]) == pytest.approx((best["mean_iou"], best["loss"]), abs=1e-3)


def test_table_csv_and_report(cli, scores, tiny_run, tmp_path):
    done = cli("eval", tiny_run, "--per-image", tmp_path / "a/s.csv", "--report", tmp_path / "b/r.html")
    assert done.code == 0, done.err
    table = [line.split() for line in done.out.splitlines()]
    for row in scores["classes"]:
        assert [row["name"], f"{100 * row['iou']:.1f}"] in [words[:2] for words in table]
    rows = list(csv.DictReader((tmp_path / "a/s.csv").read_text().splitlines()))
    assert len(rows) == scores["images"]
    correct = sum(float(row["pixel_accuracy"]) * int(row["pixels"]) for row in rows)
    assert round(correct) == np.trace(scores["confusion"])
    assert np.mean([float(row["boundary_f1"]) for row in rows]) == pytest.approx(
        scores["boundary_f1"], abs=1e-5
    )
    page = (tmp_path / "b/r.html").read_text()
    assert all(text in page for text in (rows[0]["image"], "<polyline", "Boundary F1"))


@pytest.mark.parametrize(("flag", "name"), [("--per-image", "_classes.csv"), ("--report", "index.html")])
def test_only_earlier_results_are_replaced(cli, tiny_run, tmp_path, flag, name):
    (tmp_path / name).write_text("mine")
    done = cli("eval", tiny_run, flag, tmp_path / name)
    assert (done.code, done.out, (tmp_path / name).read_text()) == (2, "", "mine")
    (tmp_path / name).unlink()
    assert [cli("eval", tiny_run, flag, tmp_path / name).code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("options", [[], ["--flip", "--scales", "0.75,1", "--tile", "24"]])
def test_eval_scores_the_masks_that_predict_writes(cli, scores, tiny_run, tiny_data, tmp_path, options):
    assert cli("predict", tiny_run, tiny_data / "images", "--out", tmp_path, "--overlays", *options).code == 0
    of_model = cli("eval", tiny_run, "--json", *options).json()
    of_masks = cli("eval", tmp_path, "--data", tiny_data, "--split", "val", "--json").json()
    assert of_masks == of_model | {"loss": None, "calibration_error": None}
    assert (of_model == scores) == (not options)


def test_an_onnx_file_scores_as_its_checkpoint(cli, scores, tiny_run, tiny_data, tmp_path):
    file = tmp_path / "model.onnx"
    assert cli("export", tiny_run, "--out", file).code == 0
    found = cli("eval", file, "--data", tiny_data, "--json", "--tile", "24").json()
    assert (found["images"], found["loss"]) == (scores["images"], None)
    assert found["mean_iou"] == pytest.approx(scores["mean_iou"], abs=2e-3)
    assert "--data" in cli("eval", file).err
    assert "no effect on eval of an ONNX file" in cli("eval", file, "--data", tiny_data, "loss=focal").err

    # Repeating the scale of training, which such a file applies itself, must not shrink images twice.
    model = onnx.load(file)
    (spec,) = (entry for entry in model.metadata_props if entry.key == "segcli.spec")
    spec.value = json.dumps(json.loads(spec.value) | {"scale": 0.5})
    onnx.save(model, file)
    plain, repeated = (
        cli("eval", file, "--data", tiny_data, "--json", *more) for more in ([], ["data.scale=0.5"])
    )
    assert plain.json() == repeated.json()
    assert "data.scale=0.5 built in" in cli("eval", file, "--data", tiny_data, "data.scale=1").err


def test_overrides_change_the_loss_and_the_scale(cli, scores, tiny_run):
    focal = cli("eval", tiny_run, "loss=focal", "backend=reference", "--json").json()
    assert focal["loss"] < scores["loss"]
    half = cli("eval", tiny_run, "data.scale=0.5", "--json").json()
    assert half["confusion"] != scores["confusion"]
    assert np.sum(half["confusion"], 1).tolist() == np.sum(scores["confusion"], 1).tolist()


def test_other_data_is_read_by_the_checkpoints_classes(cli, scores, tiny_run, tmp_path):
    shapes.write_folder(tmp_path, 3, 40)
    (tmp_path / "classes.txt").unlink()
    for path in (tmp_path / "masks").rglob("*.png"):
        Image.fromarray(np.eye(40, dtype=np.uint8) * 2).save(path)
    found = cli("eval", tiny_run, "--data", tmp_path, "--json").json()
    assert (found["split"], found["images"]) == ("all", 3)
    assert [row["name"] for row in found["classes"]] == [row["name"] for row in scores["classes"]]
    assert [row["pixels"] for row in found["classes"]] == [3 * 1560, 0, 3 * 40, 0]

    Image.fromarray(np.eye(40, dtype=np.uint8) * 9).save(path)
    refused = cli("eval", tiny_run, "--data", tmp_path)
    assert (refused.code, path.name in refused.err) == (2, True), refused.err


def test_a_checkpoint_from_another_machine(cli, scores, tiny_run, tiny_data, tmp_path):
    loaded = checkpoint.load(tiny_run)
    loaded.config.device, loaded.config.data.root = "cuda:7", str(tmp_path / "gone")
    checkpoint.save(loaded, tmp_path / "m.safetensors")
    assert "--data DIR" in cli("eval", tmp_path / "m.safetensors").err
    moved = shutil.copytree(tiny_data, tmp_path / "moved")
    assert cli("eval", tmp_path / "m.safetensors", "--data", moved, "--json").json() == scores


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--split", "test"], "no labelled split 'test'. Give --split one of: train"),
        (["model=basic"], "no effect on eval"),
        (["devise=cpu"], "device"),
        (["data.ignor=1"], "data.ignore"),
        (["--report", "data=camvid"], ".html"),
        (["--mask-values", "indices"], "is a model"),
    ],
)
def test_mistakes_are_explained(cli, tiny_run, arguments, message):
    done = cli("eval", tiny_run, *arguments)
    assert (done.code, done.out, message in done.err) == (2, "", True), done.err
