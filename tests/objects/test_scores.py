import json
import time

import numpy as np
import pytest

from segcli.data import IGNORE
from segcli.evaluation.intervals import share_interval
from segcli.objects import Finder
from segcli.objects.matching import Truth
from segcli.objects.splitting import split_touching
from tests.data.helpers import H, W, block, photo, save, write_pairs, write_photos
from tests.objects.helpers import PIXELS

PAIR = block(4, 4, 8) + block(12, 4, 8)


def counts(truth, prediction, fewest=0, iou=0.25):
    return tuple(Truth(truth, 1, None, Finder(PIXELS, fewest)).match(prediction > 0, iou).objects)


def test_an_object_has_one_partner_that_overlaps_enough():
    two = block(2, 2, 4) + block(7, 2, 4)
    bridged = two + block(6, 2, 1)
    assert [counts(two, bridged), counts(bridged, two)] == [(2, 1, 0), (1, 1, 1)]
    assert [counts(block(), block(9), iou=iou) for iou in (0.25, 0.15)] == [(1, 0, 1), (1, 1, 0)]
    assert [counts(block(), block(value=0)), counts(block(value=0), block())] == [(1, 0, 0), (0, 0, 1)]


def test_specks_and_guesses_on_ignored_pixels_count_nowhere():
    assert counts(block(side=2), block(side=3), fewest=5) == (0, 0, 0)
    assert counts(block(side=3), block(side=2), fewest=5) == (1, 0, 0)
    ignored = block(value=IGNORE, dtype=np.int16)
    assert [counts(ignored, block(left, 2, 4)) for left in (9, 11)] == [(0, 0, 0), (0, 0, 1)]


def test_splitting_a_porous_object_takes_linear_time():
    def seconds(side):
        numbers = np.ones((side, side), np.int32)
        numbers[::5, ::5] = 0
        started = time.process_time()
        split_touching(numbers, PIXELS)
        assert numbers.max() == (side // 5) ** 2
        return time.process_time() - started

    assert seconds(600) < 25 * min(seconds(200), seconds(200))


def test_ten_out_of_ten_is_not_certain_and_images_that_differ_widen_the_interval():
    assert share_interval(np.array([1] * 10), np.array([1] * 10)) == pytest.approx((0.6915, 1), abs=1e-4)
    assert share_interval(np.array([1000, 0]), np.array([1000, 1000])) == (0, 1)
    assert share_interval(np.zeros(2, int), np.zeros(2, int)) is None


def scored(cli, root, predictions, *flags):
    for name, mask in predictions.items():
        save(root / "predicted" / f"{name}.png", mask)
    arguments = ("--data", root / "data", "--split", "all", "--mask-values", "indices", "--objects", *flags)
    return cli("eval", root / "predicted", *arguments)


def test_objects_images_sizes_and_amounts(cli, tmp_path):
    empty = block(value=0)
    write_pairs(tmp_path / "data", [block() + block(20, 2, 2), block(side=3), empty, empty])
    predictions = {"000": block(), "001": empty, "002": block(side=5), "003": empty}
    background, found = scored(cli, tmp_path, predictions, "--json").json()["classes"]
    assert background["objects"]["truth"] == 0 and background["objects"]["f1"] is None
    keys = ("truth", "found", "missed", "false", "precision", "recall", "f1")
    assert found["objects"] == pytest.approx(dict(zip(keys, (3, 1, 2, 1, 1 / 2, 1 / 3, 2 / 5), strict=True)))
    assert found["images"] == dict(zip(keys, (2, 1, 1, 1, 0.5, 0.5, 0.5), strict=True))
    assert [tuple(size.values()) for size in found["missed_by_size"]] == [(4, 15, 2, 2), (64, 255, 1, 0)]
    assert [found[key] for key in ("count_error", "count_bias", "area_bias")] == pytest.approx(
        [3 / 4, -1 / 3, 12 / 113]
    )

    done = scored(cli, tmp_path, predictions, "--report", tmp_path / "r.html")
    assert ["foreground", "3", "1", "2", "1", "33.3"] in [line.split()[:6] for line in done.out.splitlines()]
    page = (tmp_path / "r.html").read_text()
    assert page.count('alt="A missed object') == 2 and page.index(", 9 px") < page.index(", 4 px")


def coco(root):
    write_photos(root)
    document = {
        "images": [{"id": n, "file_name": f"p{n}.png"} for n in range(2)],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [
            {"image_id": n, "category_id": 1, "segmentation": [[x, 4, x + 8, 4, x + 8, 12, x, 12]]}
            for n in range(2)
            for x in (4, 12)
        ],
    }
    save(root / "annotations.json", document)
    return []


def labelme(root):
    """The second cell is drawn in two halves."""
    boxes = [(4, 11, None), (12, 15, 7), (16, 19, 7)]
    shapes = [
        {"label": "cell", "shape_type": "rectangle", "points": [[left, 4], [right, 11]], "group_id": group}
        for left, right, group in boxes
    ]
    for n in range(2):
        save(root / f"p{n}.png", photo(n))
        save(root / f"p{n}.json", json.dumps({"shapes": shapes, "imageHeight": H, "imageWidth": W}))
    return []


def numbered(root):
    write_photos(root)
    for n in range(2):
        save(root / f"masks/p{n}.png", block(4, 4, 8) + block(12, 4, 8, value=2))
    return ["data.remap=foreground"]


def a_file_each(root):
    for n in range(2):
        save(root / f"p{n}.png", photo(n))
        save(root / f"p{n}_mask.png", block(4, 4, 8, value=255))
        save(root / f"p{n}_mask_1.png", block(12, 4, 8, value=255))
    return []


@pytest.mark.parametrize("write", [coco, labelme, numbered, a_file_each])
def test_instances_in_the_labels_are_the_truth(cli, tmp_path, write):
    settings = write(tmp_path / "data")
    for flags, found in ([], 2), (["--split-touching"], 4):
        scores = scored(cli, tmp_path, {"p0": PAIR, "p1": PAIR}, "--json", *settings, *flags).json()
        assert [scores["classes"][1]["objects"][key] for key in ("truth", "found", "false")] == [4, found, 0]


def test_a_file_for_each_class_holds_many_objects(cli, tmp_path):
    mask = block(side=4) + block(10, 10, 4) + block(20, 2, 4, value=2)
    for n in range(2):
        save(tmp_path / f"data/images/p{n}.png", photo(n))
        for index, name in enumerate(("cat", "dog"), 1):
            save(tmp_path / f"data/masks/{name}/p{n}.png", (mask == index) * np.uint8(255))
    classes = scored(cli, tmp_path, {"p0": mask, "p1": mask}, "--json").json()["classes"]
    assert [(row["objects"]["found"], row["objects"]["false"]) for row in classes] == [(0, 0), (4, 0), (2, 0)]


@pytest.mark.parametrize(("settings", "truth"), [([], [0, 2, 2]), (["data.ignore=0"], [2, 2])])
def test_among_unnamed_classes_only_0_is_the_background(cli, tmp_path, settings, truth):
    write_pairs(tmp_path / "data", [block(value=100) + block(20, 2, 4, value=200)] * 2)
    predictions = dict.fromkeys(("000", "001"), block())
    classes = scored(cli, tmp_path, predictions, "--json", *settings).json()["classes"]
    assert [row["objects"]["truth"] for row in classes] == truth
    assert "value 100" in scored(cli, tmp_path, predictions, *settings).out


def test_options_for_objects_need_objects(cli, tiny_run):
    assert "Add --objects" in cli("eval", tiny_run, "--split-touching").err
    assert "--match-iou is 50" in cli("eval", tiny_run, "--objects", "--match-iou", 50).err
