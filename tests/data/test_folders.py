"""Finding image and mask files."""

from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import (
    H,
    W,
    mask_of,
    photo,
    photo_for,
    read,
    refusal,
    said,
    save,
    sizes,
    stripes,
    write_pairs,
)

KEYS = ("1", "10", "2")


def marked(number):
    """A mask that says which pair it belongs to."""
    mask = np.zeros((H, W), np.uint8)
    mask[8:16, :8] = 255
    mask[0, : number + 1] = 255
    return mask


def build(root, templates, keys=KEYS):
    """Writes the pairs, and returns for each image the number in its mask."""
    numbers = {}
    for image, mask in templates:
        for key in keys:
            name = image.format(key)
            numbers[name] = len(numbers)
            save(root / name, photo_for(name))
            save(root / mask.format(key), marked(numbers[name]))
    return numbers


def assert_paired(dataset, numbers):
    names = dataset.everything.names
    assert {name: mask_of(dataset, index)[0].sum() - 1 for index, name in enumerate(names)} == numbers


LAYOUTS = {
    **{
        name: [("images/{}.jpg", name + "/{}.png")]
        for name in ("masks", "Mask", "LABELS", "annotation", "gt", "Ground Truth")
    },
    "singular": [("Image/{}.png", "Label/{}.png")],
    "images at the top": [("{}.jpg", "masks/{}.png")],
    "masks within images": [("images/{}.jpg", "images/masks/{}.png")],
    "same stems": [
        (f"{site}/images/{{}}.jpg", f"{site}/masks/{{}}.png") for site in ("site a", "Straße", "東京")
    ],
    "same stems below": [(f"images/{site}/{{}}.jpg", f"masks/{site}/{{}}.png") for site in "ab"],
    "same stems in role names": [
        (f"{site}_images/{{}}.jpg", f"{site}_masks/{{}}.png") for site in ("day", "night")
    ],
    "mask in the topic": [
        (f"{site}/images/{{}}.jpg", f"{site}/masks/{{}}.png") for site in ("with_mask", "no_mask")
    ],
    "mask in every name": [("face_mask_{}.jpg", "face_mask_{}_mask.png")],
    "beside with a word": [("{}.png", "{}_mask.png")],
    "beside by suffix": [("{}.jpg", "{}.png")],
    "beside, both lossless": [("{}.png", "{}.tif")],
    "beside with a letter": [("{}.png", "{}_L.png")],
    "letter": [("images/{}.png", "masks/{}_L.png")],
    "suffix on both sides": [("images/{}_left.png", "masks/{}_road.png")],
    "prefix on both sides": [("images/img_{}.png", "masks/mask_{}.png")],
    "prefix of its own": [("images/scan{}.png", "masks/mask{}.png")],
    "upper case and dots": [("images/a.b.{}.JPG", "masks/A.b.{}.PNG")],
    "accents as macOS writes them": [("images/e\u0301{}.jpg", "masks/\xe9{}.png")],
    "Oxford Pets": [("images/Bengal_{}.jpg", "annotations/trimaps/Bengal_{}.png")],
    "Carvana": [("train/0cdf_{}.jpg", "train_masks/0cdf_{}_mask.gif")],
    "LGG": [
        (f"kaggle_3m/TCGA_{p}/TCGA_{p}_{{}}.tif", f"kaggle_3m/TCGA_{p}/TCGA_{p}_{{}}_mask.tif") for p in "AB"
    ],
    "ISIC": [
        (
            "ISIC2018_Task1-2_Training_Input/ISIC_{}.jpg",
            "ISIC2018_Task1_Training_GroundTruth/ISIC_{}_segmentation.png",
        )
    ],
    "DeepGlobe": [("train/{}_sat.jpg", "train/{}_mask.png")],
    "Dubai": [
        (
            f"Semantic segmentation dataset/Tile {t}/images/image_part_{{}}.jpg",
            f"Semantic segmentation dataset/Tile {t}/masks/image_part_{{}}.png",
        )
        for t in "12"
    ],
    "KolektorSDD": [(f"kos0{n}/Part{{}}.jpg", f"kos0{n}/Part{{}}_label.bmp") for n in "12"],
    "magnetic tile": [(f"MT_{n}/Imgs/exp{{}}.jpg", f"MT_{n}/Imgs/exp{{}}.png") for n in ("Crack", "Free")],
    "CamVid, first release": [("701_StillsRaw_full/0001TP_{}.png", "LabeledApproved_full/0001TP_{}_L.png")],
    "Penn-Fudan": [("PNGImages/Ped{}.png", "PedMasks/Ped{}_mask.png")],
    "KITTI road": [("training/image_2/um_{}.png", "training/gt_image_2/um_road_{}.png")],
    "Potsdam": [("2_Ortho_RGB/top_2_{}_RGB.tif", "5_Labels_all/top_2_{}_label.tif")],
    "KITTI semantics": [("training/image_2/{}_10.png", "training/semantic/{}_10.png")],
    "RUGD": [("RUGD_frames-with-annotations/creek/c_{}.png", "RUGD_annotations/creek/c_{}.png")],
    "Keras": [("train_frames/img/{}.png", "train_masks/img/{}.png")],
    "iSAID": [("images/P{}.png", "Semantic_masks/images/P{}_instance_color_RGB.png")],
    "nnU-Net": [("imagesTr/case_{}_0000.png", "labelsTr/case_{}.png")],
    "LabelMe export": [("{}_json/img.png", "{}_json/label.png")],
    "Sen1Floods11": [("{}_S2Hand.tif", "{}_LabelHand.tif")],
    "other zero padding": [("raw/0{}.png", "labels/labels00000{}.png")],
    "sets with masks beside the images": [(f"{site}/{{}}.png", f"{site}/{{}}_L.png") for site in "ab"],
    "a folder for each sample": [("{0}/images/{0}.png", "{0}/masks/f00d.png")],
}


@pytest.mark.parametrize("templates", LAYOUTS.values(), ids=LAYOUTS)
def test_each_image_gets_its_own_mask(tmp_path, templates):
    numbers = build(tmp_path, templates)
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert not said(dataset.warnings, "Left out")


SPLIT_LAYOUTS = {
    "above": ("{s}/images/{{}}.jpg", "{s}/masks/{{}}.png", "train valid test"),
    "below": ("images/{s}/{{}}.jpg", "annotations/{s}/{{}}.png", "training validation testing"),
    "SegNet": ("crack_segmentation/{s}/{{}}.png", "crack_segmentation/{s}annot/{{}}.png", "train val test"),
    "Massachusetts": ("tiff/{s}/{{}}.tiff", "tiff/{s}_labels/{{}}.tif", "train val test"),
    "DeepCrack": ("{s}_img/{{}}.jpg", "{s}_lab/{{}}.png", "train val test"),
    "Crack500": ("{s}crop/{{}}.jpg", "{s}crop/{{}}.png", "train val test"),
    "GlaS": ("{s}_{{}}.bmp", "{s}_{{}}_anno.bmp", "train val testA"),
    "short names": ("{s}/images/{{}}.jpg", "{s}/masks/{{}}.png", "trn dev eval"),
    "LIP": ("TrainVal_images/{s}_images/{{}}.jpg", "TrainVal_labels/{s}_labels/{{}}.png", "train val test"),
    "deep": (
        "test_tubes/{s}/Urban/images_png/{{}}.png",
        "test_tubes/{s}/Urban/masks_png/{{}}.png",
        "Train Val Test",
    ),
}


@pytest.mark.parametrize(("image", "mask", "names"), SPLIT_LAYOUTS.values(), ids=SPLIT_LAYOUTS)
def test_splits_come_from_folder_names(tmp_path, image, mask, names):
    numbers = build(tmp_path, [(image.format(s=name), mask.format(s=name)) for name in names.split()])
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    for split, name in zip(("train", "val", "test"), names.split(), strict=True):
        assert dataset.splits[split].names == sorted(image.format(s=name).format(key) for key in KEYS)


def test_drive_takes_the_vessels_and_never_the_field_of_view(tmp_path):
    numbers = build(tmp_path, [("training/images/{}_training.tif", "training/1st_manual/{}_manual1.gif")])
    for key in KEYS:
        save(tmp_path / f"training/mask/{key}_training_mask.gif", marked(20))
        save(tmp_path / f"test/images/{key}_test.tif", photo(int(key)))
        save(tmp_path / f"test/mask/{key}_test_mask.gif", marked(20))
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert said(dataset.guesses, "1st_manual", "not those like")
    assert not dataset.warnings
    assert sizes(read(tmp_path, masks="*/mask"))["test"] == 3


@pytest.mark.parametrize("rival", ["annotations_instance/{}.png", "masks_color/{}.png", "masks/{}_color.png"])
def test_class_masks_win_over_other_renderings(tmp_path, rival):
    numbers = build(tmp_path, [("images/{}.jpg", "masks/{}.png")])
    for key in KEYS:
        save(tmp_path / rival.format(key), marked(20))
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert not dataset.warnings


def test_two_equally_likely_masks_need_a_choice(tmp_path):
    build(tmp_path, [("images/{}.jpg", "lung masks/{}.png")], KEYS[::-1])
    numbers = build(tmp_path, [("images/{}.jpg", "infection masks/{}.png")])
    message = refusal(tmp_path)
    assert "lung masks/1.png" in message and "infection masks/1.png" in message and "data.masks" in message
    assert_paired(read(tmp_path, masks="infection masks"), numbers)


def test_rival_masks_in_one_folder_are_never_joined(tmp_path):
    for key in KEYS:
        save(tmp_path / f"images/{key}.png", photo_for(key))
        save(tmp_path / f"masks/{key}_labelIds.png", stripes([7, 8]))
        save(tmp_path / f"masks/{key}_labelTrainIds.png", stripes([0, 1]))
    assert "several masks" in refusal(tmp_path)
    assert read(tmp_path, mask_pattern="*_labelIds.png").spec.classes == ("7", "8")


def test_a_set_in_two_file_formats_counts_once(tmp_path):
    kept = build(tmp_path, [("png_images/{}.png", "png_masks/{}.png")])
    build(tmp_path, [("jpeg_images/{}.jpg", "jpeg_masks/{}.png")])
    dataset = read(tmp_path)
    assert_paired(dataset, kept)
    assert said(dataset.guesses, "another file format", "3 images") and not dataset.warnings
    assert read(tmp_path, images="jpeg_images").everything.names[0] == "jpeg_images/1.jpg"


def test_davis_lists_videos_for_each_split(tmp_path):
    build(tmp_path, [(f"JPEGImages/{v}/{{}}.jpg", f"Annotations/{v}/{{}}.png") for v in ("bear", "camel")])
    save(tmp_path / "ImageSets/2017/train.txt", "bear\n")
    save(tmp_path / "ImageSets/2017/val.txt", "camel\n")
    assert read(tmp_path).splits["val"].names == [f"JPEGImages/camel/{key}.jpg" for key in KEYS]


def test_two_images_for_one_mask_need_a_choice(tmp_path):
    numbers = build(tmp_path, [("images/{}.jpg", "masks/{}.png")])
    save(tmp_path / "images/1.bmp", photo())
    assert "data.image_pattern" in refusal(tmp_path)
    assert_paired(read(tmp_path, image_pattern="*.jpg"), numbers)


def test_busi_joins_the_masks_of_one_image(tmp_path):
    build(
        tmp_path,
        [(f"{kind}/{kind} ({{}}).png", f"{kind}/{kind} ({{}})_mask.png") for kind in ("benign", "normal")],
    )
    second = np.zeros((H, W), bool)
    second[20:, 20:] = True
    save(tmp_path / "benign/benign (1)_mask_1.png", second)
    dataset = read(tmp_path)
    np.testing.assert_array_equal(mask_of(dataset), (marked(0) > 0) | second)
    assert len(dataset.everything) == 6 and not dataset.warnings


def test_mvtec_trains_on_its_only_labels(tmp_path):
    defects = [
        (f"bottle/test/{kind}/{{}}.png", f"bottle/ground_truth/{kind}/{{}}_mask.png")
        for kind in ("broken_large", "color")
    ]
    numbers = build(tmp_path, defects)
    for name in ("bottle/train/good/1.png", "bottle/train/good/2.png", "bottle/test/good/1.png"):
        save(tmp_path / name, photo_for(name))
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert set(dataset.splits) == {"train", "val"} and said(dataset.warnings, "3 images", "data.unpaired")
    with_good = read(tmp_path, unpaired="background")
    assert len(with_good.everything) == 9 and set(with_good.splits) == {"train", "val"}


def test_a_copy_of_everything_beside_the_splits_is_skipped(tmp_path):
    for index, split in enumerate(["train"] * 3 + ["val"] * 2):
        for base in (tmp_path, tmp_path / split):
            save(base / f"images/{index}.png", photo(index))
            save(base / f"masks/{index}.png", marked(index))
    assert sizes(read(tmp_path)) == {"train": 3, "val": 2}


def test_clutter_is_skipped(tmp_path):
    numbers = build(tmp_path, [("train/images/{}.jpg", "train/masks/{}.png")])
    for name in (".DS_Store", "train/masks/._1.png", "train/images/Thumbs.db", "__MACOSX/train/masks/1.png"):
        save(tmp_path / name, b"\0\5\x16\7")
    for name in (
        "train/visualizations/1.jpg",
        "train/masks_overlay/1.png",
        "test/images/7.jpg",
        "train/images/1_overlay.jpg",
    ):
        save(tmp_path / name, photo())
    (tmp_path / "val/images").mkdir(parents=True)
    (tmp_path / "train/loop").symlink_to(tmp_path)
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert not dataset.warnings


def test_unpaired_files_are_named_and_left_out(tmp_path):
    numbers = build(tmp_path, [("images/{}.jpg", "masks/{}.png")])
    save(tmp_path / "images/11.jpg", photo())
    save(tmp_path / "masks/100.png", marked(9))
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert said(dataset.warnings, "1 image without", "images/11.jpg")
    assert said(dataset.warnings, "1 mask without", "masks/100.png")
    used = read(tmp_path, unpaired="background")
    assert not mask_of(used, used.everything.names.index("images/11.jpg")).any()


def test_masks_never_pair_across_unrelated_folders(tmp_path):
    numbers = build(tmp_path, [("a/images/{}.jpg", "a/masks/{}.png")])
    save(tmp_path / "b/images/5.jpg", photo())
    save(tmp_path / "c/masks/5.png", marked(9))
    assert_paired(read(tmp_path), numbers)


def test_no_pairs_shows_what_is_there_and_settings_settle_it(tmp_path):
    numbers = build(
        tmp_path, [(f"{site}/A/left-{{}}.jpg", f"{site}/B/truck{{}}x.png") for site in ("north", "south")]
    )
    message = refusal(tmp_path)
    assert all(words in message for words in ("north/A/left-1.jpg", "data.masks"))
    assert_paired(
        read(tmp_path, images="*/A", masks="*/B", image_pattern="left-*", mask_pattern="truck*x.png"), numbers
    )
    assert "selects no file" in refusal(tmp_path, masks="C")


def test_the_user_may_name_folders_outside_the_root(tmp_path):
    build(tmp_path, [("photos/{}.jpg", "elsewhere/{}.png")])
    assert len(read(tmp_path / "photos", masks=str(tmp_path / "elsewhere")).everything) == 3


def test_a_missing_or_empty_folder(tmp_path):
    assert "does not exist" in refusal(tmp_path / "nowhere")
    assert "holds no files" in refusal(tmp_path)
    assert "is a file" in refusal(save(tmp_path / "a.txt", ""))


@pytest.mark.parametrize(
    "line",
    [
        "/SegNet/CamVid/{s} a/{k}.png /SegNet/CamVid/{s} b/{k}.png",
        "C:\\Users\\me\\{s} a\\{k}.jpg\tC:\\Users\\me\\{s} b\\{k}.png\r",
        '"./{s} a/{k}.jpg", "./{s} b/{k}.png"',
        "7;{s} a/{k}.jpg;{s} b/{k}.png;",
    ],
)
def test_lists_of_pairs(tmp_path, line):
    numbers = build(tmp_path, [(f"{s} a/{{}}.jpg", f"{s} b/{{}}.png") for s in "xy"])
    for split, s in (("train", "x"), ("val", "y")):
        save(tmp_path / f"{split}.txt", "\ufeff" + "\n".join(line.format(s=s, k=key) for key in KEYS))
    save(tmp_path / "trainval.txt", "\n".join(line.format(s=s, k=key) for key in KEYS for s in "xy"))
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert dataset.layout == "lists" and not dataset.warnings
    assert [Path(name).parent.name for name in dataset.splits["val"].names] == ["y a"] * 3


def test_a_csv_with_the_mask_first_and_a_split_column(tmp_path):
    numbers = build(tmp_path, [("a/{}.png", "b/{}.png")])
    rows = [
        f"b/{key}.png,a/{key}.png,{split}"
        for key, split in zip(KEYS, ("train", "train", "valid"), strict=True)
    ]
    save(tmp_path / "metadata.csv", "\n".join(["mask_path,image_path,split", *rows]))
    dataset = read(tmp_path)
    assert_paired(dataset, numbers)
    assert dataset.splits["val"].names == ["a/2.png"]


def test_a_listed_mask_that_is_missing_is_not_taken_from_another_split(tmp_path):
    build(tmp_path, [(f"{s}/{{}}.png", f"{s}annot/{{}}.png") for s in ("train", "val")])
    for s in ("train", "val"):
        save(tmp_path / f"{s}.txt", "\n".join(f"/x/{s}/{key}.png /x/{s}annot/{key}.png" for key in KEYS))
    (tmp_path / "trainannot/1.png").unlink()
    dataset = read(tmp_path)
    assert sizes(dataset) == {"train": 2, "val": 3} and said(dataset.warnings, "train/1.png")


def test_lists_of_names_give_the_splits(tmp_path):
    write_pairs(tmp_path, [stripes([1, 2, 3])] * 6)
    save(tmp_path / "annotations/trainval.txt", "#Image CLASS-ID\n000 1 1 1\n001 1 1 1\n002 2 1 1\n")
    save(tmp_path / "annotations/test.txt", "003 1 1 1\n004 1 1 1\n")
    dataset = read(tmp_path)
    assert dataset.splits["test"].names == ["images/003.png", "images/004.png"]
    assert len(dataset.everything) == 5 and said(dataset.warnings, "images/005.png")


@pytest.mark.parametrize("mask", ["{}.png", "{}_mask.png", "{}_L.png"])
def test_settings_choose_among_images_with_masks_beside_them(tmp_path, mask):
    build(tmp_path, [(f"{site}/{{}}.jpg", f"{site}/{mask}") for site in "ab"])
    for settings, names in (
        ({"images": "a"}, "a/1 a/10 a/2"),
        ({"image_pattern": "1*.jpg"}, "a/1 a/10 b/1 b/10"),
        ({"exclude": "b,10.*"}, "a/1 a/2"),
    ):
        assert read(tmp_path, **settings).everything.names == [f"{name}.jpg" for name in names.split()]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"exclude": "blurred"}, "data.exclude=blurred fits no file"),
        ({"exclude": "images"}, "data.exclude leaves none"),
        ({"image_pattern": "*.bmp"}, "data.image_pattern"),
        ({"mask_pattern": "road_*"}, "data.mask_pattern=road_* selects no file"),
        ({"line_width": 4}, "data.line_width=4 does not apply"),
        ({"class_from": "colour"}, "does not apply to mask files"),
        ({"images": "C:\\set\\images"}, "drive letter"),
        ({"classes": "C:\\set\\classes.txt"}, "drive letter"),
        ({"classes": "set/classes.txt"}, "is no file"),
    ],
)
def test_a_setting_that_cannot_apply_is_an_error(tmp_path, settings, words):
    assert words in refusal(write_pairs(tmp_path, [stripes([0, 1])] * 2), **settings)
