"""A file, or a folder of files, for each object."""

import numpy as np
import pytest

from tests.data.helpers import block, mask_of, photo_for, pixels_of, read, refusal, said, save

COUNTS = (1, 2, 3, 2)


def cell(image, number):
    """The objects of one image touch, and no two images have the same."""
    return block(2 + 4 * number, 2 + 3 * image, 4, 255)


def build(root, image, mask, counts=COUNTS):
    for n, count in enumerate(counts):
        save(root / image.format(n=n), photo_for(image.format(n=n)))
        for k in range(count):
            save(root / mask.format(n=n, k=k), cell(n, k))
    return root


def assert_objects(dataset, counts=COUNTS):
    assert len(dataset.everything) == len(counts)
    for n, sample in enumerate(dataset.everything.samples):
        cells = [cell(n, k) > 0 for k in range(counts[n])]
        np.testing.assert_array_equal(mask_of(dataset, n) > 0, np.any(cells, 0))
        if len(cells) > 1:
            numbers = sample.objects(dataset.spec)
            assert len({tuple(np.unique(numbers[covered])) for covered in cells}) == len(cells)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/p{n}.jpg", "masks/p{n}_object{k}.png"),
        ("p{n}.jpg", "p{n}_object{k}.png"),
        ("images/p{n}.png", "masks/p{n}_{k:05}.png"),
        ("images/{n}.png", "masks/{n}_{k}.png"),
        ("images/{n:03}.png", "masks/{n:03}/{k:03}.png"),
        ("images/well {n}.png", "masks/Well {n}/cell{k}.png"),
        ("train/images/p{n}.png", "train/masks/p{n}/p{n}_{k}.png"),
        ("test/dent/{n:03}.png", "ground_truth/dent/{n:03}/{k:03}.png"),
        ("p{n}/images/p{n}.png", "p{n}/masks/f00d{k}.png"),
    ],
)
def test_each_image_gets_its_own_objects(tmp_path, image, mask):
    dataset = read(build(tmp_path, image, mask))
    assert_objects(dataset)
    assert dataset.spec.classes == ("background", "foreground") and not dataset.warnings


def test_objects_may_outnumber_the_labelled_images(tmp_path):
    build(tmp_path, "images/{n}.png", "masks/{n}/{k}.png", (4, 3, 0, 0, 0, 0))
    assert_objects(read(tmp_path), (4, 3))


def test_numbered_class_folders_are_not_images(tmp_path):
    build(tmp_path, "images/{n}.png", "masks/{k}/{n}.png", (2, 2, 2, 2))
    assert list(pixels_of(read(tmp_path)).values())[-2:] == [64, 64]


def test_copies_of_a_photo_are_not_its_objects(tmp_path):
    for name in ("a.png", "a (1).png", "a_2.png"):
        save(tmp_path / name, photo_for(name))
    assert "No image with labels" in refusal(tmp_path)


@pytest.mark.parametrize(("delimiter", "start"), [(",", ""), (";", "\ufeff")])
def test_darwin_lists_the_class_of_each_object(tmp_path, delimiter, start):
    build(tmp_path, "images/p{n}.png", "masks/p{n}_{k:05}.png")
    rows = [("image_id", "mask_id", "class_name")]
    rows += [(f"p{n}", f"p{n}_{k:05}", "weed" if k else "crop") for n in range(4) for k in range(COUNTS[n])]
    lines = [delimiter.join(row) for row in rows]
    table = save(tmp_path / "instance_mask_annotations.csv", start + "\r\n".join(lines))
    dataset = read(tmp_path)
    assert_objects(dataset)
    assert pixels_of(dataset) == {"background": 2944, "crop": 64, "weed": 64}
    save(table, "\n".join(lines[:-1]))
    assert "gives no class for masks/p3_00001.png" in refusal(tmp_path)


def test_bids_skips_the_mask_that_combines_the_classes(tmp_path):
    axon, myelin = block(value=255), block(20, 10, 5, 255)
    for n in range(2):
        name = f"sub-{n}/micr/sub-{n}_sample-a_SEM"
        save(tmp_path / f"{name}.png", photo_for(name))
        for kind, mask in (("axon", axon), ("myelin", myelin), ("axonmyelin", axon + myelin // 2)):
            save(tmp_path / f"derivatives/labels/{name}_seg-{kind}-manual.png", mask)
    dataset = read(tmp_path)
    assert pixels_of(dataset) == {"background": 1286, "axon": 200, "myelin": 50}
    assert said(dataset.guesses, "combine", "axonmyelin") and not dataset.warnings


@pytest.mark.parametrize("sequences", [("01",), ("01", "02")])
def test_tracking_markers_are_neither_masks_nor_images(tmp_path, sequences):
    for sequence in sequences:
        for n in range(4):
            save(tmp_path / f"{sequence}/t{n:03}.tif", photo_for(f"{sequence}{n}"))
            save(tmp_path / f"{sequence}_GT/TRA/man_track{n:03}.tif", block(side=1, dtype=np.uint16))
        for n in (1, 3):
            save(tmp_path / f"{sequence}_GT/SEG/man_seg{n:03}.tif", block(top=n, dtype=np.uint16))
    dataset = read(tmp_path)
    assert dataset.everything.names == [f"{s}/t{n:03}.tif" for s in sequences for n in (1, 3)]
    np.testing.assert_array_equal(mask_of(dataset, 1), block(top=3))


def test_several_values_in_a_mask_of_one_class_are_a_doubt(tmp_path):
    build(tmp_path, "images/p{n}.png", "masks/cell/p{n}.png", (1,) * 4)
    save(tmp_path / "masks/dust/p0.png", block(20, 20, 3))
    save(tmp_path / "masks/cell/p1.png", cell(1, 0) // 255 + cell(1, 1) // 127)
    assert "cell/p1.png holds several values" in refusal(tmp_path)
    dataset = read(tmp_path, class_from="folder")
    assert pixels_of(dataset)["cell"] == 80
    assert len(np.unique(dataset.everything.samples[1].objects(dataset.spec))) == 3


@pytest.mark.parametrize(
    ("name", "encoding"), [("蚕肠皇料", "utf-8"), ("Käfer", "cp1252"), ("Käfer", "utf-16")]
)
def test_class_names_survive_the_encoding(tmp_path, name, encoding):
    build(tmp_path, "images/p{n}.png", "masks/p{n}_{k}.png")
    rows = [f"p{n},p{n}_{k},{'weed' if n else name}" for n in range(4) for k in range(COUNTS[n])]
    save(tmp_path / "objects.csv", "\n".join(["image_id,mask_id,class_name", *rows]).encode(encoding))
    assert pixels_of(read(tmp_path))[name] == 16
