import json
import time
from dataclasses import replace

import numpy as np
import pytest

import segcli
from segcli import checkpoint
from segcli.config.data import DataConfig
from segcli.data import IGNORE, open_dataset, shapes
from segcli.evaluation.intervals import share_interval
from segcli.evaluation.objects import ImageObjects
from segcli.objects import Finder, ObjectRules, find_objects
from segcli.objects.matching import Truth
from segcli.objects.splitting import split_touching
from tests.data.helpers import H, W, block, photo, save, write_pairs, write_photos
from tests.objects.helpers import PIXELS, SPEC, rows

PAIR = block(4, 4, 8) + block(12, 4, 8)


def counts(truth, prediction, fewest=0, iou=0.25):
    finder = Finder(PIXELS, fewest)
    return tuple(
        Truth(truth, 1, None, finder).match(find_objects(prediction, SPEC, finder).numbers, iou).objects
    )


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


def test_merged_and_split_objects_and_the_size_distribution(cli, tmp_path):
    apart, merged = block(2, 2, 4) + block(7, 2, 4), block(2, 2, 4) + block(7, 2, 4)
    merged[2:6, 6] = 1
    write_pairs(tmp_path / "data", [apart, apart, merged])
    flags = ("--pixel-size", "2um", "--report", tmp_path / "r.html", "--json")
    result = scored(cli, tmp_path, {"000": merged, "001": merged, "002": apart}, *flags).json()
    row = result["classes"][1]
    assert [row["objects"]["truth"], row["predicted_objects"], row["merged"], row["split"]] == [5, 4, 4, 1]
    small, large = (2 * np.sqrt(4 * pixels / np.pi) for pixels in (16, 36))
    assert row["diameters"]["truth"]["d50"] == pytest.approx(small)
    assert list(row["diameters"]["predicted"].values()) == pytest.approx([small, (small + large) / 2, large])
    assert (
        result["object_f1"] == row["objects"]["f1"] and result["object_f1_interval"][0] < row["objects"]["f1"]
    )
    page = (tmp_path / "r.html").read_text()
    assert all(
        text in page for text in ("D50", "9.03", "true count", f"diameter, {row['diameters']['unit']}")
    )


def test_instances_lead_with_object_scores_at_an_iou_of_a_half(cli, tiny_run, tmp_path):
    saved = checkpoint.load(tiny_run)
    spec = replace(saved.spec, instances=True)
    weights = checkpoint.build_model(saved.config, spec, pretrained=False).state_dict()
    checkpoint.save(replace(saved, spec=spec, weights=weights), tmp_path / checkpoint.BEST)
    assert cli("eval", tmp_path, "--json").json()["match_iou"] == 0.5
    assert "match_iou" not in cli("eval", tiny_run, "--json").json()
    done = cli("eval", tmp_path, "--report", tmp_path / "r.html")
    for text in done.out, (tmp_path / "r.html").read_text():
        assert text.index("Object F1") < text.index("mIoU")


@pytest.mark.parametrize("rules", [["--min-area", 60], ["--split-touching"]])
def test_eval_scores_what_predict_writes_by_the_same_rules(cli, tiny_run, tmp_path, rules):
    data, scored_pixels = tmp_path / "data", 0
    for number in range(3):
        image, mask = shapes.draw(100 + number, 48)
        alpha = np.full((48, 48), 255, np.uint8)
        alpha[:, 20:26] = 0
        scored_pixels += np.count_nonzero(alpha[mask.astype(np.uint8) != 255])
        save(data / f"images/{number}.png", np.dstack([image, alpha]))
        save(data / f"masks/{number}.png", mask.astype(np.uint8))
    save(data / "classes.txt", "\n".join(shapes.CLASSES))
    assert cli("predict", tiny_run, data / "images", "--out", tmp_path / "out", "--objects", *rules).code == 0
    of_model = cli("eval", tiny_run, "--data", data, *rules, "--json").json()
    assert np.sum(of_model["confusion"]) == scored_pixels
    assert (
        of_model["confusion"] == cli("eval", tmp_path / "out", "--data", data, "--json").json()["confusion"]
    )
    assert of_model["confusion"] != cli("eval", tiny_run, "--data", data, "--json").json()["confusion"]
    # Without the labels, whose ignored outlines would hide some objects.
    split = open_dataset(DataConfig(root=str(data)), checkpoint.load(tiny_run).spec).everything
    model, found = segcli.load(tiny_run), 0
    for number in range(3):
        objects = ImageObjects(
            split, number, ObjectRules(min_area=60) if 60 in rules else ObjectRules(split_touching=True)
        )
        found += objects.predicted(model.predict(split.load(number)[0].permute(1, 2, 0).numpy()))[1].max()
    assert found == len(rows(tmp_path / "out/objects/objects.csv"))


def test_a_match_iou_is_a_fraction(cli, tiny_run):
    assert "--match-iou is 50" in cli("eval", tiny_run, "--objects", "--match-iou", 50).err
