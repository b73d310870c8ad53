"""Classes and bands that lie in several files."""

import numpy as np
import pytest

from segcli.errors import UserError
from tests.data.helpers import (
    H,
    W,
    block,
    image_of,
    mask_of,
    photo,
    photo_for,
    pixels_of,
    read,
    read_image,
    refusal,
    said,
    save,
    write_photos,
)

CAT, DOG = block(), block(20, 10, 5)
BOTH = {"background": 2 * (H * W - 125), "cat": 200, "dog": 50}


@pytest.mark.parametrize(
    "mask",
    [
        "masks/{c}/p{n}.png",
        "masks/p{n}-{c}-0.png",
        "images/p{n}_{c}_mask.png",
        "images/p{n}_{c}.png",
        "masks_{c}/p{n}_{c}.png",
    ],
)
def test_a_mask_for_each_class(tmp_path, mask):
    for n in range(2):
        for name, covered in (("cat", CAT * 255), ("dog", DOG)):
            save(tmp_path / mask.format(c=name, n=n), covered)
    dataset = read(write_photos(tmp_path))
    assert pixels_of(dataset) == BOTH and not dataset.warnings
    np.testing.assert_array_equal(mask_of(dataset), CAT + 2 * DOG)
    assert said(dataset.guesses, "data.remap=foreground")
    np.testing.assert_array_equal(mask_of(read(tmp_path, remap="foreground")), CAT + DOG)


def test_class_folders_that_share_no_image(tmp_path):
    save(tmp_path / "masks/cat/p0.png", CAT)
    save(tmp_path / "masks/dog/p1.png", DOG)
    dataset = read(write_photos(tmp_path))
    assert pixels_of(dataset) == {"background": 1411, "cat": 100, "dog": 25}
    assert pixels_of(read(tmp_path, class_from="values")) == {"background": 1411, "foreground": 125}


@pytest.mark.parametrize(
    ("folders", "mask"), [(("batch1", "batch2"), CAT), (("day", "night"), CAT + 2 * DOG)]
)
def test_batches_and_masks_of_several_classes_are_no_class_folders(tmp_path, folders, mask):
    for n, folder in enumerate(folders):
        save(tmp_path / f"masks/{folder}/p{n}.png", mask)
    np.testing.assert_array_equal(mask_of(read(write_photos(tmp_path)), 1), mask)


def test_rival_mask_folders_can_be_declared_classes(tmp_path):
    for n in range(2):
        save(tmp_path / f"cat masks/p{n}.png", CAT)
        save(tmp_path / f"dog masks/p{n}.png", DOG)
    assert "data.class_from=folder" in refusal(write_photos(tmp_path))
    assert pixels_of(read(tmp_path, class_from="folder")) == BOTH
    assert "tells no class" in refusal(tmp_path, class_from="name")


def test_sets_in_folders_are_one_set_or_a_class_each(tmp_path):
    masks = {
        f"{folder}/{n}": mask
        for folder, mask in (("crack", CAT), ("dent", DOG), ("good", 0 * CAT))
        for n in range(2)
    }
    for name, mask in (masks | {"overview": CAT}).items():
        save(tmp_path / f"{name}.jpg", photo_for(name))
        save(tmp_path / f"{name}.png", mask * 255)
    dataset = read(tmp_path)
    assert pixels_of(dataset)["foreground"] == 250 and said(dataset.warnings, "overview.jpg", "move it")
    assert said(dataset.guesses, "data.class_from=folder")
    assert pixels_of(read(tmp_path, class_from="folder")) == {"background": 4358, "crack": 200, "dent": 50}
    for suffix in ("jpg", "png"):
        (tmp_path / f"overview.{suffix}").rename(tmp_path / f"crack/overview.{suffix}")
    assert pixels_of(read(tmp_path))["foreground"] == 350


def test_lists_with_several_mask_columns(tmp_path):
    for n in range(2):
        for folder, mask in (("a", CAT), ("b", DOG), ("c", CAT + 2 * DOG), ("d", 2 * CAT + DOG)):
            save(tmp_path / f"{folder}/{n}.png", mask)
    write_photos(tmp_path)
    rows = "".join(f"\nimages/p{n}.png,a/{n}.png,b/{n}.png" for n in range(2))
    save(tmp_path / "list.csv", "image,cat_mask,dog_mask" + rows)
    assert pixels_of(read(tmp_path, layout="lists")) == BOTH
    save(tmp_path / "list.csv", "image,cat_mask,dog_mask" + rows.replace("a/1.png", ""))
    assert pixels_of(read(tmp_path, layout="lists")) == {"background": 1386, "cat": 100, "dog": 50}
    save(tmp_path / "list.csv", "image,cat_mask,all_mask" + rows.replace("b/", "c/"))
    dataset = read(tmp_path, layout="lists")
    assert list(pixels_of(dataset).values()) == list(BOTH.values())
    assert said(dataset.guesses, "under all_mask, not cat_mask")
    save(tmp_path / "list.csv", "image,my_mask,your_mask" + rows.replace("b/", "c/").replace("a/", "d/"))
    assert "several columns hold masks" in refusal(tmp_path)
    np.testing.assert_array_equal(mask_of(read(tmp_path, masks="c")), CAT + 2 * DOG)


@pytest.mark.parametrize("with_background", [True, False])
def test_a_band_for_each_class(tmp_path, with_background):
    bands = [1 - CAT - DOG] * with_background + [CAT, DOG, 0 * CAT, 0 * CAT]
    for n in range(2):
        save(
            tmp_path / f"masks/p{n}.tif", np.stack(bands, 2), photometric="minisblack", planarconfig="contig"
        )
    assert list(pixels_of(read(write_photos(tmp_path))).values()) == [*BOTH.values(), 0, 0]
    names = ["background"] * with_background + ["cat", "dog", "fox", "hen"]
    dataset = read(tmp_path, classes=names)
    assert pixels_of(dataset) == BOTH | {"fox": 0, "hen": 0}
    assert read(tmp_path, dataset.spec, classes=names).fingerprint == dataset.fingerprint


@pytest.mark.parametrize("array", [CAT + 2 * DOG, (CAT + 2.0 * DOG)[None], np.stack([CAT, DOG]) > 0])
def test_numpy_masks(tmp_path, array):
    (tmp_path / "masks").mkdir()
    for n in range(2):
        np.save(tmp_path / f"masks/p{n}.npy", array)
    np.testing.assert_array_equal(mask_of(read(write_photos(tmp_path))), CAT + 2 * DOG)


@pytest.mark.parametrize(
    ("image", "mask", "bands"),
    [
        ("train_{b}/{b}_patch_{n}.png", "train_gt/gt_patch_{n}.png", ("red", "green", "blue")),
        ("images/t{n}_{b}.png", "masks/t{n}.png", ("B2", "B8", "B11")),
        ("imagesTr/case_{n}_{b}.png", "labelsTr/case_{n}.png", ("0000", "0001", "0002")),
    ],
)
def test_a_file_for_each_band(tmp_path, image, mask, bands):
    for n in range(3):
        save(tmp_path / mask.format(n=n), CAT)
        files = [save(tmp_path / image.format(n=n, b=band), photo(n)[..., i]) for i, band in enumerate(bands)]
    dataset = read(tmp_path)
    np.testing.assert_array_equal(image_of(dataset, 2), photo(2))
    assert not dataset.warnings
    pages = save(tmp_path / ".pages.tif", photo(2).transpose(2, 0, 1), photometric="minisblack")
    np.testing.assert_array_equal(read_image(pages, dataset.spec).permute(1, 2, 0), photo(2))
    assert read(tmp_path, dataset.spec).fingerprint == dataset.fingerprint
    with pytest.raises(UserError, match="bands in one TIFF"):
        read_image(files[0], dataset.spec)
    assert read_image(save(tmp_path / ".all.tif", photo(2)), dataset.spec).equal(
        dataset.everything.load(2)[0]
    )
    files[1].unlink()
    assert f"no file for the band {bands[1].lower()}" in refusal(tmp_path)


def test_colours_in_names_are_no_bands_where_masks_have_them_too(tmp_path):
    for name in ("red_1", "green_1"):
        save(tmp_path / f"images/{name}.png", photo_for(name))
        save(tmp_path / f"masks/{name}.png", CAT)
    assert len(read(tmp_path).everything) == 2


def test_nnunet_regions(tmp_path):
    save(tmp_path / "imagesTr/a_0000.png", photo())
    save(tmp_path / "labelsTr/a.png", CAT + 2 * DOG)
    labels = {"background": 0, "organ": [1, 2], "tumour": 2}
    save(tmp_path / "dataset.json", {"labels": labels, "regions_class_order": [1, 2]})
    assert pixels_of(read(tmp_path)) == {"background": 643, "organ": 100, "tumour": 25}


def test_labelme_export_folders_number_their_classes_anew(tmp_path):
    for n, name in enumerate(("cat", "dog")):
        save(tmp_path / f"{n}_json/img.png", photo(n))
        save(tmp_path / f"{n}_json/label_viz.png", photo(n + 2))
        save(tmp_path / f"{n}_json/label.png", CAT)
        save(tmp_path / f"{n}_json/label_names.txt", f"_background_\n{name}\n")
    assert pixels_of(read(tmp_path)) == {"_background_": 1336, "cat": 100, "dog": 100}
