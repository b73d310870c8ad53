"""`segcli audit`, with a tiny random transformer, on blocks that their colours tell apart."""

import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image

from segcli.data import IGNORE
from segcli.features import probe
from segcli.labelling import expectations
from segcli.labelling.expectations import Expectation
from segcli.labelling.mistakes import Judge
from tests.prediction.helpers import random_image, spec_of, split_of

ENCODER = ("model.encoder=test_vit", "model.pretrained=false", "model.patch=16", "device=cpu")
COLORS = np.array([(30, 30, 30), (220, 40, 40), (40, 40, 220)])
MISTAKES = {
    "03.png": ("swapped", "<b>red and blue seem swapped", lambda mask: np.array([0, 2, 1], np.uint8)[mask]),
    "07.png": ("missing", "blue seems to be missing", lambda mask: mask * (mask != 2)),
    "11.png": ("shifted", "about 6 px too low", lambda mask: np.roll(mask, 6, 0)),
    "15.png": ("flipped", "left to right", np.fliplr),
}


def blocks(seed):
    mask, (first, second) = np.zeros((64, 80), np.uint8), 2 * np.random.default_rng(seed).integers(2, 9, 2)
    mask[first : first + 14, 6:30], mask[second + 20 : second + 38, 50:66] = 1, 2
    return mask


@pytest.fixture(scope="module", autouse=True)
def short_fits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "STEPS", 100)
        patch.setattr(probe, "RATE", 0.02)
        patch.setattr(expectations, "MAX_TEACHERS", 16)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blocks")
    (folder / "classes.txt").write_text("background\n<b>red\nblue\n")
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number in range(20):
        name, mask = f"{number:02}.png", blocks(number)
        noise = np.random.default_rng(number).integers(-20, 20, (*mask.shape, 3))
        Image.fromarray((COLORS[mask] + noise).astype(np.uint8)).save(folder / "images" / name)
        Image.fromarray(MISTAKES[name][2](mask) if name in MISTAKES else mask).save(folder / "masks" / name)
    return folder


def test_planted_mistakes_come_first_with_their_reasons(cli, data, tmp_path):
    report = tmp_path / "audit.html"
    result = cli("audit", "--data", data, "--json", "--report", report, *ENCODER).json()
    assert (len(result["images"]), result["suspects"]) == (20, 4)
    first = {row["image"].removeprefix("images/"): row for row in result["images"][:4]}
    for name, (kind, words, _) in MISTAKES.items():
        assert first[name]["kind"] == kind and words in first[name]["reason"]
    rows, columns = np.nonzero(blocks(7) == 2)
    assert first["07.png"]["box"] == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    page = report.read_text()
    assert "&lt;b&gt;red and blue" in page and "<b>" not in page and page.count("<img") == 36

    again = cli("audit", "--data", data, "--report", report, *ENCODER)
    assert again.code == 0 and "4 of 20 images" in again.out
    assert sorted(re.findall(r"images/(\S+)", again.out)) == sorted(MISTAKES) and "Only one" not in again.err
    assert page.partition("probably right")[0].count("<article") == 4


def test_a_class_of_one_image_cannot_be_confirmed(cli, data, tmp_path):
    shutil.copytree(data, copy := tmp_path / "copy")
    (copy / "classes.txt").write_text("background\nred\nblue\nbleu\n")
    Image.fromarray(np.array([0, 1, 3], np.uint8)[blocks(0)]).save(copy / "masks/00.png")
    finished = cli("audit", "--data", copy, "data.exclude=1*,0[6-9]*", *ENCODER)
    assert finished.code == 0 and "Only one image has bleu, so" in finished.err


def judged(labels, expected):
    split = split_of(spec_of(), [(random_image(128, 160), blocks(0).repeat(2, 0).repeat(2, 1).astype(int))])
    lead = np.full(labels.shape, 6, np.float16)
    return Judge(split).likeliest(Expectation(labels.astype(np.int16), expected.astype(np.int16), lead))


def test_only_drawn_pixels_are_judged():
    truth, strokes = blocks(0).astype(int), np.full((64, 80), IGNORE)
    assert judged(strokes, truth).kind == "none"
    strokes[::9, :40] = truth[::9, :40]  # Nothing is drawn on the second block.
    assert judged(strokes, truth).kind == "none"
    strokes[::9] = np.array([0, 2, 1])[truth[::9]]
    assert judged(strokes, truth).kind == "swapped"


def test_many_small_objects_that_are_all_missing_add_up():
    specks = np.zeros((64, 80), int)
    specks[::3, ::3] = 1
    assert judged(0 * specks, specks).score > 0.1


@pytest.mark.parametrize("text", ["my notes", '<meta name="generator" content="segcli">'])
def test_another_file_is_not_overwritten(cli, data, tmp_path, text):
    (other := tmp_path / "report.html").write_text(text)
    finished = cli("audit", "--data", data, "--report", other, *ENCODER)
    assert (finished.code, other.read_text()) == (2, text) and "Choose another name" in finished.err


def test_bad_input_is_named(cli, data, tmp_path):
    def problem(folder, *settings):
        finished = cli("audit", "--data", folder, "--json", *settings)
        assert finished.code == 2
        return json.loads(finished.out)["problems"][0]

    assert "No image with labels" in problem(tmp_path, *ENCODER)
    assert "4 labelled images, too few" in problem(data, "data.exclude=1*,0[4-9]*", *ENCODER)
    assert "train.lr=1 has no effect" in problem(data, "train.lr=1", *ENCODER)
    assert "model=mini" in problem(data, "model=mini")
    (shutil.copytree(data, tmp_path / "copy") / "images/05.png").write_bytes(b"broken")
    assert "05.png" in problem(tmp_path / "copy", *ENCODER)
