"""Layouts that bring their own class tables, and annotation files."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from segcli.data.classes.public_tables import voc_color
from segcli.data.io import text as textfiles
from tests.data.helpers import (
    H,
    W,
    assert_stripes,
    mask_of,
    paletted,
    photo,
    read,
    refusal,
    said,
    save,
    sizes,
    stripes,
)

VOC_PALETTE = [voc_color(index) for index in range(256)]
BIG, SMALL = [4, 4, 28, 4, 28, 20, 4, 20], [10, 8, 14, 8, 14, 12, 10, 12]


def nested(big=1, small=2):
    mask = np.zeros((H, W), np.int16)
    mask[4:20, 4:28] = big
    mask[8:12, 10:14] = small
    return mask


@pytest.mark.parametrize("with_sets", [True, False])
def test_pascal_voc(tmp_path, with_sets):
    root = tmp_path / "VOCdevkit/VOC2012"
    for n in range(4):
        save(root / f"JPEGImages/2007_00000{n}.jpg", photo(n))
        save(root / f"SegmentationClass/2007_00000{n}.png", paletted(stripes([0, 15, 255]), VOC_PALETTE))
        save(root / f"SegmentationObject/2007_00000{n}.png", paletted(stripes([1, 2]), VOC_PALETTE))
        save(root / f"Annotations/2007_00000{n}.xml", "<annotation/>")
    lists = {
        "Segmentation/train": "012",
        "Segmentation/val": "3",
        "Segmentation/trainval": "0123",
        "Main/val": "01",
    }
    for name, numbers in lists.items() if with_sets else ():
        save(root / f"ImageSets/{name}.txt", "".join(f"2007_00000{n}\n" for n in numbers))
    dataset = read(tmp_path)
    assert (
        dataset.layout == "voc" and dataset.spec.classes[15] == "person" and len(dataset.spec.classes) == 21
    )
    assert_stripes(dataset, [0, 15, -1])
    assert dataset.own_val == with_sets
    assert not with_sets or sizes(dataset) == {"train": 3, "val": 1}


def test_cvat_mask_export(tmp_path):
    save(
        tmp_path / "labelmap.txt",
        "# label:color_rgb:parts:actions\nbackground:0,0,0::\nroad sign:250,50,83::\ncar:1,2,3::\n",
    )
    save(tmp_path / "ImageSets/Segmentation/default.txt", "a\nb\n")
    for index, name in enumerate("ab"):
        save(tmp_path / f"JPEGImages/{name}.PNG", photo(index))
        save(tmp_path / f"SegmentationClass/{name}.png", stripes([(0, 0, 0), (1, 2, 3), (250, 50, 83)]))
        save(tmp_path / f"SegmentationObject/{name}.png", stripes([(0, 0, 0), (128, 0, 0)]))
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "road sign", "car") and not dataset.warnings
    assert_stripes(dataset, [0, 2, 1])


def test_cityscapes(tmp_path):
    for index, (split, ids) in enumerate([("train", [7, 26, 4]), ("val", [7, 33]), ("test", [1, 3])]):
        stem = f"{split}/ulm/ulm_00000{index}_000019"
        save(tmp_path / f"leftImg8bit/{stem}_leftImg8bit.png", photo(index))
        save(tmp_path / f"gtFine/{stem}_gtFine_labelIds.png", stripes(ids))
        save(tmp_path / f"gtFine/{stem}_gtFine_color.png", photo())
        save(tmp_path / f"gtFine/{stem}_gtFine_instanceIds.png", stripes([26001], dtype=np.uint16))
    dataset = read(tmp_path)
    assert dataset.layout == "cityscapes" and len(dataset.spec.classes) == 19
    assert sizes(dataset) == {"train": 1, "val": 1} and not said(dataset.warnings, "Left out")
    assert_stripes(dataset, [0, 13, -1])
    save(tmp_path / "label_colors.txt", "".join(f"{n} 0 0 kind_{n}\n" for n in range(34)))
    assert read(tmp_path).spec.classes[7] == "kind_7"


def test_acdc_is_read_as_cityscapes(tmp_path):
    save(tmp_path / "rgb_anon/fog/train/f_1_rgb_anon.png", photo())
    save(tmp_path / "gt/fog/train/f_1_gt_labelIds.png", stripes([7, 26, 4]))
    save(tmp_path / "gt/fog/train/f_1_gt_labelTrainIds.png", stripes([0, 13, 255]))
    assert_stripes(read(tmp_path), [0, 13, -1])


def test_voc_with_the_extra_labels(tmp_path):
    for index in (1, 2):
        save(tmp_path / f"JPEGImages/2007_00000{index}.jpg", photo(index))
        save(tmp_path / f"SegmentationClassAug/2007_00000{index}.png", stripes([0, 5]))
    save(tmp_path / "SegmentationClass/2007_000001.png", stripes([0, 7]))
    dataset = read(tmp_path)
    assert_stripes(dataset, [0, 7], 0)
    assert_stripes(dataset, [0, 5], 1)


def test_supervisely_masks(tmp_path):
    save(tmp_path / "ds/img/a.jpg", photo())
    save(tmp_path / "ds/masks_human/a.png", photo(1))
    save(tmp_path / "ds/masks_machine/a.png", stripes([(0, 0, 0), (2, 2, 2), (1, 1, 1)]))
    save(tmp_path / "obj_class_to_machine_color.json", {"cat": [1, 1, 1], "dog": [2, 2, 2]})
    save(tmp_path / "meta.json", {"classes": [{"title": "cat", "id": 5551}, {"title": "dog", "id": 5552}]})
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "cat", "dog")
    assert_stripes(dataset, [0, 2, 1])


@pytest.mark.parametrize(
    ("file", "table"),
    [
        ("config.json", {"labels": [{"name": f"x--{n}", "readable": n} for n in ("a", "b", "Unlabeled")]}),
        ("category_id.txt", "0\ta\n1\tb\n2\tvoid\n"),
        ("RUGD_annotation-colormap.txt", "0 a 0 0 9\n1 b 0 9 0\n2 void 9 0 0\n"),
    ],
)
def test_tables_of_public_sets_are_found(tmp_path, file, table):
    save(tmp_path / "images/1.png", photo())
    save(tmp_path / "labels/1.png", stripes([0, 1, 2]))
    save(tmp_path / file, table)
    assert read(tmp_path).spec.classes == ("a", "b")


def test_roboflow_masks(tmp_path):
    for index, split in enumerate(("train", "valid", "test")):
        stem = f"{split}/frame_jpg.rf.{index:032x}"
        save(tmp_path / f"{stem}.jpg", photo(index))
        save(tmp_path / f"{stem}_mask.png", stripes([0, 2]))
        save(tmp_path / f"{split}/_classes.csv", "Pixel Value, Class\n0, background\n1, door\n2, wall")
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "door", "wall") and len(dataset.splits) == 3
    save(tmp_path / "test/_classes.csv", "Pixel Value, Class\n0, background\n1, wall\n2, door")
    assert "test/_classes.csv calls the label 1 wall" in refusal(tmp_path)


def coco(names, objects, categories=((90, "cat"), (7, "sofa"))):
    return {
        "images": [{"id": i, "file_name": name, "height": H, "width": W} for i, name in enumerate(names)],
        "annotations": [
            {"image_id": 0, "category_id": category, "segmentation": shape, "bbox": [4, 4, 24, 16]}
            for category, shape in objects
        ],
        "categories": [{"id": number, "name": name} for number, name in categories],
    }


def as_runs(covered, compressed):
    if compressed:
        return {
            "size": [H, W],
            "counts": coco_mask.encode(np.asfortranarray(covered, np.uint8))["counts"].decode(),
        }
    edges = np.flatnonzero(np.diff(covered.T.ravel())) + 1
    return {"size": [H, W], "counts": np.diff([0, *edges, H * W]).tolist()}


@pytest.mark.parametrize("sofa", [[BIG], as_runs(nested() > 0, False), as_runs(nested() > 0, True), []])
def test_coco_keeps_a_small_object_inside_a_large_one(tmp_path, sofa):
    save(tmp_path / "annotations/instances.json", coco(["a.jpg", "b.jpg"], [(90, [SMALL]), (7, sofa)]))
    save(tmp_path / "images/day/a.jpg", photo(0))
    save(tmp_path / "images/night/b.jpg", photo(1))
    dataset = read(tmp_path)
    assert dataset.layout == "coco" and dataset.spec.classes == ("background", "sofa", "cat")
    np.testing.assert_array_equal(mask_of(dataset), nested())
    assert not mask_of(dataset, 1).any()
    assert said(dataset.guesses, "bounding box") == (not sofa)


def test_roboflow_coco_uses_one_table_though_the_ids_differ(tmp_path):
    for index, (split, cat, sofa) in enumerate([("train", 2, 1), ("valid", 1, 2)]):
        document = coco(
            ["a.jpg"], [(cat, [SMALL]), (sofa, [BIG])], [(0, "project"), (cat, "cat"), (sofa, "sofa")]
        )
        for category in document["categories"]:
            category["supercategory"] = "project" if category["id"] else "none"
        save(tmp_path / split / "_annotations.coco.json", document)
        save(tmp_path / split / "a.jpg", photo(index))
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "sofa", "cat") and dataset.splits["val"].names == [
        "valid/a.jpg"
    ]
    np.testing.assert_array_equal(mask_of(dataset, 1), nested())


def test_a_bare_name_must_be_unique(tmp_path):
    save(tmp_path / "labels.json", coco(["a.jpg"], [(7, [BIG])]))
    save(tmp_path / "day/a.jpg", photo(0))
    save(tmp_path / "night/a.jpg", photo(1))
    assert "could be day/a.jpg or night/a.jpg" in refusal(tmp_path)
    assert read(tmp_path, images="night").everything.names == ["night/a.jpg"]


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_annotation_paths_stay_inside_unless_allowed(tmp_path, how):
    outside, root = save(tmp_path / "other/a.png", photo()), tmp_path / "data"
    name = {"relative": "../other/a.png", "absolute": str(outside), "link": "a.png"}[how]
    save(root / "coco.json", coco([name], [(7, [BIG])]))
    if how == "link":
        (root / "a.png").symlink_to(outside)
    assert "data.allow_outside=true" in refusal(root)
    assert len(read(root, allow_outside=True).everything) == 1


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ([[0, 0, 1e12, 0, 5, 5]], "far outside"),
        ([[0, 0, 5, "x", 5, 5]], "malformed"),
        ({"size": [H, W], "counts": [5, 10**9]}, "do not add up"),
        ({"size": [H, W], "counts": "oooooooooo"}, "damaged"),
        ({"size": [10**6, 10**6], "counts": "0"}, "but the image is 32×24"),
        ({"size": [H, W]}, "'counts' is missing"),
    ],
)
def test_damaged_coco_objects_are_named(tmp_path, shape, words):
    save(tmp_path / "coco.json", coco(["a.png"], [(7, shape)]))
    save(tmp_path / "a.png", photo())
    message = refusal(tmp_path)
    assert words in message and "coco.json, image a.png" in message


def test_limits_on_annotation_files(tmp_path):
    save(tmp_path / "a.png", photo())
    save(tmp_path / "coco.json", '{"images": ' + "[" * 100_000)
    assert "coco.json: not valid JSON" in refusal(tmp_path)
    with (tmp_path / "coco.json").open("ab") as file:
        file.truncate(textfiles.MAX_ANNOTATION_BYTES + 1)
    assert "past the limit of 2,048 MiB" in refusal(tmp_path)


def labelme(shapes, **fields):
    listed = [{"label": label, "shape_type": kind, "points": points} for label, kind, points in shapes]
    return {
        "version": "5",
        "shapes": listed,
        "imagePath": "stale.jpg",
        "imageHeight": H,
        "imageWidth": W,
        **fields,
    }


CAT = ("cat", "rectangle", [[13, 11], [10, 8]])
SOFA = ("sofa", "polygon", [[4, 4], [27, 4], [27, 19], [4, 19]])


def test_labelme_numbers_its_classes_once_for_all_files(tmp_path):
    encoded = io.BytesIO()
    Image.fromarray(photo(2)).save(encoded, "PNG")
    save(tmp_path / "a.json", labelme([CAT, SOFA]))
    save(
        tmp_path / "notes/b.json",
        labelme([SOFA, ("__ignore__", "circle", [[9, 9], [9, 11]])], imagePath="..\\b.jpg"),
    )
    save(tmp_path / "c.json", labelme([CAT], imageData=base64.b64encode(encoded.getvalue()).decode()))
    save(tmp_path / "a.jpg", photo(0))
    save(tmp_path / "b.jpg", photo(1))
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "cat", "sofa")
    np.testing.assert_array_equal(mask_of(dataset), nested(big=2, small=1))
    assert mask_of(dataset, 1)[9, 9] == -1 and mask_of(dataset, 1)[15, 20] == 2
    np.testing.assert_array_equal(dataset.everything.load(2)[0].permute(1, 2, 0), photo(2))
    assert read(tmp_path, remap="cat:sofa").spec.classes == ("background", "sofa")
    assert "holds the label sofa" in refusal(tmp_path, classes=["cat"])


def test_labelme_names_every_broken_file(tmp_path):
    for index, document in enumerate([labelme([CAT]), '{"shapes": [', "", labelme([CAT], imageWidth=64)]):
        save(tmp_path / f"{index}.json", document)
        save(tmp_path / f"{index}.png", photo(index))
    message = refusal(tmp_path)
    assert (
        "1.json: not valid JSON" in message and "2.json" in message and "3.json: drawn on a 64×24" in message
    )


def test_cvat_xml(tmp_path):
    save(tmp_path / "images/a.png", photo())
    save(
        tmp_path / "annotations.xml",
        f"""<?xml version="1.0" encoding="utf-8"?><annotations><meta><job><labels>
        <label><name>sofa</name><color>#102030</color></label><label><name>cat</name></label></labels></job></meta>
        <image name="a.png" width="{W}" height="{H}">
        <mask label="cat" rle="0, 16" left="10" top="8" width="4" height="4"/>
        <box label="sofa" xtl="4" ytl="4" xbr="16" ybr="20"/>
        <polygon label="sofa" points="16,4;28,4;28,20;16,20"/></image></annotations>""",
    )
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "sofa", "cat") and dataset.spec.colors[1] == (16, 32, 48)
    np.testing.assert_array_equal(mask_of(dataset), nested())


def yolo_line(category, outline):
    """For a rectangle. YOLO names the pixels of an outline, not their corners."""
    pixels = np.reshape(outline, (-1, 2)) - [(0, 0), (1, 0), (1, 1), (0, 1)]
    return f"{category} " + " ".join(f"{value:.6f}" for value in (pixels / (W, H)).ravel())


@pytest.mark.parametrize(
    ("image", "label", "settings"),
    [
        (
            "images/{}",
            "labels/{}",
            "path: ../sets/x\ntrain: images/first\nval: images/second\nnames:\n  0: sofa\n  1: no",
        ),
        (
            "{}/images",
            "{}/labels",
            "train: ../first/images\nval: ../second/images\nnc: 2\nnames: ['sofa', no]",
        ),
    ],
)
def test_yolo(tmp_path, image, label, settings):
    save(tmp_path / "data.yaml", settings)
    for index, (split, text) in enumerate(
        [("first", f"{yolo_line(1, SMALL)}\r\n{yolo_line(0, BIG)}"), ("second", "")]
    ):
        save(tmp_path / image.format(split) / "a.jpg", photo(index))
        save(tmp_path / label.format(split) / "a.txt", text)
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "sofa", "no") and dataset.own_val
    np.testing.assert_array_equal(mask_of(dataset), nested())
    assert not mask_of(dataset, 1).any()
    save(tmp_path / label.format("second") / "a.txt", "\n" + yolo_line(5, BIG))
    assert "a.txt, line 2: malformed (class 5" in refusal(tmp_path)


def test_yolo_without_names_and_with_boxes_only(tmp_path):
    save(tmp_path / "a.jpg", photo())
    save(tmp_path / "a.txt", f"{yolo_line(10, SMALL)}\n{yolo_line(2, BIG)}")
    assert read(tmp_path).spec.classes == ("background", "class 2", "class 10")
    save(tmp_path / "a.txt", yolo_line(0, BIG))
    assert read(tmp_path, classes=["sofa"]).spec.classes == ("background", "sofa")
    save(tmp_path / "a.txt", "0 0.5 0.5 0.2 0.2")
    assert "boxes but no outlines" in refusal(tmp_path)
