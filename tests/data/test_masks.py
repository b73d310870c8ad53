"""What the values in mask files mean."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from segcli.data import read_mask
from segcli.errors import UserError
from tests.data.helpers import (
    assert_stripes,
    mask_of,
    paletted,
    photo,
    read,
    refusal,
    said,
    save,
    stripes,
    write_pairs,
)

BLACK, RED, GREEN, BLUE, WHITE = (0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


@pytest.mark.parametrize(
    ("values", "dtype", "suffix", "classes"),
    [
        ([0, 255], np.uint8, ".png", [0, 1]),
        ([0, 255], np.uint8, ".gif", [0, 1]),
        ([0, 1], bool, ".png", [0, 1]),
        ([0, 1], bool, ".tif", [0, 1]),
        ([0, 65535], np.uint16, ".png", [0, 1]),
        ([0, 1, 255], np.uint8, ".png", [0, 1, -1]),
        ([0, 1, 2, 4, 255], np.uint8, ".bmp", [0, 1, 2, 3, -1]),
        ([-1, 0, 1], np.int16, ".tif", [-1, 0, 1]),
        ([np.nan, 0, 1, 2], np.float32, ".tif", [-1, 0, 1, 2]),
        ([0, 128, 200], np.uint8, ".png", [0, 1, 2]),
        ([0, 128, 255], np.uint8, ".png", [0, 1, 2]),
        ([0, 51, 102, 153, 204, 255], np.uint8, ".png", [0, 1, 2, 3, 4, 5]),
        ([1, 2, 3], np.uint8, ".png", [0, 1, 2]),
        ([0, 256, 257, 40000], np.uint16, ".png", [0, 1, 2, 3]),
        ([RED, BLACK, BLUE, WHITE], np.uint8, ".png", [2, 0, 1, 3]),
        ([(*RED, 255), (*BLACK, 255), (*BLUE, 128)], np.uint8, ".png", [2, 0, 1]),
        ([(*WHITE, 0), (*RED, 255)], np.uint8, ".png", [0, 1]),
        ([(*BLACK, 0), (*BLACK, 255)], np.uint8, ".png", [0, 1]),
        ([BLACK, (1, 1, 1), (2, 2, 2), WHITE], np.uint8, ".png", [0, 1, 2, -1]),
    ],
)
def test_values_without_a_table(tmp_path, values, dtype, suffix, classes):
    dataset = read(write_pairs(tmp_path, [stripes(values, dtype=dtype)] * 2, suffix=suffix))
    assert_stripes(dataset, classes)
    assert len(dataset.spec.classes) == max(classes) + 1


def test_one_table_serves_files_that_each_hold_some_values(tmp_path):
    dataset = read(write_pairs(tmp_path, [stripes([0, 200]), stripes([128]), stripes([0, 128])]))
    assert_stripes(dataset, [0, 2])
    assert_stripes(dataset, [1], index=1)


@pytest.mark.parametrize(
    ("values", "dtype"), [(range(20), np.uint8), (range(300), np.uint16), ([*range(182), 255], np.uint8)]
)
def test_many_classes_are_exact(tmp_path, values, dtype):
    dataset = read(write_pairs(tmp_path, [stripes(list(values), (8, 1200), dtype)] * 2))
    assert_stripes(dataset, [-1 if dtype is np.uint8 and value == 255 else value for value in values])


def disc(color=255, mode="L", factor=1):
    image = Image.new(mode, (64 * factor, 64 * factor))
    ImageDraw.Draw(image).ellipse([side * factor for side in (13, 10, 50, 45)], fill=color)
    return image.reduce(factor)


def through_jpeg(image, path):
    return Image.open(save(path, image, quality=70)).copy()


@pytest.mark.parametrize(
    "kind",
    ["JPEG", "RGB JPEG", "red JPEG", "once JPEG", "smooth", "barely smooth", "blurred", "red smooth", "GIF"],
)
def test_blurred_two_class_masks_are_cut_at_the_middle(tmp_path, kind):
    mask, suffix = {
        "JPEG": (disc(), ".jpg"),
        "RGB JPEG": (disc(WHITE, "RGB"), ".jpg"),
        "red JPEG": (disc(RED, "RGB"), ".jpg"),
        "once JPEG": (through_jpeg(disc(), tmp_path / "x.jpg"), ".png"),
        "smooth": (disc(factor=16), ".png"),
        "barely smooth": (disc(factor=2), ".png"),
        "blurred": (disc().filter(ImageFilter.GaussianBlur(3)), ".png"),
        "red smooth": (disc(RED, "RGB", 8), ".png"),
        "GIF": (disc(factor=16), ".gif"),
    }[kind]
    dataset = read(write_pairs(tmp_path / "data", [mask] * 2, suffix=suffix))
    assert dataset.spec.classes == ("background", "foreground") and said(dataset.guesses, "cut at the middle")
    assert (mask_of(dataset) != (np.asarray(disc()) > 0)).mean() < 0.025


def test_the_cut_can_be_set_or_turned_off(tmp_path):
    write_pairs(tmp_path, [disc(factor=2)] * 2)
    np.testing.assert_array_equal(mask_of(read(tmp_path, threshold="1")), np.asarray(disc(factor=2)) > 0)
    assert len(read(tmp_path, threshold="none").spec.classes) > 2
    save(tmp_path / "class_dict.csv", "name,r,g,b\nroad,255,255,255\nland,0,0,0")
    assert read(tmp_path).spec.classes[mask_of(read(tmp_path))[30, 30]] == "road"


def test_jpeg_masks_of_three_classes_need_ranges(tmp_path):
    write_pairs(tmp_path, [stripes([0, 128, 255], (24, 61))] * 2, suffix=".jpg")
    assert "data.remap=" in refusal(tmp_path)
    assert_stripes(read(tmp_path, remap="0-63:0,64-191:1,192-:2"), [0, 1, 2])


def test_palettes_that_agree_are_read_by_index(tmp_path):
    # Through grey, the first two would be one class.
    dataset = read(write_pairs(tmp_path, [paletted(stripes([0, 1, 2]), [RED, (0, 130, 0), BLACK])] * 2))
    assert_stripes(dataset, [0, 1, 2])
    assert dataset.spec.colors[0] == RED
    assert_stripes(read(tmp_path, palette="color"), [2, 1, 0])


@pytest.mark.parametrize(
    "other", [paletted(stripes([2, 0, 1]), [GREEN, BLACK, RED]), stripes([RED, GREEN, BLACK])]
)
def test_palettes_that_disagree_or_mix_with_rgb_are_read_by_colour(tmp_path, other):
    dataset = read(write_pairs(tmp_path, [paletted(stripes([0, 1, 2]), [RED, GREEN, BLACK]), other]))
    assert_stripes(dataset, [2, 1, 0])
    assert_stripes(dataset, [2, 1, 0], index=1)


def test_gif_palettes_that_shrink_to_the_colours_in_use(tmp_path):
    dataset = read(write_pairs(tmp_path, [stripes([255]), stripes([0, 255]), stripes([0])], suffix=".gif"))
    assert [mask_of(dataset, index).mean() for index in (0, 2)] == [1, 0]


@pytest.mark.parametrize("classes", ["auto", ["background", "crack"]])
def test_a_stray_1_does_not_erase_a_foreground_of_255(tmp_path, classes):
    masks = [stripes([0, 255]) for _ in range(2)]
    masks[1][5, 5] = 1
    write_pairs(tmp_path, masks)
    assert said([refusal(tmp_path, classes=classes)], "001.png", "data.threshold=128", "data.ignore=255")
    assert_stripes(read(tmp_path, classes=classes, threshold=128), [0, 1])
    assert_stripes(read(tmp_path, classes=classes, ignore=255), [0, -1])


def test_254_beside_255_is_one_foreground(tmp_path):
    dataset = read(write_pairs(tmp_path, [stripes([0, 254]), stripes([0, 255])]))
    assert dataset.spec.classes == ("background", "foreground") and said(dataset.guesses, "cut at the middle")


def test_jpeg_masks_of_small_values_are_a_doubt(tmp_path):
    write_pairs(tmp_path, [stripes([0, 1, 2])], suffix=".jpg")
    assert said([refusal(tmp_path)], "000.jpg", "data.threshold=1", "data.threshold=none")
    assert [len(read(tmp_path, threshold=level).spec.classes) for level in (1, "none")] == [2, 3]


def test_foreground_as_1_in_some_files_and_255_in_others(tmp_path):
    write_pairs(tmp_path, [stripes([0, 1]), stripes([0, 255])])
    assert "data.remap=255:1" in refusal(tmp_path)
    assert_stripes(read(tmp_path, remap="255:1"), [0, 1], index=1)
    assert_stripes(read(tmp_path, ignore="255"), [0, -1], index=1)
    assert_stripes(
        read(write_pairs(tmp_path, [stripes([0, 1]), stripes([0, 1], dtype=bool)])), [0, 1], index=1
    )


@pytest.mark.parametrize(
    "mask",
    [
        stripes([BLUE, RED, BLACK]),
        paletted(stripes([0, 1, 2]), [BLUE, RED, BLACK]),
        stripes([1, 0, 2]),
    ],
    ids=["colours", "palette", "indices"],
)
def test_a_colour_table(tmp_path, mask):
    save(tmp_path / "class_dict.csv", "name,r,g,b\nCar,255,0,0\nSky,0,0,255\nVoid,0,0,0\n")
    dataset = read(write_pairs(tmp_path, [mask] * 2))
    assert dataset.spec.classes == ("Car", "Sky") and dataset.spec.colors == (RED, BLUE)
    assert_stripes(dataset, [1, 0, -1])
    assert read(tmp_path, ignore="none").spec.classes == ("Car", "Sky", "Void")


@pytest.mark.parametrize("name", ["void", "Unlabeled", "unlabelled", "IGNORE", "__ignore__"])
def test_names_that_mean_ignore(tmp_path, name):
    save(tmp_path / "classes.txt", f"a\n{name}\nb\n")
    assert_stripes(read(write_pairs(tmp_path, [stripes([0, 1, 2])] * 2)), [0, -1, 1])


@pytest.mark.parametrize(
    ("table", "values", "names"),
    [
        ("land\nroad", [0, 255], ("land", "road")),
        ("road", [0, 255], ("background", "road")),
        ("value,name\n0,land\n1,road", [0, 255], ("land", "road")),
        ("name,r,g,b\nland,0,0,0\nroad,255,255,255", [0, 255], ("land", "road")),
        ("pet\nground\nborder", [1, 2, 3], ("pet", "ground", "border")),
        ("a\nb\nc", [0, 128, 255], ("a", "b", "c")),
        ("0 a\n1 b\n255 c", [0, 1, 255], ("a", "b", "c")),
    ],
)
def test_tables_name_sparse_values(tmp_path, table, values, names):
    save(tmp_path / "classes.txt", table)
    dataset = read(write_pairs(tmp_path, [stripes(values)] * 2))
    assert dataset.spec.classes == names
    assert_stripes(dataset, list(range(len(values))))


@pytest.mark.parametrize(
    ("table", "known", "stray", "shown"),
    [("a\nb\nc", [0, 1], 7, "label 7"), ("a,255,0,0\nb,0,0,255", [RED, BLUE], GREEN, "label #00ff00")],
)
def test_labels_that_the_table_lacks(tmp_path, table, known, stray, shown):
    save(tmp_path / "classes.txt", table)
    masks = [stripes(known), stripes(known)]
    masks[1][5, 5] = stray
    dataset = read(write_pairs(tmp_path, masks))
    assert mask_of(dataset, 1)[5, 5] == -1 and said(dataset.warnings, "001.png", shown)
    masks[1][5, 6] = stray
    message = refusal(write_pairs(tmp_path, masks))
    assert "001.png" in message and shown in message and "data.ignore" in message
    assert mask_of(read(tmp_path, ignore=shown.split()[1]), 1)[5, 6] == -1


def test_a_small_class_that_the_table_lacks_is_no_stray(tmp_path):
    save(tmp_path / "classes.txt", "a\nb")
    mask = stripes([0, 1], (128, 128))
    mask[5:8, 5:8] = 7
    assert "holds the label 7" in refusal(write_pairs(tmp_path, [mask] * 3))


@pytest.mark.parametrize(("table", "value"), [("good\nflaw", 255), ("good,0,0,0\nflaw,255,0,0", 1)])
def test_a_tiny_foreground_is_no_stray(tmp_path, table, value):
    save(tmp_path / "classes.txt", table)
    mask = stripes([0], (64, 64))
    mask[5, 5] = value
    assert mask_of(read(write_pairs(tmp_path, [mask])))[5, 5] == 1


def test_smoothed_colour_masks_do_not_make_a_class_of_each_blend(tmp_path):
    large = Image.new("RGB", (512, 512))
    for box, color in (((20, 20, 300, 300), RED), ((200, 200, 480, 480), BLUE)):
        ImageDraw.Draw(large).ellipse(box, fill=color)
    dataset = read(write_pairs(tmp_path, [large.reduce(4)]))
    assert dataset.spec.colors == (BLACK, BLUE, RED) and said(dataset.guesses, "blends")


def test_dubai_tiles_have_a_table_of_other_colours(tmp_path):
    listed = [
        {"title": "Water", "color": "#50E3C2"},
        {"title": "Road", "color": "#DE597F"},
        {"title": "Unlabeled", "color": "#9B9B9B"},
    ]
    save(tmp_path / "classes.json", {"classes": listed, "tags": []})
    dataset = read(write_pairs(tmp_path, [stripes([(60, 16, 152), (132, 41, 246), (155, 155, 155)])] * 2))
    assert_stripes(dataset, [0, 1, -1])
    assert said(dataset.guesses, "classes.json is not used")


def test_ade20k_and_loveda_leave_0_unlabelled(tmp_path):
    save(
        tmp_path / "ade/objectInfo150.txt",
        "Idx\tRatio\tTrain\tVal\tName\n1\t0.15\t11664\t1172\twall\n2\t0.1\t6046\t612\tbuilding, edifice\n",
    )
    dataset = read(write_pairs(tmp_path / "ade", [stripes([0, 1, 2])] * 2))
    assert dataset.spec.classes == ("wall", "building, edifice")
    assert_stripes(dataset, [-1, 0, 1])
    save(tmp_path / "love/Train/Urban/images_png/1.png", photo())
    save(tmp_path / "love/Train/Urban/masks_png/1.png", stripes([0, 1, 7]))
    assert_stripes(read(tmp_path / "love"), [-1, 0, 6])


def test_a_list_of_images_and_their_classes_is_no_table(tmp_path):
    save(tmp_path / "labels.csv", "file,label\n000.png,cat\n001.png,dog")
    save(tmp_path / "settings.yaml", "epochs: 3")
    assert read(write_pairs(tmp_path, [stripes([0, 1, 2])] * 2)).spec.classes == ("0", "1", "2")


def test_sizes_must_agree(tmp_path):
    message = refusal(write_pairs(tmp_path, [stripes([0, 1], (12, 16))], [photo()]))
    assert "images/000.png is 32×24" in message and "masks/000.png is 16×12" in message


def test_too_few_classes_and_classes_without_pixels(tmp_path):
    assert "needs two" in refusal(write_pairs(tmp_path, [stripes([0])] * 2))
    assert "needs two" in refusal(tmp_path, classes=["a", "b"])
    assert said(
        read(write_pairs(tmp_path, [stripes([0, 1])] * 2), classes=["a", "b", "rare"]).warnings,
        "No pixels",
        "rare",
    )


def test_many_values_can_be_merged(tmp_path):
    write_pairs(tmp_path, [stripes(list(range(300)), (8, 600), np.uint16)] * 2)
    dataset = read(tmp_path, remap="foreground")
    assert dataset.spec.classes == ("background", "foreground") and not dataset.warnings
    assert_stripes(dataset, [0] + [1] * 299)
    assert dataset.spec.labels.class_of(999) == 1
    write_pairs(tmp_path, [stripes(list(range(5000)), (8, 10000), np.uint16)] * 2)
    assert "limit is 4,096" in refusal(tmp_path)
    assert len(read(tmp_path, remap="1-:cell").spec.classes) == 2


NAMES = ["ground", "car", "truck", "sky"]


@pytest.mark.parametrize(
    ("settings", "classes", "names"),
    [
        ({"ignore": "0"}, [-1, 0, 1, 2, -1], "1 2 3"),
        ({"ignore": ["1", 2]}, [0, -1, -1, 1, -1], "background foreground"),
        ({"ignore": "none"}, [0, 1, 2, 3, 4], "0 1 2 3 255"),
        ({"ignore": "none,0-1"}, [-1, -1, 0, 1, 2], "2 3 255"),
        ({"remap": "2:1"}, [0, 1, 1, 2, -1], "0 1 3"),
        ({"remap": {"1": "2", "2": "1", "3": "ignore"}}, [0, 2, 1, -1, -1], "0 1 2"),
        ({"remap": "*:1"}, [0, 1, 1, 1, -1], "background foreground"),
        ({"remap": "foreground", "classes": "ground,thing"}, [0, 1, 1, 1, -1], "ground thing"),
        ({"classes": NAMES, "ignore": "sky"}, [0, 1, 2, -1, -1], "ground car truck"),
        ({"classes": NAMES[:3], "ignore": 3}, [0, 1, 2, -1, -1], "ground car truck"),
        ({"classes": NAMES[1:], "ignore": 0}, [-1, 0, 1, 2, -1], "car truck sky"),
        ({"classes": NAMES, "remap": "truck:car"}, [0, 1, 1, 2, -1], "ground car sky"),
        ({"classes": NAMES, "remap": "car:vehicle,truck:vehicle"}, [0, 2, 2, 1, -1], "ground sky vehicle"),
        ({"classes": NAMES, "remap": "car:car,*:ground"}, [0, 1, 0, 0, -1], "ground car"),
        ({"classes": {"0": "a", "1": "b", "2": "b", "3": "a"}}, [0, 1, 1, 0, -1], "a b"),
    ],
)
def test_settings(tmp_path, settings, classes, names):
    dataset = read(write_pairs(tmp_path, [stripes([0, 1, 2, 3, 255])] * 2), **settings)
    assert dataset.spec.classes == tuple(names.split())
    assert_stripes(dataset, classes)
    assert read(tmp_path, dataset.spec, **settings).spec == dataset.spec


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"classes": NAMES, "ignore": "skye"}, "Did you mean sky"),
        ({"remap": "1"}, "FROM:TO"),
        ({"remap": "1:2,1:3"}, "both 2 and 3"),
        ({"classes": "missing.csv"}, "is no file"),
        ({"colors": ["#ff0000"]}, "each of the 4 classes"),
    ],
)
def test_mistaken_settings(tmp_path, settings, words):
    assert words in refusal(write_pairs(tmp_path, [stripes([0, 1, 2, 3])] * 2), **settings)


def test_read_mask_follows_the_training_rules(tmp_path):
    spec = read(write_pairs(tmp_path, [stripes([0, 100, 200])] * 2)).spec
    np.testing.assert_array_equal(
        read_mask(save(tmp_path / "x.png", stripes([200, 0])), spec), stripes([2, 0])
    )
    with pytest.raises(UserError, match="label 7"):
        read_mask(save(tmp_path / "x.png", stripes([7, 0])), spec)
