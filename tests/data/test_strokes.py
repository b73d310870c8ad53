"""Partial labels: what nobody drew is unknown."""

import numpy as np
import pytest

from segcli import models
from segcli.config import compose
from segcli.config.data import DataConfig
from segcli.data import Painted, read_mask
from segcli.errors import UserError
from segcli.training.sampling.batches import Batches
from tests.conftest import TINY
from tests.data.helpers import (
    H,
    W,
    assert_stripes,
    block,
    mask_of,
    paletted,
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
from tests.data.test_doubts import answers

STROKES = block(side=3) + block(20, 2, 2, 2)
REST = H * W - 13
RED, BLUE, BLACK = (200, 0, 0), (0, 0, 200), (0, 0, 0)


def colored(*colors):
    return np.array(colors, np.uint8)[STROKES]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (STROKES, {"1": 9, "2": 4}),
        (STROKES * 127 + (STROKES == 2), {"127": 9, "255": 4}),
        (paletted(STROKES, [BLACK, RED, BLUE]), {"1": 9, "2": 4}),
        (paletted((STROKES + 2) % 3, [RED, BLUE, BLACK]), {"background": 9, "foreground": 4}),
        (colored(BLACK, BLUE, RED), {"#0000c8": 9, "#c80000": 4}),
        (colored((255, 255, 255, 0), (*BLUE, 255), (*RED, 90)), {"#0000c8": 9, "#c80000": 4}),
        (colored((*BLACK, 0), (*BLACK, 255), (*RED, 255)), {"background": 9, "foreground": 4}),
    ],
)
def test_every_kind_of_mask(tmp_path, mask, expected):
    dataset = read(write_pairs(tmp_path, [mask]), partial=True)
    assert pixels_of(dataset) == expected | {None: REST}
    np.testing.assert_array_equal(
        read_mask(tmp_path / "masks/000.png", dataset.spec), STROKES.astype(int) - 1
    )


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("cat\ndog", {"cat": 9, "dog": 4}),
        ("background\ncat", {"background": 9, "cat": 4}),
        ("cat\ndog\nfox", {"cat": 9, "dog": 4, "fox": 0}),
        ("unlabelled\ncat\ndog", {"cat": 9, "dog": 4}),
        ("0,background\n1,cat\n2,dog", {"cat": 9, "dog": 4}),
    ],
)
def test_class_tables(tmp_path, table, expected):
    save(tmp_path / "classes.txt", table)
    assert pixels_of(read(write_pairs(tmp_path, [STROKES]), partial=True)) == expected | {None: REST}


def test_a_list_that_may_count_from_0_or_1(tmp_path):
    save(tmp_path / "classes.txt", "background\ncat\ndog")
    first, second = answers(write_pairs(tmp_path, [STROKES]), "data.partial=true")
    assert pixels_of(first) == {"background": 9, "cat": 4, "dog": 0, None: REST}
    assert pixels_of(second) == {"cat": 9, "dog": 4, None: REST}


def labelme_strokes(root):
    shapes = [
        {"label": "dog", "shape_type": "linestrip", "points": [[2, 4], [11, 4]]},
        {"label": "cat", "shape_type": "point", "points": [[20, 15]]},
    ]
    save(root / "images/p0.json", {"shapes": shapes, "imagePath": "p0.png"})


def cvat_strokes(root):
    shapes = '<polyline label="dog" points="2,4;11,4"/><points label="cat" points="20,15"/>'
    labels = "".join(f"<label><name>{name}</name></label>" for name in ("background", "cat", "dog"))
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    save(root / "annotations.xml", f'<annotations>{meta}<image name="p0.png">{shapes}</image></annotations>')


def via_strokes(root):
    shapes = {
        "dog": {"name": "polyline", "all_points_x": [2, 11], "all_points_y": [4, 4]},
        "cat": {"name": "point", "cx": 20, "cy": 15},
    }
    regions = [
        {"shape_attributes": shape, "region_attributes": {"class": name}} for name, shape in shapes.items()
    ]
    save(root / "via.json", {"p0": {"filename": "p0.png", "regions": regions}})


def geojson_strokes(root):
    shapes = {"dog": ("LineString", [[2, 4], [11, 4]]), "cat": ("MultiPoint", [[20, 15]])}
    features = [
        {"type": "Feature", "geometry": {"type": kind, "coordinates": points}, "properties": {"class": name}}
        for name, (kind, points) in shapes.items()
    ]
    save(root / "images/p0.geojson", {"type": "FeatureCollection", "features": features})


@pytest.mark.parametrize("write", [labelme_strokes, cvat_strokes, via_strokes, geojson_strokes])
def test_lines_and_points(tmp_path, write):
    write(write_photos(tmp_path, 1))
    assert said([refusal(tmp_path)], "lines or points", "data.partial=true")
    dataset = read(tmp_path, partial=True, line_width=3)
    dot = 97 if write is labelme_strokes else 9
    assert pixels_of(dataset) == {"cat": dot, "dog": 30, None: H * W - 30 - dot}
    assert not said(dataset.warnings, "left out")


def test_label_studio_points(tmp_path):
    points = [
        {"type": "keypointlabels", "value": {"x": x, "y": 50, "keypointlabels": [name]}}
        for name, x in (("cat", 25), ("background", 0))
    ]
    save(tmp_path / "export.json", [{"data": {"image": "p0.png"}, "annotations": [{"result": points}]}])
    dataset = read(write_photos(tmp_path, 1), partial=True)
    assert list(pixels_of(dataset).items()) == [("background", 6), ("cat", 9), (None, H * W - 15)]


def test_images_without_a_stroke_are_skipped(tmp_path):
    dataset = read(write_pairs(tmp_path, [STROKES, block(value=0), STROKES]), partial=True)
    assert len(dataset.everything) == 2 and said(dataset.guesses, "no stroke", "001.png")


def test_every_crop_holds_a_stroke(tmp_path):
    split = read(write_pairs(tmp_path, [np.pad(STROKES, 100)]), partial=True).splits["train"]
    config = compose(["augment.rare_classes=0", "train.batch_size=50", "augment.scale=false"])
    batch = Batches(split, split.spec, config, (16, 16), models.build("mini", 2, widths=[4]).geometry)[0]
    assert (batch.target >= 0).flatten(1).any(1).all()


def test_two_rounds_on_the_command_line(tmp_path, cli):
    data, first, second = (
        write_pairs(tmp_path / "data", [STROKES] * 6),
        tmp_path / "first",
        tmp_path / "second",
    )
    settings = "--data", data, "data.partial=true", *TINY, "train.max_steps=2"
    assert cli("train", *settings, "--out", first).code == 0
    assert "drawn pixels only" in (first / "report.html").read_text(encoding="utf-8")
    assert "drawn pixels only" in cli("eval", first).out
    assert "do not outline objects" in cli("eval", first, "--objects").err
    before = cli("eval", first, "--json").json()
    assert before["partial"] and before["boundary_f1"] is None
    assert np.sum(before["confusion"]) == 13 * before["images"]

    write_pairs(data, [STROKES] * 30)
    assert cli("train", *settings, "--out", second, "--init", first).code == 0
    assert (
        cli("eval", second, "--json").json()["images"]
        == before["images"]
        < len(read(data, partial=True).splits["val"])
    )
    assert cli("train", "--resume", "--out", second, "train.max_steps=3").code == 0

    full = write_pairs(tmp_path / "full", [stripes([0, 1])], [photo(99)])
    scores = cli("eval", second, "--data", full, "data.partial=false", "--json").json()
    assert not scores["partial"] and np.sum(scores["confusion"]) == H * W


def test_refusals(tmp_path):
    for setting in ({"unpaired": "background"}, {"threshold": 128}):
        with pytest.raises(UserError, match=r"data\.partial=true"):
            DataConfig(partial=True, **setting)
    assert "Draw on the background too" in refusal(write_pairs(tmp_path, [block(value=255)]), partial=True)
    assert "any stroke" in refusal(write_pairs(tmp_path, [block(value=0)]), partial=True)


def test_small_objects_under_a_table_are_not_taken_for_strokes(tmp_path):
    save(tmp_path / "classes.txt", "background\ncat\ndog")
    assert pixels_of(read(write_pairs(tmp_path, [STROKES]))) == {"background": REST, "cat": 9, "dog": 4}


@pytest.mark.parametrize("values", [[0, 1], [0, 255]])
@pytest.mark.parametrize("classes", ["auto", ["cat", "dog"]])
def test_a_model_of_strokes_reads_full_masks(tmp_path, values, classes):
    spec = read(write_pairs(tmp_path / "strokes", [STROKES]), partial=True, classes=classes).spec
    full = write_pairs(tmp_path / "full", [stripes(values)])
    dataset = read(full, spec, classes=classes)
    assert_stripes(dataset, [0, 1])
    assert not dataset.spec.partial


def test_full_masks_with_a_void_value_after_the_classes(tmp_path):
    spec = read(write_pairs(tmp_path / "strokes", [STROKES]), partial=True).spec
    full = write_pairs(tmp_path / "full", [stripes([0, 1, 2])])
    assert "data.ignore=2" in refusal(full, spec)
    assert_stripes(read(full, spec, ignore="2"), [0, 1, -1])
    assert_stripes(read(full, spec, ignore="0"), [-1, 0, 1])


@pytest.mark.parametrize("mask", [stripes([0, 1, 1]), block(side=3), stripes([0, 1, 2])])
def test_full_masks_that_cannot_be_strokes_need_no_setting(tmp_path, mask):
    strokes = stripes([0, *range(1, mask.max() + 2)])
    spec = read(write_pairs(tmp_path / "strokes", [strokes]), partial=True).spec
    full = read(write_pairs(tmp_path / "full", [mask]), spec, partial=True)
    np.testing.assert_array_equal(mask_of(full), mask)
    assert not full.spec.partial
    drawn = read(tmp_path / "full", spec, partial=True, ignore="0")
    np.testing.assert_array_equal(mask_of(drawn), mask.astype(int) - 1)


def test_sparse_masks_without_the_last_class_are_a_doubt(tmp_path):
    mask = STROKES
    spec = read(write_pairs(tmp_path / "strokes", [stripes([0, 1, 2, 3])]), partial=True).spec
    full, strokes = answers(write_pairs(tmp_path / "full", [mask]), "data.partial=true", spec=spec)
    np.testing.assert_array_equal(mask_of(full), mask)
    np.testing.assert_array_equal(mask_of(strokes), mask.astype(int) - 1)


def test_strokes_that_may_count_as_the_model_does_or_from_1(tmp_path):
    spec = read(write_pairs(tmp_path / "full", [stripes([0, 1, 2])]), classes=["a", "b", "c"]).spec
    own, from_1 = answers(write_pairs(tmp_path / "strokes", [STROKES]), "data.partial=true", spec=spec)
    assert [list(pixels_of(each).values()) for each in (own, from_1)] == [[0, 9, 4, REST], [9, 4, 0, REST]]


def test_painted_files_say_what_they_are(tmp_path):
    whole = Painted("", ["soil", "seed"], True, block() + 1, block(dtype=np.uint16))
    strokes = Painted("", ["soil", "seed", "leaf"], False, STROKES + (STROKES > 0), 0 * whole.objects)
    write_photos(tmp_path)
    for index, painted in enumerate((whole, strokes)):
        save(tmp_path / f"masks/p{index}.png", painted.encode())
    for partial in (None, True, False):
        dataset = read(tmp_path, partial=partial)
        assert list(pixels_of(dataset).items()) == [("soil", 668), ("seed", 109), ("leaf", 4), (None, REST)]
        assert [sample.is_strokes for sample in dataset.everything.samples] == [False, True]
        assert dataset.spec.instances
    np.testing.assert_array_equal(dataset.everything.samples[0].objects(dataset.spec), block())


def test_a_model_of_full_masks_reads_strokes(tmp_path):
    spec = read(write_pairs(tmp_path / "full", [stripes([0, 1])])).spec
    dataset = read(write_pairs(tmp_path / "strokes", [STROKES]), spec, partial=True)
    assert pixels_of(dataset) == {"background": 9, "foreground": 4, None: REST}
