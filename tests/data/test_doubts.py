"""Labels that are not what they seem. Each cure that a message names is applied."""

import re

import numpy as np
import pytest
import tifffile
from PIL import Image

from segcli.config import compose
from segcli.data import open_dataset
from segcli.data.classes.tables import class_key
from segcli.errors import UserError
from tests.data.helpers import (
    H,
    W,
    assert_stripes,
    block,
    conform,
    image_of,
    mask_of,
    paletted,
    photo,
    pixels_of,
    read,
    read_image,
    refusal,
    said,
    save,
    stripes,
    write_pairs,
)

PETS = block() + block(20, 2, 5, 2)
NAMED = {"background": 643, "cat": 100, "dog": 25}


def answers(root, *settings, spec=None):
    """The data as read after each setting that its doubt names, typed as it is printed."""

    def opened(*more):
        return open_dataset(compose([*settings, *more], data_dir=root).data, spec)

    with pytest.raises(UserError) as caught:
        opened()
    named = re.findall(r"set (?:'(data\..*?)'|(data\.\S+)[;.](?= |$))", str(caught.value))
    return [opened(quoted or bare) for quoted, bare in named]


def no_data(value):
    return {"extratags": [(42113, "s", 0, str(value))]}


@pytest.mark.parametrize(("dtype", "value"), [(np.uint16, 65535), (np.uint8, 0), (np.uint16, "mask")])
def test_labels_over_no_data_are_ignored(tmp_path, dtype, value):
    image = np.full((H, W), 70, dtype)
    image[16:] = 9 if value == "mask" else value
    path = save(tmp_path / "images/0.tif", image, **({} if value == "mask" else no_data(value)))
    if value == "mask":
        tifffile.imwrite(path, image == 70, append=True, subfiletype=4, photometric="mask")
    save(tmp_path / "masks/0.png", block())
    dataset = read(tmp_path)
    assert pixels_of(dataset) == {"background": 412, "foreground": 100, None: 256}
    assert dataset.spec.mean == (70,)


def test_the_no_data_value_of_masks(tmp_path):
    save(tmp_path / "images/0.png", photo())
    save(tmp_path / "masks/0.tif", stripes([0, 100, 200]), **no_data(200))
    assert_stripes(read(tmp_path), [0, 1, -1])
    assert_stripes(read(tmp_path, ignore="none"), [0, 1, 2])
    save(tmp_path / "masks/0.tif", stripes([0, 1, 2]), **no_data(0))
    assert said(read(tmp_path).guesses, "0 no data", "data.ignore=0")
    assert_stripes(read(tmp_path, ignore="0"), [-1, 0, 1])


@pytest.mark.parametrize("greys", [[0, 255], [0, 128, 255]])
def test_predicted_masks_among_the_users_own(tmp_path, greys):
    classes = list(range(len(greys)))
    predicted = paletted(stripes(classes), [(40, 44, 52), (240, 90, 70), (50, 150, 240)])
    dataset = read(write_pairs(tmp_path, [stripes(greys), predicted]))
    for index in range(2):
        assert_stripes(dataset, classes, index)


@pytest.mark.parametrize("values", [[0, 128, 255], [0, 1, 2]])
def test_specks_make_no_class_and_push_none_out(tmp_path, values):
    mask = stripes(values, (96, 96))
    mask[9, 9], mask[20, 20] = 7, 44
    dataset = read(write_pairs(tmp_path, [mask]))
    assert len(dataset.spec.classes) == 3 and pixels_of(dataset)[None] == 2 and mask_of(dataset)[50, 90] == 2
    assert said(dataset.warnings, "stray", "7, 44", "data.classes")
    assert (
        pixels_of(read(tmp_path, classes={str(value): f"c{value}" for value in (*values, 7, 44)}))["c44"] == 1
    )


def test_nearly_equal_greys(tmp_path):
    one, two = answers(write_pairs(tmp_path, [stripes([0, 127, 255]), stripes([0, 128, 255])]))
    assert said([refusal(tmp_path)], "000.png", "001.png")
    for index in range(2):
        assert_stripes(one, [0, 1, 2], index)
        assert_stripes(two, [0, 1 + index, 3], index)


def test_codes_near_white_are_no_blur(tmp_path):
    one, two = answers(write_pairs(tmp_path, [block(value=255) + block(20, 2, 5, 252)]))
    assert [list(pixels_of(each).values()) for each in (one, two)] == [[643, 125], [643, 25, 100]]
    codes = [{"defect_name": "cat", "pixel_value": 255}, {"defect_name": "dog", "pixel_value": 252}]
    save(tmp_path / "defects_config.json", codes)
    assert pixels_of(read(tmp_path)) == NAMED


def test_a_value_that_one_mask_of_many_holds(tmp_path):
    masks = [stripes([0, 128, 255], (128, 128)) for _ in range(10)]
    masks[4][5:8, 5:8] = 11
    dataset = read(write_pairs(tmp_path, masks))
    assert pixels_of(dataset)[None] == 9 and said(dataset.warnings, "stray", "004.png")
    masks[4][5:15, 5:15] = 11
    slip, rare = answers(write_pairs(tmp_path, masks))
    assert pixels_of(slip)[None] == pixels_of(rare)["11"] == 100


def test_black_objects_on_white(tmp_path):
    black, white = answers(write_pairs(tmp_path, [block(side=6) == 0]))
    assert pixels_of(black) == {"background": 732, "foreground": 36}
    assert pixels_of(white) == {"background": 36, "foreground": 732}
    cells = np.full((H, W), 255, np.uint8)
    cells[::12], cells[:, ::16] = 0, 0
    assert pixels_of(read(write_pairs(tmp_path, [cells] * 2)))["foreground"] == 1320


def test_some_masks_inverted_in_their_pixels(tmp_path):
    masks = [block(left, side=6, value=255) for left in range(2, 7)]
    write_pairs(tmp_path, [*masks[:3], *(255 - mask for mask in masks[3:])])
    assert said([refusal(tmp_path)], "look inverted", "003.png", "004.png")
    assert pixels_of(read(tmp_path, remap="255:1"))["foreground"] == 3 * 36 + 2 * 732


def test_strokes(tmp_path):
    mask = block(side=0)
    mask[2, 2:11], mask[8:17, 20] = 1, 2
    strokes, full = answers(write_pairs(tmp_path, [mask]))
    assert pixels_of(strokes) == {"1": 9, "2": 9, None: 750} and pixels_of(full) == {"0": 750, "1": 9, "2": 9}
    assert list(pixels_of(read(tmp_path, ignore="0")).values()) == [9, 9, 750]


def test_small_defects_are_no_strokes(tmp_path):
    dataset = read(write_pairs(tmp_path, [block(side=3) + block(20, 2, 3, 2)]))
    assert pixels_of(dataset) == {"0": 750, "1": 9, "2": 9}


def test_a_third_class_of_small_areas_in_a_jpeg(tmp_path):
    masks = [block(left, 3, 6, 255) + block(left + 11, 13, 6, 128) for left in range(1, 9)]
    assert "does not look like two classes" in refusal(write_pairs(tmp_path, masks, suffix=".jpg"))


def test_a_stated_scale_must_be_that_of_the_other_images(tmp_path):
    def scaled(name, scale, pixels):
        metadata = f'<GDALMetadata><Item name="SCALE" sample="0" role="scale">{scale}</Item></GDALMetadata>'
        return save(tmp_path / name, pixels, extratags=[(42112, "s", 0, metadata)])

    for seed in range(2):
        scaled(f"images/{seed}.tif", 0.01, photo(seed)[..., 0] * np.uint16(9))
        scaled(f"masks/{seed}.tif", 1, block())
    spec, other = read(tmp_path).spec, scaled("images/1.tif", 0.1, photo()[..., 0] * np.uint16(9))
    assert "scale 0.01 for its values, unlike 1 image (images/1.tif)" in refusal(tmp_path)
    assert "states scale 0.1" in refusal(tmp_path, spec)
    with pytest.raises(UserError, match="model's images stated scale"):
        read_image(other, spec)
    scaled("masks/1.tif", 2, block())
    assert "a mask that states scale 2" in refusal(tmp_path)


@pytest.mark.parametrize("gap", [1, 3])
def test_gaps_between_outlines_of_everything(tmp_path, gap):
    spans = {"a": (0, 20 - gap), "b": (20, 40 - gap), "c": (40, 60)}
    shapes = "".join(
        f'<polygon label="{n}" points="{a},0;{b},0;{b},9;{a},9"/>' for n, (a, b) in spans.items()
    )
    save(tmp_path / "images/p.png", photo(size=(9, 60)))
    save(tmp_path / "annotations.xml", f'<annotations><image name="p.png">{shapes}</image></annotations>')
    ignored, kept = (read(tmp_path), read(tmp_path, partial=False)) if gap == 1 else answers(tmp_path)
    assert ignored.spec.classes == ("a", "b", "c")
    assert pixels_of(ignored)[None] == pixels_of(kept)["background"] > 0


def test_spellings_of_a_name_are_one_class(tmp_path):
    for index, name in enumerate(("Dry_leaf", "dry leaf", "dry leaf")):
        shape = {"label": name, "points": [[2, 2], [12, 2], [12, 12], [2, 12]]}
        save(tmp_path / f"p{index}.png", photo(index))
        save(tmp_path / f"p{index}.json", {"shapes": [shape], "imagePath": f"p{index}.png"})
    dataset = read(tmp_path)
    assert dataset.spec.classes == ("background", "dry leaf") and said(dataset.guesses, "Dry_leaf")
    assert len(read(tmp_path, classes=["Dry_leaf", "dry leaf"]).spec.classes) == 3


def test_jpeg_masks_in_colour_must_be_exported_again(tmp_path):
    mask = stripes([(0, 0, 0), (255, 0, 0), (0, 0, 255), (0, 200, 0)], (45, 61))
    mask[11:30, 5:50] = 250, 250, 0
    message = refusal(write_pairs(tmp_path / "jpeg", [mask], suffix=".jpg"))
    assert "again from the labelling tool, as PNG" in message and "data.remap" not in message
    assert len(read(write_pairs(tmp_path / "png", [mask])).spec.classes) == 5


def test_infrared_in_the_place_of_transparency(tmp_path):
    image = np.dstack([photo(), photo(1)[..., 0]])
    assert said(read(write_pairs(tmp_path, [block()], [image])).guesses, "data.channels=4")
    dataset = read(tmp_path, channels=4)
    np.testing.assert_array_equal(image_of(dataset), image)
    np.testing.assert_array_equal(
        read_image(tmp_path / "images/000.png", dataset.spec).permute(1, 2, 0), image
    )


def test_an_exif_turn_that_keeps_the_size(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    save(tmp_path / "images/0.png", block(value=200), exif=exif)
    save(tmp_path / "masks/0.png", block())
    assert "data.exif=false" in refusal(tmp_path)
    dataset = read(tmp_path, exif=False)
    np.testing.assert_array_equal(image_of(dataset)[..., 0] > 0, mask_of(dataset))


def test_a_16_bit_model_refuses_8_bit_images(tmp_path):
    deep = photo()[..., 0] * np.uint16(200)
    spec = read(write_pairs(tmp_path / "deep", [block()], [deep])).spec
    with pytest.raises(UserError, match="depth of the training images"):
        conform(photo()[..., 0], spec)
    assert "depth of the training images" in refusal(write_pairs(tmp_path / "flat", [block()]), spec)
    np.testing.assert_array_equal(conform(deep, spec)[0], deep)


def test_pillow_does_not_warn_below_our_limit(tmp_path, monkeypatch, recwarn):
    write_pairs(tmp_path, [block()], suffix=".tif", image_suffix=".tif")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    assert Image.fromarray(image_of(read(tmp_path))).crop((0, 0, W, H)).size == (W, H)
    assert not [warning for warning in recwarn if warning.category is Image.DecompressionBombWarning]


@pytest.mark.parametrize(
    ("file", "table"),
    [
        ("dataset_meta.json", {"label_map": {"0": "background", "1": "cat", "2": "dog"}}),
        ("mask_color_map.json", {"type": "grayscale", "colors": {"dog": 2, "cat": 1}}),
        ("notes.csv", "value,class\n0,background\n1,cat\n2,dog"),
        ("legend.txt", "background\ncat\ndog"),
        ("classes.txt", "cat\ndog"),
    ],
)
def test_tables_under_any_name_and_without_a_background(tmp_path, file, table):
    save(tmp_path / file, table)
    save(tmp_path / "README.txt", "Photos of pets\nTaken at home\nFree to use")
    assert pixels_of(read(write_pairs(tmp_path, [PETS]))) == NAMED


def test_a_table_found_by_content_yields_to_the_masks(tmp_path):
    save(tmp_path / "plot.csv", "name,color\ntrain,#ff0000\nloss,#0000ff")
    dataset = read(write_pairs(tmp_path, [stripes([0, 5, 9, 20])]))
    assert dataset.spec.classes == ("0", "5", "9", "20") and said(dataset.guesses, "plot.csv is not used")


def test_one_name_too_few_may_also_mean_a_void_label(tmp_path):
    save(tmp_path / "classes.txt", "cat\ndog")
    assert said(read(write_pairs(tmp_path, [PETS])).guesses, "data.ignore=2")
    assert pixels_of(read(tmp_path, ignore="2")) == {"cat": 643, "dog": 100, None: 25}
    assert "from the background on" in refusal(write_pairs(tmp_path, [stripes([0, 1, 2])]))
    save(tmp_path / "classes.txt", "background\ncat\ndog")
    assert_stripes(read(tmp_path), [0, 1, 2])


def test_a_first_line_that_may_be_a_title(tmp_path):
    save(tmp_path / "classes.txt", "bare soil\n\nroad\ntree\nwater")
    assert "line 1: `bare soil` may be a title" in refusal(write_pairs(tmp_path, [PETS]))
    for text, first in (
        ("bare soil\nroad\ntree\nwater", "bare soil"),
        ("# bare soil\n\nroad\ntree\nwater", "road"),
    ):
        save(tmp_path / "classes.txt", text)
        assert pixels_of(read(tmp_path))[first] == 643


def test_faulty_table_entries(tmp_path):
    save(tmp_path / "classes.csv", "value,name\n#N/A,a\n1,b\n2,c")
    assert "classes.csv, line 2" in refusal(write_pairs(tmp_path, [PETS]))
    table = save(tmp_path / "classes.csv", "id,name,r,g,b\n0,a,0,0,0\n1,b,1280,64,128\n2,c,0,9,0")
    assert "classes.csv, line 3" in refusal(write_pairs(tmp_path, [PETS]))
    table.rename(tmp_path / "labels.csv")
    assert said([refusal(tmp_path)], "labels.csv, line 3", "data.classes=none")
    save(tmp_path / "classes.json", [{"id": 0}, {"id": 1, "name": "road"}, {"id": 2, "name": "tree"}])
    assert read(tmp_path).spec.classes == ("0", "road", "tree")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("dataset.json", '{"labels": {"background": 0, "cat": 1, "dog": 2,}}'),
        ("my_legend.csv", "value,class\n0,background\none,cat\n2,dog"),
    ],
)
def test_a_damaged_table_under_any_name_stops_the_run(tmp_path, file, text):
    save(tmp_path / file, text)
    assert file in refusal(write_pairs(tmp_path, [PETS]))
    assert [each.spec.classes for each in answers(tmp_path)] == [("0", "1", "2")]
    save(tmp_path / file, text.replace(",}", "}").replace("one", "1"))
    assert pixels_of(read(tmp_path)) == NAMED


@pytest.mark.parametrize("text", ["value\n0\n1\n2", "Cats\nDogs\nWe drew these on a tablet over two weeks."])
def test_numbers_and_prose_name_no_classes(tmp_path, text):
    save(tmp_path / "labelling_notes.txt", text)
    assert read(write_pairs(tmp_path, [PETS])).spec.classes == ("0", "1", "2")


def test_a_list_of_colours_follows_the_values_in_any_order_of_keys(tmp_path):
    colors = [[0, 0, 0], [128, 0, 0], [0, 128, 0]]
    names = {"2": "dog", "0": "background", "1": "cat"}
    save(tmp_path / "dataset_meta.json", {"label_map": names, "segmentation_colors": colors})
    dataset = read(write_pairs(tmp_path, [np.array(colors, np.uint8)[PETS]]))
    assert list(pixels_of(dataset).items()) == list(NAMED.items())


def test_a_stray_stop_or_wide_letters_make_no_new_class():
    assert {class_key(name) for name in ("cell", "Cell.", "ｃｅｌｌ")} == {"cell"}
    assert class_key("cell+") != class_key("cell")
