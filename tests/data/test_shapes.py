"""What annotation files state, and the formats of labelling tools."""

import itertools

import numpy as np
import pyproj
import pytest

from tests.data.helpers import (
    H,
    W,
    block,
    mask_of,
    photo,
    pixels_of,
    read,
    refusal,
    said,
    save,
    sizes,
    write_photos,
)
from tests.data.test_formats import BIG, coco, labelme, yolo_line

SQUARE = [[2, 2], [12, 2], [12, 12], [2, 12]]
POINTS = 'points="2,2;12,2;12,12;2,12"'


def cvat(root, body):
    save(root / "annotations.xml", f"<annotations>{body}</annotations>")
    return root


def cvat_image(root, shapes):
    return cvat(write_photos(root, 1), f'<image name="p0.png">{shapes}</image>')


def test_cvat_z_order_wins_over_area(tmp_path):
    shapes = f'<polygon label="fruit" {POINTS} z_order="0"/>'
    shapes += '<polygon label="leaf" points="7,0;27,0;27,12;7,12" z_order="1"/>'
    assert pixels_of(read(cvat_image(tmp_path, shapes))) == {"background": 478, "fruit": 50, "leaf": 240}


def test_cvat_subsets_with_the_same_names(tmp_path):
    save(tmp_path / "images/Train/a.png", photo(0))
    save(tmp_path / "images/Validation/a.png", photo(1))
    body = f'<image name="a.png" subset="Train"><polygon label="cat" {POINTS}/></image>'
    body += '<image name="a.png" subset="Validation"/>'
    dataset = read(cvat(tmp_path, body))
    assert dataset.splits["val"].names == ["images/Validation/a.png"]
    assert dataset.everything.class_pixels[:, 1].tolist() == [100, 0]


def test_cvat_video(tmp_path):
    for n in range(3):
        save(tmp_path / f"images/frame_{n:06}.PNG", photo(n))
    shapes = "".join(f'<polygon frame="{n}" outside="{n}" {POINTS}/>' for n in range(2))
    dataset = read(
        cvat(tmp_path, f'<meta><task><size>3</size></task></meta><track label="fish">{shapes}</track>')
    )
    assert dataset.everything.class_pixels[:, 1].tolist() == [100, 0, 0]


def test_cvat_boxes_alone_are_refused(tmp_path):
    assert "boxes but no outlines" in refusal(
        cvat_image(tmp_path, '<box label="a" xtl="2" ytl="2" xbr="9" ybr="9"/>')
    )


def test_lines_are_drawn_at_a_stated_width(tmp_path):
    dataset = read(cvat_image(tmp_path, '<polyline label="crack" points="4,10;23,10"/>'))
    assert pixels_of(dataset)["crack"] == 60 and said(dataset.guesses, "3 pixels wide", "data.line_width")
    wide = read(tmp_path, line_width=5)
    assert pixels_of(wide)["crack"] == 100 == pixels_of(read(tmp_path, wide.spec))["crack"]


def test_slivers_between_neighbours(tmp_path):
    shapes = (
        '<polygon label="a" points="0,0;15,0;15,24;0,24"/><polygon label="b" points="16,0;32,0;32,24;16,24"/>'
    )
    assert "data.ignore=background" in refusal(cvat_image(tmp_path, shapes))
    assert pixels_of(read(tmp_path, ignore="background")) == {"a": 360, "b": 384, None: 24}


def one_coco(root, *shapes, names=("images/p0.png",)):
    save(root / "coco.json", coco(names, [(7, shape) for shape in shapes], [(7, "sofa")]))
    return write_photos(root, len(names))


def test_thin_objects_are_kept_and_counted(tmp_path):
    dataset = read(one_coco(tmp_path, [[4, 16, 13, 16, 23, 16, 13, 16]], [[4, 20]], [[10, 20, 11, 20]]))
    assert pixels_of(dataset)["sofa"] == 23 and said(dataset.guesses, "too thin", "3 objects")


def test_outlines_outside_their_image(tmp_path):
    assert said([refusal(one_coco(tmp_path, [[2 * n for n in BIG]]))], "far outside", "1 object")
    few = read(one_coco(tmp_path, [[2 * n for n in BIG]], *[[BIG]] * 4))
    assert said(few.guesses, "cut at its edge", "1 object")


def test_a_polygon_of_50000_vertices(tmp_path):
    corners = np.array([*SQUARE, SQUARE[0]])
    outline = np.concatenate([np.linspace(a, b, 12_500) for a, b in itertools.pairwise(corners)])
    np.testing.assert_array_equal(mask_of(read(one_coco(tmp_path, [outline.ravel().tolist()]))), block())
    assert "past the limit of 2,000,000" in refusal(one_coco(tmp_path, [[0, 0, 900, 9] * 25_000]))


def test_images_that_nobody_labelled_yet(tmp_path):
    one_coco(tmp_path, [BIG], names=[f"images/p{n}.png" for n in range(3)])
    assert said([refusal(tmp_path)], "2 of 3 images", "data.empty=skip")
    assert read(tmp_path, empty="skip").everything.names == ["images/p0.png"]


@pytest.mark.parametrize(
    "name", ["images/0a1b2c3d-p0.png", "C:\\Users\\me\\p0.png", "D:p0.png", "file:///C:/my%20set/p%30.png"]
)
def test_names_as_tools_write_them(tmp_path, name):
    assert read(one_coco(tmp_path, [BIG], names=[name])).everything.names == ["images/p0.png"]


def test_two_files_that_agree_are_one(tmp_path):
    save(tmp_path / "copy.json", (one_coco(tmp_path, [BIG]) / "coco.json").read_text())
    assert pixels_of(read(tmp_path))["sofa"] == 384
    one_coco(tmp_path, [np.ravel(SQUARE).tolist()])
    assert "labels it otherwise" in refusal(tmp_path)
    assert pixels_of(read(tmp_path, masks="coco.json"))["sofa"] == 100


PART = ("part", "polygon", [[2, 2], [11, 2], [11, 11], [2, 11]])
ERASER = ("_background_", "polygon", [[7, 0], [27, 0], [27, 14], [7, 14]])


@pytest.mark.parametrize(("shapes", "left"), [([PART, ERASER], 50), ([ERASER, PART], 100)])
def test_labelme_background_erases_what_came_before(tmp_path, shapes, left):
    save(write_photos(tmp_path, 1) / "images/p0.json", labelme(shapes))
    assert pixels_of(read(tmp_path))["part"] == left


@pytest.mark.parametrize(("masks", "value", "classes"), [(3, 1, ["background", "part"]), (1, 255, "auto")])
def test_labelme_files_among_masks(tmp_path, masks, value, classes):
    for n in range(4):
        save(
            *(
                (tmp_path / f"masks/p{n}.png", block(value=value))
                if n < masks
                else (tmp_path / f"images/p{n}.json", labelme([PART]))
            )
        )
    dataset = read(write_photos(tmp_path, 4), classes=classes)
    assert dataset.everything.class_pixels.tolist() == [[668, 100]] * 4
    assert read(tmp_path, dataset.spec, classes=classes).fingerprint == dataset.fingerprint


def test_labels_that_are_passed_over_are_named(tmp_path):
    save(tmp_path / "masks/p0.png", block(side=5))
    save(write_photos(tmp_path, 1) / "images/p0.json", labelme([PART]))
    assert said([refusal(tmp_path)], "1 LabelMe JSON file", "data.layout=labelme", "data.layout=folders")
    assert pixels_of(read(tmp_path, layout="labelme"))["part"] == 100
    corners = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in SQUARE)
    save(tmp_path / "p0.xml", f"<annotation><object><polygon>{corners}</polygon></object></annotation>")
    assert said([refusal(tmp_path)], "LabelMe 3 XML file, such as p0.xml", "data.layout=folders")
    assert pixels_of(read(tmp_path, layout="folders"))["foreground"] == 25


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("ann/p0.png.json", {"objects": [{"classTitle": "cat"}]}, "1 Supervisely JSON file"),
        ("p0.json", {"info": {"description": "ISAT"}, "objects": []}, "1 ISAT JSON file"),
        ("min.json", [{"image": "p0.png", "label": [{"polygonlabels": ["a"]}]}], "JSON-MIN"),
        ("export.zip", "PK", "Unpack it"),
        ("gt/other.mat", "", "1 MATLAB file"),
        ("gt/p0.nii.gz", "", "NIfTI"),
        ("masks/task-1-annotation-1-by-1-tag-tree-0.png", block(), "JSON export links the two"),
    ],
)
def test_a_refusal_says_what_is_there(tmp_path, file, content, words):
    save(tmp_path / file, content)
    assert words in refusal(write_photos(tmp_path))


def yolo(root, settings, labelled=4):
    save(root / "data.yaml", f"names: [sofa]\n{settings}")
    for n in range(labelled):
        save(root / f"labels/p{n}.txt", yolo_line(0, BIG))
    return write_photos(root, 4)


def test_yolo_lists_give_the_splits_and_no_file_means_background(tmp_path):
    save(tmp_path / "a.txt", "./images/p0.png\n./images/p3.png")
    save(tmp_path / "b.txt", "./images/p1.png\n./images/p2.png")
    dataset = read(yolo(tmp_path, "train: a.txt\nval: C:\\sets\\x\\b.txt", labelled=2))
    assert dataset.splits["val"].names == ["images/p1.png", "images/p2.png"]
    assert dataset.everything.class_pixels[:, 1].tolist() == [384, 384, 0, 0]
    assert sizes(read(tmp_path, empty="skip")) == {"train": 1, "val": 1}
    assert "images/p1.png" not in read(tmp_path, exclude="labels/p1.txt").everything.names


@pytest.mark.parametrize(("settings", "flag"), [("kpt_shape: [2, 3]", 1), ("", 2)])
def test_yolo_poses_are_refused(tmp_path, settings, flag):
    save(yolo(tmp_path, settings, 0) / "labels/p0.txt", f"0 0.5 0.5 0.6 0.7 0.3 0.3 {flag} 0.7 0.3 1")
    assert "pose labels" in refusal(tmp_path)


def test_ultralytics_masks_with_a_label_mapping(tmp_path):
    for n, folder in enumerate(("first", "second")):
        save(tmp_path / f"images/{folder}/a.png", photo(n))
        save(tmp_path / f"answers/{folder}/a.png", block() + block(20, 2, 5, 2))
    save(
        tmp_path / "data.yaml",
        "train: images/first\nval: images/second\nmasks_dir: answers\nnames: {0: wall, 1: sky}\n"
        "label_mapping: {0: ignore_label, 1: 0, 2: 1}",
    )
    dataset = read(tmp_path)
    assert pixels_of(dataset) == {"wall": 200, "sky": 50, None: 1286}
    assert dataset.splits["val"].names == ["images/second/a.png"]


def brush(covered):
    """Repeated runs, after one literal run of two values."""
    values = np.repeat(covered.ravel() * 255, 4).tolist()
    bits = f"{len(values):032b}{7:05b}" + "".join(f"{size - 1:04b}" for size in (3, 4, 8, 16))
    bits += f"000001{values[0]:08b}{values[1]:08b}"
    bits += "".join(
        f"111{len(list(run)) - 1:016b}{value:08b}" for value, run in itertools.groupby(values[2:])
    )
    return np.packbits([int(bit) for bit in bits]).tolist()


def region(kind, **value):
    return {"type": kind, "id": kind[0], "original_width": W, "original_height": H, "value": value}


PERCENT = (np.array(SQUARE) * 100 / (W, H)).tolist()
POLYGON = region("polygonlabels", points=PERCENT, polygonlabels=["cat"])


@pytest.mark.parametrize(
    "results",
    [
        [POLYGON, region("choices", choices=["sunny"])],
        [region("brushlabels", format="rle", rle=brush(block()), brushlabels=["cat"])],
        [region("polygon", points=PERCENT), region("labels", points=PERCENT, labels=["cat"]) | {"id": "p"}],
        [
            region(
                "rectanglelabels",
                x=1200 / W,
                y=200 / H,
                width=1000 / W,
                height=1000 / H,
                rotation=90,
                rectanglelabels=["cat"],
            ),
            region("ellipselabels", x=700 / W, y=700 / H, radiusX=5, radiusY=5, ellipselabels=["cat"]),
        ],
    ],
)
def test_label_studio(tmp_path, results):
    tasks = [
        {
            "data": {"img": "/data/upload/1/0a1b2c3d-p0.png"},
            "annotations": [{"result": []}, {"result": results}],
        },
        {
            "data": {"img": "/data/local-files/?d=images/p1.png"},
            "annotations": [{"result": [], "was_cancelled": True}],
        },
    ]
    save(write_photos(tmp_path) / "project.json", tasks)
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "cat") and dataset.everything.names == ["images/p0.png"]
    np.testing.assert_array_equal(mask_of(dataset), block())
    assert said(dataset.guesses, "several annotations") and said(dataset.warnings, "Left out", "p1.png")


def test_a_damaged_brush_is_named(tmp_path):
    result = region("brushlabels", rle=brush(block())[:20], brushlabels=["cat"])
    save(
        write_photos(tmp_path, 1) / "a.json",
        [{"data": {"image": "p0.png"}, "annotations": [{"result": [result]}]}],
    )
    assert "a.json, image p0.png: malformed (a brush stroke is cut short" in refusal(tmp_path)


@pytest.mark.parametrize("form", ["version 1", "version 2", "project"])
def test_via(tmp_path, form):
    x, y = np.transpose(SQUARE).tolist()
    shapes = {
        "cat": {"name": "polygon", "all_points_x": x, "all_points_y": y},
        "dog": {"name": "rect", "x": 20, "y": 2, "width": 5, "height": 5},
    }
    regions = [
        {"shape_attributes": s, "region_attributes": {"note": "", "pet": {name: True}}}
        for name, s in shapes.items()
    ]
    document = {
        "p0.png9": {
            "filename": "p0.png",
            "regions": dict(enumerate(regions)) if form == "version 1" else regions,
        }
    }
    save(
        write_photos(tmp_path, 1) / "via.json",
        {"_via_img_metadata": document} if form == "project" else document,
    )
    assert said([refusal(tmp_path)], "data.class_from=pet", "data.class_from=none")
    assert pixels_of(read(tmp_path, class_from="none")) == {"background": 643, "object": 125}
    assert pixels_of(read(tmp_path, class_from="pet")) == {"background": 643, "cat": 100, "dog": 25}
    assert "note, pet" in refusal(tmp_path, class_from="pets")


RINGS = np.array([[*SQUARE, SQUARE[0]], [[4, 4], [6, 4], [6, 6], [4, 6], [4, 4]]], float)
WITH_HOLE = block() - block(4, 4, 2)


def feature(rings, **properties):
    return {
        "type": "Feature",
        "geometry": {"type": "MultiPolygon", "coordinates": [rings.tolist()]},
        "properties": properties,
    }


def test_geojson_in_pixels(tmp_path):
    save(
        write_photos(tmp_path, 1) / "p0.geojson",
        [feature(RINGS, classification={"name": "Tumor", "color": [1, 2, 3]})],
    )
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "Tumor")
    np.testing.assert_array_equal(mask_of(dataset), WITH_HOLE)


@pytest.mark.parametrize("system", ["stated", "unstated", "degrees", "world file"])
def test_geojson_is_laid_over_tiles_by_their_place(tmp_path, system):
    for n in range(2):
        left = 500_000.0 + n * W / 2
        keys = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633)
        tags = [
            (33550, "d", 3, (0.5, 0.5, 0)),
            (33922, "d", 6, (0, 0, 0, left, 4e6, 0)),
            (34735, "H", 12, keys),
        ]
        save(tmp_path / f"t{n}.tif", photo(n), extratags=tags * (system != "world file"))
        if system == "world file":
            save(tmp_path / f"t{n}.tfw", f"0.5\n0\n0\n-0.5\n{left + 0.25}\n{4e6 - 0.25}\n")
    rings = (RINGS + np.array([W, 0])) * (0.5, -0.5) + (500_000, 4e6)
    if system == "degrees":
        rings = np.stack(
            pyproj.Transformer.from_crs(32633, 4326, always_xy=True).transform(rings[..., 0], rings[..., 1]),
            2,
        )
    crs = {"crs": {"properties": {"name": "urn:ogc:def:crs:EPSG::32633"}}} if system == "stated" else {}
    save(tmp_path / "buildings.geojson", {"type": "FeatureCollection", **crs, "features": [feature(rings)]})
    dataset = read(tmp_path)
    assert not mask_of(dataset, 0).any()
    np.testing.assert_array_equal(mask_of(dataset, 1), WITH_HOLE)


def test_map_coordinates_need_a_georeferenced_image(tmp_path):
    save(write_photos(tmp_path, 1) / "p0.geojson", feature(RINGS / 1e5 + 15))
    assert "has no GeoTIFF tags or world file" in refusal(tmp_path)


def as_runs(flat):
    edges = np.flatnonzero(np.diff(flat, prepend=0, append=0)).reshape(-1, 2)
    return " ".join(f"{start + 1} {end - start}" for start, end in edges)


@pytest.mark.parametrize(
    "text",
    [
        "ImageId,ClassId,EncodedPixels\np0.png,3,{}\np1.png,3,",
        "Image_Label;EncodedPixels\r\np0.png_3;{}\r\np1.png_3;-1\r\n",
    ],
)
def test_run_lengths_in_csv(tmp_path, text):
    mask = block(5, 2)
    save(write_photos(tmp_path) / "train.csv", text.format(as_runs(mask.T.ravel())))
    save(tmp_path / "sample_submission.csv", text.format("1 1"))
    dataset = read(tmp_path)
    assert pixels_of(dataset) == {"background": 1436, "class 3": 100} and not said(
        dataset.guesses, "only if they follow"
    )
    np.testing.assert_array_equal(mask_of(dataset), mask)
    save(tmp_path / "train.csv", text.format(as_runs(mask.ravel())))
    assert "data.run_order=rows" in refusal(tmp_path)
    np.testing.assert_array_equal(mask_of(read(tmp_path, run_order="rows")), mask)
    for runs, words in (("5 2 9", "train.csv, line 2"), ("760 20", "outside the image")):
        save(tmp_path / "train.csv", text.format(runs))
        assert words in refusal(tmp_path)


def test_a_column_of_runs_under_an_unusual_heading_names_the_classes(tmp_path):
    save(write_photos(tmp_path, 1) / "train.csv", "image,pet,rle\np0.png,cat,1 5\np0.png,dog,25 3")
    assert "data.class_from=pet" in refusal(tmp_path)
    assert pixels_of(read(tmp_path, class_from="pet")) == {"background": 760, "cat": 5, "dog": 3}


def test_label_studio_names_the_regions_that_it_passes_over(tmp_path):
    wand = region("magicwand", format="rle", rle=brush(block(20, 2, 5)))
    results = [POLYGON, region("choices", choices=["young"]) | {"id": "p"}, wand, region("cuboidlabels")]
    tasks = [{"data": {"image": "p0.png"}, "annotations": [{"result": results}]}]
    dataset = read(save(write_photos(tmp_path, 1) / "a.json", tasks).parent)
    assert pixels_of(dataset) == {"background": 643, "cat": 100, "object": 25}
    assert said(dataset.guesses, "`cuboidlabels` are left out") and said(dataset.guesses, "without a label")
    assert not said(dataset.guesses, "choices")


def test_world_files_in_capitals_and_damaged(tmp_path):
    save(write_photos(tmp_path, 1) / "p0.geojson", feature(RINGS * (1, -1) + (500_000, 4e6)))
    save(tmp_path / "images/p0.PGW", "1\n0\n0\n-1\n500000.5\n3999999.5")
    np.testing.assert_array_equal(mask_of(read(tmp_path)), WITH_HOLE)
    save(tmp_path / "images/p0.PGW", "1\n0")
    assert "p0.PGW: not a world file" in refusal(tmp_path).replace(".pgw", ".PGW")


def test_yolo_lists_in_another_letter_case(tmp_path):
    save(tmp_path / "a.txt", "images/p0.png\nimages/p3.png")
    save(tmp_path / "B.TXT", "images/p1.png\nimages/p2.png")
    assert sizes(read(yolo(tmp_path, "train: a.txt\nval: b.txt"))) == {"train": 2, "val": 2}


@pytest.mark.parametrize("file", ["{}.geojson", "labels/{}/p0.geojson"])
def test_a_geojson_layer_for_each_class(tmp_path, file):
    save(tmp_path / file.format("roads"), feature(RINGS, fid=1))
    save(tmp_path / file.format("buildings"), feature(RINGS[:1] + 11, fid=1))
    dataset = read(write_photos(tmp_path, 1))
    assert pixels_of(dataset) == {"background": 572, "buildings": 100, "roads": 96}
    assert said(dataset.guesses, "data.remap=foreground") and not said(dataset.warnings, "one class")
    assert pixels_of(read(tmp_path, remap="foreground")) == {"background": 572, "foreground": 196}


def test_runs_of_an_image_that_was_resized_since(tmp_path):
    text = "id,img_height,img_width,rle\np0,{},{},1 5"
    save(write_photos(tmp_path, 1) / "train.csv", text.format(2 * H, 2 * W))
    assert "drawn on a 64×48 image" in refusal(tmp_path)
    save(tmp_path / "train.csv", text.format(H, W))
    assert pixels_of(read(tmp_path))["object"] == 5 and not said(read(tmp_path).warnings, "one class")
