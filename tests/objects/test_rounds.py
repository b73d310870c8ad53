"""Predict, correct, and read the files back among older labels."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from segcli.config.data import DataConfig
from segcli.data import open_dataset
from segcli.prediction.outputs import Writer
from tests.data.helpers import block, mask_of, photo, read, refusal, said, save, stripes, write_pairs
from tests.objects.helpers import SPEC, picture_of, placed

# A ring, a square and a lone pixel.
PREDICTED = block(side=12) - block(6, 6, 3) + block(20, 2, 5, 2) + block(28, 20, 1, 2)
NAMES = list(SPEC.classes)


def older_masks(values=(0, 1, 2), count=4):
    return write_pairs(Path("data").resolve(), [stripes(values)] * count)


def new_photos(count=1):
    for number in range(count):
        save(Path(f"in/n{number}.png"), picture_of(PREDICTED, number))


def next_round(predict, spec=SPEC, count=1, folder="data/round2"):
    new_photos(count)
    assert predict("in", "--annotations", "labelme", spec=spec).code == 0
    for source in ("in", "out/labelme"):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    return Path("data").resolve()


def save_in_labelme(path, checked=False, delete=None):
    """As LabelMe does: points become floats, a repeat of the first is dropped, and other keys stay."""
    document = json.loads(Path(path).read_text())
    for shape in document["shapes"]:
        first, *others = ([float(x), float(y)] for x, y in shape["points"])
        shape |= {"points": [first, *(point for point in others if point != first)], "description": ""}
    if delete is not None:
        del document["shapes"][delete]
    document["flags"]["checked"] = checked
    Path(path).write_text(json.dumps(document, indent=2))


def paint_on(path):
    """As an editor that keeps a picture's text."""
    with Image.open(path) as picture:
        text = PngImagePlugin.PngInfo()
        for key, value in picture.text.items():
            text.add_text(key, value)
        picture.putpixel((0, 0), 1)
        picture.save(path, pnginfo=text)


def labels_of(dataset, stem):
    (index,) = (index for index, name in enumerate(dataset.everything.names) if Path(name).stem == stem)
    return mask_of(dataset, index)


def is_flagged(root, **settings):
    return said(read(root, **settings).guesses, "nobody has corrected")


@pytest.mark.parametrize(
    ("change", "flagged"), [({}, True), ({"checked": True}, False), ({"delete": 0}, False)]
)
def test_saving_is_not_correcting(predict, change, flagged):
    older_masks()
    root = next_round(predict)
    save_in_labelme("data/round2/n0.json", **change)
    assert is_flagged(root) == flagged
    expected = PREDICTED * (PREDICTED == 2) if "delete" in change else PREDICTED
    np.testing.assert_array_equal(labels_of(read(root), "n0"), expected)


@pytest.mark.parametrize("file", ["labelme/n0.json", "geojson/n0.geojson", "coco/annotations.json"])
def test_each_form_is_recognised_until_it_is_edited(predict, file):
    new_photos(2)
    path = Path("out", file).resolve()
    assert predict("in", "--annotations", path.parent.name).code == 0
    shutil.copytree("in", path.parent, dirs_exist_ok=True)
    dataset = read(path.parent)
    assert list(dataset.splits) == ["train"] and is_flagged(path.parent)
    assert not is_flagged(path.parent, predictions="trust")
    assert "none is left" in refusal(path.parent, predictions="skip")
    document = json.loads(path.read_text())
    del document[next(key for key in ("shapes", "features", "annotations") if key in document)][0]
    save(path, document)
    dataset = read(path.parent)
    assert said(dataset.guesses, "1 image (n1.png)", "nobody has corrected")


def test_uncorrected_predictions_only_train(predict):
    spec = read(older_masks(), classes=NAMES).spec
    root = next_round(predict, count=12)
    for settings in ({}, {"fold": 1, "folds": 4}):
        splits = read(root, **settings).splits
        assert sum("round2" in name for name in splits["train"].names) == 12 and len(splits["val"]) >= 1
    for dataset in (read(root, spec), read(root, predictions="skip")):
        assert len(dataset.everything) == 4
    shutil.move("data/round2", "data/test")
    assert "test" not in read(root).splits


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ((0, 1, 2), {}),
        ((0, 128, 255), {}),
        (((0, 0, 0), (0, 0, 200), (200, 0, 0)), {}),
        ((0, 1, 2, 3), {"ignore": "0"}),
        ((0, 1, 2, 3), {"classes": ["sky", "road", "car", "void"]}),
        ((0, 1, 2), {"classes": ["zebra", "background", "ant"]}),
        ((0, 0, 0, 0, 1, 2, 3), {"partial": True}),
        ((0, 0, 0, 0, 1, 2, 3), {"partial": True, "classes": NAMES}),
    ],
)
@pytest.mark.parametrize("form", ["labelme", "mask"])
def test_predictions_and_older_masks_agree_on_classes(predict, values, settings, form):
    spec = read(older_masks(values), **settings).spec
    root = next_round(predict, spec, folder="data/images" if form == "mask" else "data/round 2/day 1")
    if form == "mask":
        Path("data/images/n0.json").unlink()
        Path("data/images/classes.yaml").unlink()
        shutil.copy("out/n0.png", "data/masks")
    for dataset in (read(root, **settings), read(root, spec, predictions="trust", **settings)):
        assert dataset.spec.classes == spec.classes
        np.testing.assert_array_equal(labels_of(dataset, "n0"), PREDICTED)
    assert is_flagged(root, **settings)


@pytest.mark.parametrize("table", [True, False])
def test_a_street_scene_gets_no_background(predict, table):
    root = next_round(predict, replace(SPEC, classes=("sky", "road", "car")))
    if not table:
        Path("data/round2/classes.yaml").unlink()
    save_in_labelme("data/round2/n0.json", delete=0)
    dataset = read(root)
    assert dataset.spec.classes == ("sky", "road", "car") and mask_of(dataset)[23, 0] == -1


def test_corrections_that_outnumber_the_masks(predict):
    write_pairs(Path("data/train"), [stripes([0, 1, 2])])
    save(Path("data/classes.txt"), "\n".join(NAMES))
    root = next_round(predict, count=5, folder="data/more")
    assert len(read(root, predictions="trust").everything) == 6


def voc_set(root):
    save(root / "JPEGImages/a.png", photo())
    save(root / "SegmentationClass/a.png", stripes([0, 1, 2]))
    save(root / "classes.txt", "\n".join(NAMES))


def coco_set(root):
    save(root / "images/a.png", photo())
    objects = [{"image_id": 1, "category_id": 1, "segmentation": [[2, 2, 12, 2, 12, 12]]}]
    categories = [{"id": 1, "name": "pore"}, {"id": 2, "name": "=crack"}]
    images = [{"id": 1, "file_name": "a.png"}]
    save(root / "coco.json", {"images": images, "annotations": objects, "categories": categories})


def yolo_set(root):
    save(root / "images/a.png", photo())
    save(root / "labels/a.txt", "0 0.1 0.1 0.5 0.1 0.5 0.5")
    save(root / "data.yaml", "names: [pore, =crack]")


@pytest.mark.parametrize("write", [voc_set, coco_set, yolo_set])
@pytest.mark.parametrize("folder", ["data/round2", "data/images"])
def test_corrections_join_any_format(predict, write, folder):
    write(Path("data"))
    dataset = read(next_round(predict, count=2, folder=folder), predictions="trust")
    assert len(dataset.everything) == 3 and dataset.spec.classes == SPEC.classes
    np.testing.assert_array_equal(labels_of(dataset, "n0"), PREDICTED)


def test_strokes_are_still_suspected_beside_predictions(predict):
    mask = block(side=0)
    mask[4, 2:14] = mask[20, 2:9] = 1
    mask[10, 2:14] = 2
    spec = read(write_pairs(Path("data"), [mask]), partial=True).spec
    assert "data.partial=true" in refusal(next_round(predict, spec))


def test_an_image_with_two_labels(predict):
    older_masks()
    root = next_round(predict, folder="data/images")
    save(root / "masks/n0.png", block())
    dataset = read(root)
    assert said(dataset.guesses, "Not used", "n0.json") and (labels_of(dataset, "n0") == block()).all()
    save_in_labelme("data/images/n0.json", delete=0)
    assert all(word in refusal(root) for word in ("labelled twice", "n0.json", "masks/n0.png"))

    shutil.move("data/images/n0.json", "data/masks")
    assert "labelled twice" in refusal(root)
    shutil.copy("out/n0.png", "data/masks")
    np.testing.assert_array_equal(labels_of(read(root), "n0"), PREDICTED * (PREDICTED == 2))


def test_a_corrected_copy_of_a_labelled_image(predict):
    older_masks()
    root = next_round(predict)
    shutil.copy("in/n0.png", "data/images")
    save(root / "masks/n0.png", block())
    assert read(root).everything.names[-1] == "images/n0.png"
    save_in_labelme("data/round2/n0.json", checked=True)
    assert "labelled twice" in refusal(root)


def test_a_mask_that_was_painted_on(predict):
    new_photos()
    assert predict("in").code == 0
    paint_on("out/n0.png")
    painted, done = Path("out/n0.png").read_bytes(), predict("in")
    assert done.code == 2 and "has been edited" in done.err and Path("out/n0.png").read_bytes() == painted
    root = older_masks()
    shutil.copy("in/n0.png", "data/images")
    shutil.copy("out/n0.png", "data/masks")
    assert not is_flagged(root, classes=NAMES)


def test_a_geotiff_is_recognised(predict):
    save(Path("in/a.tif"), picture_of(PREDICTED), extratags=placed())
    assert [predict("in", "--geotiff").code for _ in range(2)] == [0, 0]
    shutil.copytree("in", "data/images")
    shutil.copytree("out/geotiff", "data/masks")
    assert is_flagged(Path("data").resolve())


def test_a_correction_saved_during_the_run_is_kept(predict, monkeypatch):
    next_round(predict)
    original = Writer._predict

    def slowly(*arguments):
        save_in_labelme("out/labelme/n0.json", checked=True)
        return original(*arguments)

    monkeypatch.setattr(Writer, "_predict", slowly)
    assert predict("in", "--annotations", "labelme").code == 2
    assert json.loads(Path("out/labelme/n0.json").read_text())["flags"] == {"checked": True}


def fine_tuning(root, init, **settings):
    return open_dataset(DataConfig(root=str(root), **settings), parents=[init])


def test_validation_images_stay_when_files_are_added_and_renamed(tmp_path):
    first = read(write_pairs(tmp_path / "a", [stripes([0, 1])] * 10))
    held = [int(Path(name).stem) for name in first.splits["val"].names]
    root = write_pairs(tmp_path / "b", [stripes([0, 1])] * 30, [photo(29 - index) for index in range(30)])
    second = fine_tuning(root, first.spec)
    names = sorted(f"images/{29 - index:03}.png" for index in held)
    assert second.splits["val"].names == names and not second.warnings
    assert read(root, second.spec).fingerprint == second.fingerprint
    learnt = {f"images/{29 - index:03}.png" for index in range(10) if index not in held}
    for settings in ({"split_seed": 1}, {"fold": 0}):
        drawn = fine_tuning(root, first.spec, **settings).splits["val"].names
        assert drawn != names and learnt.isdisjoint(drawn)
    (root / names[0]).unlink()
    third = fine_tuning(root, second.spec)
    assert third.splits["val"].names == names[1:] and said(third.warnings, "do not compare", "1 missing")


def test_classes_keep_the_order_of_the_model(tmp_path):
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[left, 2], [left + 4, 9]]}
        for name, left in (("ant", 0), ("pore", 8), ("=crack", 16))
    ]
    save(tmp_path / "a.png", photo())
    save(tmp_path / "a.json", {"shapes": shapes})
    assert fine_tuning(tmp_path, SPEC).spec.classes == (*NAMES, "ant")


def test_a_run_resumes_when_a_validation_label_became_a_prediction(predict):
    root = write_pairs(Path("data").resolve(), [stripes((0, 1, 2))] * 4)
    next_round(predict, count=12)
    first = read(root, classes=NAMES, predictions="trust", val_share=0.4)
    assert any("round2" in name for name in first.splits["val"].names)
    second = fine_tuning(root, first.spec, classes=NAMES)
    assert read(root, second.spec, classes=NAMES).fingerprint == second.fingerprint
