"""A message that offers a choice between files or settings gives the right labels when it is followed."""

import shutil

import numpy as np
import pytest

from tests.data.helpers import (
    assert_stripes,
    block,
    mask_of,
    photo,
    pixels_of,
    read,
    refusal,
    said,
    save,
    stripes,
    write_pairs,
    write_photos,
)
from tests.data.test_formats import BIG, coco, yolo_line
from tests.data.test_shapes import RINGS, feature

SOFA = coco(["p0.png"], [(7, [BIG])])
VIA = {"shape_attributes": {"name": "polygon", "all_points_x": BIG[::2], "all_points_y": BIG[1::2]}}


@pytest.mark.parametrize(
    ("file", "labels", "covered"),
    [
        ("labels/p0.txt", yolo_line(0, BIG), 384),
        ("labels/p0.geojson", feature(RINGS), 96),
        ("coco.json", SOFA, 384),
        ("masks/p0.png", block(), 100),
    ],
)
def test_labels_that_fit_two_images(tmp_path, file, labels, covered):
    save(tmp_path / file, labels)
    for n, folder in enumerate(("images/day", "images/night")):
        save(tmp_path / folder / "p0.png", photo(n))
    assert "data.images" in refusal(tmp_path)
    dataset = read(tmp_path, images="images/night")
    assert dataset.everything.names == ["images/night/p0.png"]
    assert np.count_nonzero(mask_of(dataset)) == covered


def test_an_image_that_is_labelled_twice(tmp_path):
    for file, regions in (("old.json", []), ("new.json", [VIA])):
        save(tmp_path / file, {"p0": {"filename": "p0.png", "regions": regions, "file_attributes": {}}})
    assert said([refusal(write_photos(tmp_path, 1))], "labelled twice", "data.exclude")
    assert pixels_of(read(tmp_path, exclude="old.json"))["object"] == 384


def test_boxes_beside_outlines(tmp_path):
    save(tmp_path / "boxes.json", coco(["p0.png"], [(7, [])]))
    save(tmp_path / "outlines.json", SOFA)
    assert said([refusal(write_photos(tmp_path, 1))], "boxes.json", "data.masks")
    assert pixels_of(read(tmp_path, masks="outlines.json"))["sofa"] == 384


def test_lists_that_disagree(tmp_path):
    for name, side in (("a", 10), ("b", 5)):
        save(tmp_path / f"{name}/m.png", block(side=side))
        save(tmp_path / f"{name}.txt", f"images/p0.png {name}/m.png")
    assert "choose a list with data.masks" in refusal(write_photos(tmp_path, 1))
    assert pixels_of(read(tmp_path, masks="b.txt"))["foreground"] == 25


def test_a_mask_whose_name_tells_no_class(tmp_path):
    for name, side in (("p0", 12), ("p0_cat", 10), ("p0_dog", 5)):
        save(tmp_path / f"masks/{name}.png", block(side=side))
    assert said([refusal(write_photos(tmp_path, 1), class_from="name")], "masks/p0.png", "data.exclude")
    dataset = read(tmp_path, class_from="name", exclude="masks/p0.png")
    assert pixels_of(dataset) == {"background": 668, "cat": 75, "dog": 25}


def test_one_band_of_several(tmp_path):
    for n in range(2):
        save(tmp_path / f"masks/t{n}.png", block())
        for index, band in enumerate(("red", "nir")):
            save(tmp_path / f"images/t{n}_{band}.png", photo(n)[..., index])
    assert said(read(tmp_path).guesses, "a file for each band", "data.image_pattern")
    dataset = read(tmp_path, image_pattern="*_nir.png")
    assert dataset.everything.names == ["images/t0_nir.png", "images/t1_nir.png"]
    (tmp_path / "images/t1_nir.png").unlink()
    assert "remove the image's other files" in refusal(tmp_path)
    (tmp_path / "images/t1_red.png").unlink()
    assert read(tmp_path).spec.channels == 2


def test_a_setting_of_another_layout(tmp_path):
    save(write_photos(tmp_path, 1) / "coco.json", SOFA)
    save(tmp_path / "masks/p0.png", block())
    assert "set data.layout" in refusal(tmp_path, layout="coco", threshold=1)
    assert pixels_of(read(tmp_path, layout="folders", threshold=1))["foreground"] == 100


def test_an_archive(tmp_path):
    packed = write_pairs(tmp_path / "set", [stripes([0, 1])])
    archive = shutil.make_archive(str(tmp_path / "download/export"), "zip", packed)
    assert "Unpack it" in refusal(tmp_path / "download")
    shutil.unpack_archive(archive, tmp_path / "download/export")
    assert_stripes(read(tmp_path / "download/export"), [0, 1])


def test_a_table_of_objects_alone(tmp_path):
    save(tmp_path / "classes.csv", "value,name\n1,cat\n2,dog")
    write_pairs(tmp_path, [block() + block(20, 2, 5, 2)])
    assert said(read(tmp_path).guesses, "no class for 0", "data.ignore=0")
    assert pixels_of(read(tmp_path, ignore="0")) == {"cat": 100, "dog": 25, None: 643}


def test_tables_that_disagree_or_are_none(tmp_path):
    save(tmp_path / "classes.txt", "sky\nroad")
    save(tmp_path / "class_names.txt", "sky\nsea")
    assert "Choose the right table with data.classes" in refusal(write_pairs(tmp_path, [stripes([0, 1])]))
    assert read(tmp_path, classes="class_names.txt").spec.classes == ("sky", "sea")
    save(tmp_path / "classes.txt", "")
    assert "data.classes=none" in refusal(tmp_path)
    assert_stripes(read(tmp_path, classes="none"), [0, 1])


def test_a_class_that_is_ignored_by_its_name(tmp_path):
    save(tmp_path / "classes.txt", "void\nroad")
    assert "data.ignore=none" in refusal(write_pairs(tmp_path, [stripes([0, 1])]))
    assert_stripes(read(tmp_path, ignore="none"), [0, 1])


def test_two_geojson_files_for_one_image(tmp_path):
    for folder, rings in (("first", RINGS), ("second", RINGS[:1])):
        save(tmp_path / f"labels/{folder}/p0.geojson", feature(rings, label="cat"))
    assert said([refusal(write_photos(tmp_path, 1))], "labelled twice", "data.exclude")
    assert pixels_of(read(tmp_path, exclude="first"))["cat"] == 100
