import csv
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from scipy import ndimage

import segcli
from segcli import checkpoint, startup
from segcli.data import rescale
from segcli.errors import UserError
from tests.data.helpers import read_image
from tests.export.helpers import save_checkpoint
from tests.prediction.helpers import spec_of


@pytest.fixture(scope="module")
def predictor(tiny_run):
    return segcli.load(tiny_run)


@pytest.fixture(scope="module")
def photo(tiny_data):
    return Image.open(min((tiny_data / "images").rglob("*.png"))).crop((0, 0, 47, 35))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(picture, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def pixels(path):
    return np.asarray(Image.open(path))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".segcli")


def test_files_folders_and_globs_of_mixed_sizes_and_modes(cli, tiny_run, tmp_path, photo, predictor):
    sources = {
        "one [1].jpg": photo,
        "folder/grey.PNG": photo.convert("L").resize((20, 61)),
        "folder/deep/a.b.png": photo.convert("RGBA"),
        "glob/palette.gif": photo.convert("P"),
    }
    for path, picture in sources.items():
        save(picture, path)
    (tmp_path / "folder/._grey.PNG").write_text("junk")
    (tmp_path / "folder/notes.txt").write_text("junk")
    done = cli("predict", tiny_run, "one [1].jpg", "folder", "gl*/*.gif", "folder/grey.PNG", "--out", "out")
    assert done.code == 0, done.err
    assert names_in(tmp_path / "out") == ["a.b.png", "grey.png", "one [1].png", "palette.png"]
    for path, picture in sources.items():
        mask = Image.open(tmp_path / "out" / f"{(tmp_path / path).stem}.png")
        assert (mask.mode, mask.size) == ("P", picture.size)
        assert mask.getpalette()[3:6] == list(predictor.colors[1])
        np.testing.assert_array_equal(mask, predictor.predict(path))


def test_python_takes_a_path_a_picture_or_an_array(photo, predictor, tmp_path):
    photo.save("a.png")
    exif = Image.Exif()
    exif[274] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    expected = predictor.predict("a.png")
    assert expected.shape == (35, 47)
    assert len(np.unique(expected)) > 1
    for image in tmp_path / "turned.png", Image.open("turned.png"), photo, np.asarray(photo):
        np.testing.assert_array_equal(predictor.predict(image), expected)
    with pytest.raises(UserError, match="Multiply by 255"):
        predictor.predict(np.asarray(photo) / 255)


@pytest.mark.parametrize("tile", [0, 16])
def test_extra_files_agree_with_the_mask(cli, tiny_run, tmp_path, photo, tile):
    photo.save("=a.png")
    flags = ["--overlays", "--confidence", "--probabilities", "--areas", "--flip", "--tile", tile]
    assert cli("predict", tiny_run, "=a.png", "--out", "out", *flags).code == 0
    assert names_in(tmp_path / "out") == ["=a.png", "areas", "confidence", "overlays", "probabilities"]

    predictor = segcli.load(tiny_run, flip=True, tile=tile)
    mask, probabilities = pixels("out/=a.png"), np.load("out/probabilities/=a.npy")
    np.testing.assert_array_equal(probabilities, predictor.probabilities(photo))
    np.testing.assert_array_equal(probabilities.argmax(0), mask)
    np.testing.assert_allclose(pixels("out/confidence/=a.png"), probabilities.max(0) * 255, atol=0.51)
    blend = (np.array(predictor.colors)[mask] + np.asarray(photo)) / 2
    inside = ndimage.maximum_filter(mask, 3) == mask
    np.testing.assert_allclose(pixels("out/overlays/=a.png")[inside], blend[inside], atol=1.5)
    rows = list(csv.DictReader((tmp_path / "out/areas/areas.csv").read_text().splitlines()))
    assert [(row["image"], row["class"], int(row["pixels"])) for row in rows] == [
        ("'=a.png", name, (mask == index).sum()) for index, name in enumerate(predictor.classes)
    ]
    assert sum(float(row["share"]) for row in rows) == pytest.approx(1, abs=1e-5)


def test_equal_stems_keep_their_own_masks(cli, tiny_run, photo):
    masks = {
        "in/a/x.png": "a__x",
        "in/b/x.png": "b__x_png",
        "in/b/x.jpg": "b__x_jpg",
        "in/c/X.png": "c__X_2",
        "in/c__x.png": "c__x",
    }
    for width, path in enumerate(masks, 10):
        save(photo.resize((width, 9)), path)
    assert "share a name" in cli("predict", tiny_run, "in", "--out", "out").err
    assert [Image.open(f"out/{name}.png").width for name in masks.values()] == [10, 11, 12, 13, 14]


def test_a_later_call_keeps_the_mask_of_another_image_with_the_same_stem(cli, tiny_run, tmp_path, photo):
    save(photo, "project/a/x.png")
    save(photo.resize((9, 9)), "project/b/x.png")
    assert cli("predict", tiny_run, "project/a", "--out", "project/out").code == 0
    (tmp_path / "project").rename("moved")
    done = cli("predict", tiny_run, "moved/b", "--out", "moved/out")
    assert (done.code, "from another file" in done.err) == (2, True), done.err
    assert Image.open("moved/out/x.png").size == photo.size
    assert cli("predict", tiny_run, tmp_path / "moved/a/x.png", "--out", "moved/out").code == 0


def test_bad_inputs_are_named_and_the_rest_go_on(cli, tiny_run, tmp_path, photo):
    save(photo, "in/z.png")
    (tmp_path / "in/cut.png").write_bytes((tmp_path / "in/z.png").read_bytes()[:200])
    tifffile.imwrite("in/bands.tif", np.zeros((9, 9, 7), np.uint8), planarconfig="contig")
    tifffile.imwrite("in/unit.tif", np.asarray(photo, np.float32) / 255, photometric="rgb")
    done = cli("predict", tiny_run, "missing.png", "in", "--out", "out")
    assert done.code == 2
    assert all(text in done.err for text in ("missing.png", "cut.png", "bands.tif", "4 of the 5"))
    assert "unit.tif: has float32 values from 0 to 1" in done.err
    assert names_in(tmp_path / "out") == ["z.png"]


def test_the_pixel_limit_names_its_flag(cli, tiny_run, photo):
    photo.save("a.png")
    assert "raise --max-pixels" in cli("predict", tiny_run, "a.png", "--out", "out", "--max-pixels", 99).err


def test_nothing_but_earlier_predictions_is_overwritten(cli, tiny_run, tmp_path, photo):
    for path in "in/a.png", "labels/a.png", "out/overlays/a.png":
        save(photo, path)
    (tmp_path / "link").symlink_to("in")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.png")}
    for source, out, cause in [
        ("in", "in", "overwrite the input"),
        ("in/a.png", "link", "overwrite the input"),
        ("out/overlays", "out", "overwrite the input"),
        ("in", "labels", "not an earlier prediction"),
        ("in", "labels/a.png", "Cannot write"),
    ]:
        done = cli("predict", tiny_run, source, "--out", out, "--overlays")
        assert (done.code, cause in done.err) == (2, True), done.err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.png")} == before


@pytest.mark.parametrize("out", ["in", "in/out"])
def test_a_second_run_does_not_predict_the_results_of_the_first(cli, tiny_run, photo, out):
    save(photo, "in/a.jpg")
    for _ in range(2):
        done = cli("predict", tiny_run, "in", "--out", out, "--overlays", "--confidence")
        assert (done.code, done.out.startswith("Wrote 1 mask ")) == (0, True), done.err


@pytest.mark.parametrize("byteorder", "<>")
def test_a_geotiff_mask_keeps_its_place(cli, tiny_run, tmp_path, photo, byteorder):
    keys = (1, 1, 0, 3, 1024, 0, 1, 1, 1026, 34737, 13, 0, 3072, 0, 1, 32633)
    tags = [
        (33550, "d", 3, (0.5, 0.5, 0.0), True),
        (33922, "d", 6, (0, 0, 0, 500_000.25, 4_649_776.5, 0), True),
        (34735, "H", len(keys), keys, True),
        (34737, "s", 0, "UTM zone 33N|", True),
    ]
    tifffile.imwrite("map.tif", np.asarray(photo), extratags=tags, byteorder=byteorder)
    photo.save("plain.jpg")
    done = cli("predict", tiny_run, "map.tif", "plain.jpg", "--out", "out", "--geotiff")
    assert done.code == 0
    assert "plain.jpg has no GeoTIFF tags" in done.err
    assert names_in(tmp_path / "out/geotiff") == ["map.tif"]
    with tifffile.TiffFile("map.tif") as source, tifffile.TiffFile("out/geotiff/map.tif") as mask:
        assert mask.geotiff_metadata == source.geotiff_metadata
        assert mask.geotiff_metadata["ProjectedCSTypeGeoKey"] == 32633
        np.testing.assert_array_equal(mask.asarray(), pixels("out/map.png"))


def test_more_classes_than_a_palette_holds_give_a_16_bit_mask(cli, tiny_run, tmp_path, photo):
    config, spec = checkpoint.load(tiny_run).config, spec_of(300)
    weights = checkpoint.build_model(config, spec, pretrained=False).state_dict()
    next(value for value in weights.values() if value.shape == torch.Size([300]))[299] = 1e4
    checkpoint.save(checkpoint.Checkpoint(config, spec, weights), tmp_path / "many.safetensors")
    photo.save("a.png")
    assert cli("predict", "many.safetensors", "a.png", "--out", "out", "--overlays", "--areas").code == 0
    assert Image.open("out/a.png").mode == "I;16"
    assert (pixels("out/a.png") == 299).all()
    assert segcli.load("many.safetensors").predict("a.png").dtype == np.int32


def test_a_scaled_model_predicts_at_the_original_size_without_its_data(cli, tiny_run, tmp_path, photo):
    loaded = checkpoint.load(shutil.copy(tiny_run / "best.safetensors", tmp_path))
    loaded.config.data.root = str(tmp_path / "gone")
    spec = replace(loaded.spec, scale=0.25)
    checkpoint.save(replace(loaded, spec=spec), loaded.path)
    photo.resize((188, 140), Image.Resampling.NEAREST).save("large.png")
    assert cli("predict", loaded.path, "large.png", "--out", "out").code == 0
    with torch.no_grad():
        small = loaded.model(rescale(read_image("large.png", spec), spec)[None])
    expected = torch.nn.functional.interpolate(small, (140, 188), mode="bilinear")[0].argmax(0)
    assert (pixels("out/large.png") == expected.numpy()).mean() > 0.99


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing*.png"], "No file or folder matches"),
        (["."], "holds no images"),
        ([".", "--scales", "big"], "--scales"),
        ([".", "--device", "tpu"], "not available"),
    ],
)
def test_mistakes_are_explained(cli, tiny_run, tmp_path, arguments, message):
    done = cli("predict", tiny_run, *arguments, "--out", "out")
    assert (done.code, message in done.err) == (2, True), done.err
    assert not (tmp_path / "out").exists()


def test_python_marks_no_data_as_the_saved_mask_does(cli, tiny_run, photo, predictor):
    clear = np.indices((35, 47))[1] < 9
    Image.fromarray(np.dstack([photo, ~clear * np.uint8(255)])).save("a.png")
    assert cli("predict", tiny_run, "a.png", "--out", "out").code == 0
    np.testing.assert_array_equal(predictor.predict("a.png"), pixels("out/a.png"))
    for no_data, value in (None, 255), (-1, -1), (0, 0):
        assert (predictor.predict("a.png", no_data=no_data)[clear] == value).all()
    np.testing.assert_array_equal(np.isnan(predictor.probabilities("a.png")).all(0), clear)


@pytest.mark.parametrize("suffix", ["safetensors", "onnx"])
def test_a_threshold_moves_the_mask_and_not_the_probabilities(cli, tiny_run, photo, suffix):
    loaded, name = checkpoint.load(tiny_run), segcli.load(tiny_run).classes[1]
    loaded.weights["classifier.bias"][1] += np.log(49)
    checkpoint.save(replace(loaded, thresholds={name: 0.02}), Path("tuned.safetensors"))
    if suffix == "onnx":
        segcli.load("tuned.safetensors").export("tuned.onnx", size=(35, 47))
    for flip in False, True:
        plain, tuned = (segcli.load(model, flip=flip) for model in (tiny_run, f"tuned.{suffix}"))
        expected = plain.probabilities(photo)
        assert np.abs(tuned.probabilities(photo) - expected).mean() < 1e-4
        assert (tuned.predict(photo) == 1).sum() > (plain.predict(photo) == 1).sum()
    photo.save("a.png")
    assert cli("predict", f"tuned.{suffix}", "a.png", "--out", "out", "--confidence", "--flip").code == 0
    chosen = np.take_along_axis(expected, pixels("out/a.png")[None], 0)[0]
    assert np.abs(pixels("out/confidence/a.png") - chosen * 255).mean() < 0.5


@pytest.mark.parametrize("spared", ["torch", "torch._dynamo"])
def test_what_a_prediction_does_not_import(photo, tmp_path, spared):
    photo.convert("L").save("a.png")
    model = Path(__file__).parents[1] / "fixtures/exports/logits.onnx"
    if spared != "torch":
        if not torch.__version__.startswith(startup.CHECKED_TORCH):
            pytest.skip("The shortcut is for one version of torch.")
        model = save_checkpoint(tmp_path, "model=mobile").path
    command = ["predict", model, "a.png", "--out", "out", "--flip"]
    extras = ["--objects", "--overlays", "--split-touching", "--annotations", "coco", "--scales", "1,0.8"]
    environment = os.environ | {"PYTHONPATH": str(Path(segcli.__file__).parents[1])}
    python = [sys.executable, "-X", "importtime", "-m", "segcli"]
    done = subprocess.run([*python, *command, *extras], capture_output=True, text=True, env=environment)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "numpy" in imported, spared in imported) == (0, True, False)
