"""`segcli suggest`, and the choice that it makes."""

import json
import shutil
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from segcli.data import shapes
from segcli.data.lookalikes import thumbnail
from segcli.labelling.choosing import Chooser, Doubts
from segcli.prediction.manifest import taking_turns

NAMES = ("road", "car", "dog")


def doubts(car=0, dog=0, sure_car=300):
    """An image with so many of 1,000 pixels undecided between the road and each class."""
    kinds = torch.tensor([[9.0, 9, -9], [9, -9, 9], [-9, 9, -9], [9, -9, -9]])
    counts = torch.tensor([car, dog, sure_car, 1000 - car - dog - sure_car])
    return Doubts.of(kinds.repeat_interleave(counts, 0).T.split(400, 1))


def picture(seed):
    return np.random.default_rng(seed).random((32, 32))


def test_a_little_doubt_about_a_rare_class_outweighs_more_about_a_common_one():
    pool = [doubts(), doubts(car=60), doubts(dog=10), doubts(car=20)]
    choices = list(Chooser(pool, [""] * 4, [], NAMES))
    assert [choice.image for choice in choices] == [2, 1, 3, 0]
    assert "the rare class dog and road" in choices[0].reason and "rare" not in choices[1].reason
    assert [choice.score for choice in choices] == sorted((choice.score for choice in choices), reverse=True)


def test_a_class_that_is_covered_gives_way_to_another():
    pool = [doubts(dog=50, sure_car=0)] * 3 + [doubts(car=45, sure_car=0)] * 3
    first, second = islice(Chooser(pool, [""] * 6, [], NAMES), 2)
    assert first.image // 3 != second.image // 3


def test_near_duplicates_are_passed_over_but_a_slow_video_is_not_one_image():
    angles = np.linspace(0, np.pi / 2, 20)
    video = [thumbnail(np.cos(angle) * picture(0) + np.sin(angle) * picture(1)) for angle in angles]
    chooser = Chooser([doubts(car=9)] * 20, video, video[:1], NAMES)
    chosen = sorted(choice.image for choice in chooser)
    assert len(chosen) >= 2 and np.diff([0, *chosen]).min() > 2 and chooser.passed_over == 20 - len(chosen)


def drawn(number):
    return shapes.draw(500 + number)[0][:48, :48]


@pytest.fixture
def pool(tmp_path):
    (folder := tmp_path / "pool").mkdir()
    for number in range(4):
        Image.fromarray(drawn(number)).save(folder / f"{number}.png")
    return folder


def test_labelled_images_and_copies_are_not_suggested(cli, tiny_run, tiny_data, pool):
    shutil.copy(tiny_data / "images/0000.png", pool / "trained.png")
    Image.open(tiny_data / "images/0001.png").save(pool / "resaved.jpg", quality=95)
    shutil.copy(pool / "0.png", pool / "copy.png")
    finished = cli("suggest", tiny_run, pool, tiny_data, "--json")
    result = finished.json()
    assert sorted(row["image"] for row in result["images"]) == [str(pool / f"{n}.png") for n in range(4)]
    assert (result["labelled"], result["near_duplicates"]) == (21, 2) and "Only 4 of the 10" in finished.err


def test_rounds_add_to_a_folder_and_overwrite_nothing(cli, tiny_run, pool, tmp_path):
    (out := tmp_path / "next").mkdir()
    for number in range(4):
        (out / f"{number}.txt").write_text("notes")
    first = cli("suggest", tiny_run, pool, "--count", 3, "--out", out, "--json").json()["images"]
    before = {file: file.read_bytes() for file in out.glob("[!.]*")}
    for row in first:
        copy = out / row["copy"]
        assert before[copy] == (pool / row["image"]).read_bytes()
        assert json.loads(before[copy.with_suffix(".json")])["imagePath"] == copy.name
    second = cli("suggest", tiny_run, pool, "--count", 3, "--out", out)
    assert second.code == 0 and not any(row["image"] in second.out for row in first)
    assert len(list(out.glob("[!.]*"))) == 4 + 2 * 4
    assert all(file.read_bytes() == content for file, content in before.items())
    assert "Nothing is left" in cli("suggest", tiny_run, pool, "--out", out).err


def test_a_huge_count_names_all_there_are(cli, tiny_run, pool):
    assert len(cli("suggest", tiny_run, pool, "--count", 10**30, "--json").json()["images"]) == 4


def test_two_at_once_hand_over_different_images(tiny_run, pool, tmp_path):
    out = tmp_path / "next"
    command = [sys.executable, "-m", "segcli", "suggest", tiny_run, pool, "--count=2", "--out", out, "--json"]
    with taking_turns(out):  # Both get as far as they can before either may write.
        both = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) for _ in range(2)]
        assert all(any(b"Waiting" in line for line in process.stderr) for process in both)
    rows = [row for process in both for row in json.loads(process.communicate()[0])["images"]]
    assert len({row["image"] for row in rows}) == 4


def test_handed_over_outlines_are_simpler_than_predicted_ones(cli, tiny_run, pool, tmp_path):
    def vertices(folder):
        shapes = [shape for file in folder.glob("*.json") for shape in json.loads(file.read_text())["shapes"]]
        return sum(len(shape["points"]) for shape in shapes)

    cli("predict", tiny_run, pool, "--out", tmp_path / "exact", "--annotations", "labelme")
    cli("suggest", tiny_run, pool, "--out", tmp_path / "next")
    assert 0 < vertices(tmp_path / "next") < vertices(tmp_path / "exact/labelme") / 2


def test_images_that_lie_in_the_folder_are_outlined_in_place(cli, tiny_run, pool):
    before = {file: file.read_bytes() for file in pool.iterdir()}
    for _ in range(2):
        images = cli("suggest", tiny_run, pool, "--count", 2, "--out", pool, "--json").json()["images"]
        assert [row["copy"] for row in images] == [row["image"] for row in images]
    assert set(pool.glob("[!.]*")) == {*before, *(file.with_suffix(".json") for file in before)}
    assert all(file.read_bytes() == content for file, content in before.items())


def test_a_frame_of_a_stack_is_copied_as_an_image(cli, tiny_run, tmp_path):
    tifffile.imwrite(
        stack := tmp_path / "stack.tif", np.stack([drawn(n) for n in range(3)]), photometric="rgb"
    )
    (row,) = cli("suggest", tiny_run, stack, "--count", 1, "--out", tmp_path / "next", "--json").json()[
        "images"
    ]
    assert np.array_equal(Image.open(row["copy"]), drawn(row["frame"] - 1))


def test_bad_input_is_named_and_the_rest_is_ranked(cli, tiny_run, pool, tmp_path):
    (pool / "broken.png").write_bytes(b"broken")
    finished = cli("suggest", tiny_run, pool, "--json")
    result = json.loads(finished.out)
    assert (finished.code, len(result["images"])) == (2, 4) and "broken.png" in result["problems"][0]
    finished = cli("suggest", tiny_run, pool / "broken.png", "--json")
    assert finished.code == 2 and "broken.png" in json.loads(finished.out)["problems"][0]
    (empty := tmp_path / "empty").mkdir()
    finished = cli("suggest", tiny_run, empty, "--json")
    assert finished.code == 2 and "holds no images" in json.loads(finished.out)["problems"][0]
    finished = cli("suggest", tiny_run, pool, "--data", empty)
    assert finished.code == 2 and "No image with labels" in finished.err


def test_an_uncorrected_prediction_is_no_label(cli, tiny_run, pool, tmp_path):
    assert cli("predict", tiny_run, pool, "--out", tmp_path / "out", "--annotations", "labelme").code == 0
    shutil.copytree(tmp_path / "out/labelme", pool, dirs_exist_ok=True)
    approved = json.loads((pool / "2.json").read_text()) | {"flags": {"checked": True}}
    (pool / "2.json").write_text(json.dumps(approved))
    images = cli("suggest", tiny_run, pool, "--json").json()["images"]
    assert sorted(row["image"] for row in images) == [str(pool / f"{n}.png") for n in (0, 1, 3)]
