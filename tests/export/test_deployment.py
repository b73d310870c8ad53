"""Files that end in a mask or compute in 8 bits, in segcli and in the examples."""

import csv
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import segcli
from segcli import checkpoint, onnx_file
from segcli.data import IGNORE
from segcli.export import int8, onnx_edits, samples
from tests.conftest import TINY

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(scope="module")
def mask_file(tiny_run, folder):
    return segcli.load(tiny_run).export(folder, output="mask")


@pytest.fixture(scope="module")
def quantised(cli, tiny_run, folder):
    return cli("export", tiny_run, "--out", folder, "--int8", "--json").json()


@pytest.fixture(scope="module")
def photo(tiny_data, folder):
    """Not square, so that swapped axes would show."""
    Image.open(min((tiny_data / "images").iterdir())).crop((0, 0, 47, 38)).save(folder / "photo.ppm")
    return folder / "photo.ppm"


def test_a_mask_file_scores_and_predicts_as_its_checkpoint(cli, tiny_run, tiny_data, mask_file, photo):
    assert mask_file.name == "model-mask.onnx"
    ours, theirs = (
        cli("eval", model, "--data", tiny_data, "--objects", "--json").json()
        for model in (tiny_run, mask_file)
    )
    assert theirs["mean_iou"] == pytest.approx(ours["mean_iou"], abs=0.002)
    image = Image.open(photo)
    assert (segcli.load(mask_file).predict(image) == segcli.load(tiny_run).predict(image)).mean() > 0.995


def test_a_mask_file_claims_no_confidence(cli, tiny_data, mask_file, tmp_path):
    predict = ("predict", mask_file, tiny_data / "images", "--out", tmp_path)
    for option in ("--confidence", "--probabilities", "--flip"):
        refused = cli(*predict, option)
        assert (refused.code, "without --output mask" in refused.err) == (2, True), refused.err
    done = cli(*predict, "--objects", "--annotations", "coco")
    assert done.code == 0, done.err
    rows = csv.DictReader((tmp_path / "objects/objects.csv").read_text().splitlines())
    assert {row["confidence"] for row in rows} == {""}


def test_a_mask_that_is_wrong_is_not_kept(cli, tiny_run, tmp_path, monkeypatch):
    end_in_mask = onnx_edits.end_in_mask

    def end_in_smallest(path):
        end_in_mask(path)
        path.write_bytes(path.read_bytes().replace(b"ArgMax", b"ArgMin"))

    monkeypatch.setattr(onnx_edits, "end_in_mask", end_in_smallest)
    done = cli("export", tiny_run, "--out", tmp_path, "--size", 16, "--output", "mask")
    assert (done.code, "largest logits" in done.err, list(tmp_path.iterdir())) == (1, True, [])


def test_int8_reports_what_eval_finds(cli, tiny_run, tiny_data, quantised):
    path, report = Path(quantised["path"]), quantised["int8"]
    assert (path.name, quantised["bytes"]) == ("model-int8.onnx", path.stat().st_size)
    in_float, in_int8 = (
        cli("eval", model, "--data", tiny_data, "--json").json() for model in (tiny_run, path)
    )
    assert report["mean_iou"] == pytest.approx(in_int8["mean_iou"])
    assert report["float_mean_iou"] == pytest.approx(in_float["mean_iou"], abs=0.002)
    assert report["mean_iou"] == pytest.approx(report["float_mean_iou"], abs=0.03)
    filters = [tensor.data_type for tensor in onnx.load(path).graph.initializer if len(tensor.dims) == 4]
    assert filters.count(onnx.TensorProto.INT8) > filters.count(onnx.TensorProto.FLOAT)


def test_int8_with_a_mask_at_a_fixed_size_on_moved_data(cli, tiny_run, tiny_data, folder, tmp_path):
    saved = checkpoint.load(tiny_run)
    saved.config.data.root = str(folder / "gone")
    checkpoint.save(saved, moved := folder / "best.safetensors")
    options = ("--int8", "--output", "mask", "--size", "40x56", "--data", tiny_data)
    done = cli("export", moved, "--out", tmp_path, *options)
    assert (done.code, "validation image" in done.out) == (0, True), done.err
    assert "mask, uint8 1×40×56" in done.out
    named = {line.split()[0] for line in done.out.splitlines() if line.strip()}
    assert named >= {*segcli.load(tiny_run).classes, "mean", "size", "speed"}
    assert [file.name for file in tmp_path.iterdir()] == ["model-int8-mask.onnx"]


def test_int8_warns_of_lost_points_and_of_no_gain_in_speed():
    def warnings(ious, seconds):
        after, before = (
            SimpleNamespace(
                classes=("sky", "pole", "absent"),
                iou=[*each, np.nan],
                mean_iou=np.mean(each),
                object_score=None,
            )
            for each in (ious, (0.9, 0.3))
        )
        return int8.Report("val", 0.9, (before, after), float_seconds=0.02, float_bytes=1).warnings(seconds)

    assert warnings((0.895, 0.32), 0.01) == []
    (lost,) = warnings((0.9, 0.285), 0.01)
    assert "pole (1.5" in lost and "sky" not in lost and "mean" not in lost
    (slow,) = warnings((0.9, 0.3), 0.03)
    assert "not faster" in slow


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_rounding_the_filters_does_not_shift_the_output(tmp_path, groups):
    torch.manual_seed(0)
    constants = {"lift": torch.rand(8, 1, 1, 1), "level": 5 + 5 * torch.rand(8), "bias": torch.zeros(8)}
    filters = torch.randn(8, 8 // groups, 3, 3)
    constants["filters"] = filters - filters.mean((2, 3), keepdim=True)  # Exact ones ignore the level.
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[1,1,40,40] image) => (float[1,8,38,38] y) {'
        f"[first] x = Conv(image, lift, level) [second] y = Conv <group={groups}> (x, filters, bias)}}"
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v.numpy(), k) for k, v in constants.items())
    onnx.save(model, path := tmp_path / "a.onnx")
    image = torch.randn(1, 1, 40, 40)
    int8.quantise(path, lambda: [image])
    (y,) = onnx_file.open_session(path).run(None, {"image": image.numpy()})
    assert np.abs(y.mean((2, 3))).max() < 0.1


def test_calibration_sees_a_rare_class_in_a_corner():
    image, mask = torch.zeros(1, 100, 100), torch.zeros(100, 100, dtype=torch.int64)
    image[0, 97, 2], mask[97, 2], mask[0, 0] = 255, 2, IGNORE

    class OneImage(list):
        load, spec, class_pixels = list.__getitem__, SimpleNamespace(scale=1), np.array([[9998, 0, 1]])

    assert max(view.max() for view in samples.for_calibration(OneImage([(image, mask)]), (20, 20))) == 255


@pytest.mark.parametrize("output", ["mask", "logits"])
def test_the_python_example(mask_file, quantised, photo, tmp_path, output):
    model = mask_file if output == "mask" else quantised["path"]
    assert "import segcli" not in (EXAMPLES / "segment.py").read_text(encoding="utf-8")
    subprocess.run([sys.executable, EXAMPLES / "segment.py", model, photo, tmp_path / "a.png"], check=True)
    assert_is_the_mask(tmp_path / "a.png", model, photo)


@pytest.mark.skipif("ONNXRUNTIME_DIR" not in os.environ, reason="needs onnxruntime's headers, as in .ci/run")
def test_the_cpp_example(mask_file, photo, tmp_path):
    root, program = os.environ["ONNXRUNTIME_DIR"], tmp_path / "segment"
    (header,) = Path(root, "include").rglob("onnxruntime_cxx_api.h")
    paths = [f"-I{header.parent}", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lonnxruntime"]
    subprocess.run(["g++", "-std=c++17", EXAMPLES / "segment.cpp", "-o", program, *paths], check=True)
    subprocess.run([program, mask_file, photo, tmp_path / "a.pgm"], check=True)
    assert_is_the_mask(tmp_path / "a.pgm", mask_file, photo)


def assert_is_the_mask(file, model, photo):
    expected = segcli.load(model).predict(Image.open(photo))
    assert len(np.unique(expected)) > 1
    assert (np.asarray(Image.open(file)) == expected).mean() > 0.995


def test_int8_is_not_scored_on_what_the_model_has_learnt(cli, tiny_data, tmp_path):
    settings = (*TINY, "train.max_steps=2", "data.val_share=0")
    assert cli("train", "--data", tiny_data, "--out", tmp_path / "run", *settings).code == 0
    fields = cli("export", tmp_path / "run", "--int8", "--size", 48, "--json").json()
    report = fields["int8"]
    assert (report["images"], report["mean_iou"], report["classes"]) == (0, None, [])
    assert Path(fields["path"]).exists() and 0.5 < report["agreement"] <= 1
