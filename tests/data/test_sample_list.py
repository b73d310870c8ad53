"""The list that `check --save-list` writes, and lists that users write, as --data."""

import csv
import shutil

import numpy as np
import pytest

from segcli.data.layouts.sample_list import save_list
from segcli.errors import UserError
from tests.data.helpers import block, photo, pixels_of, read, refusal, said, save, write_pairs, write_photos
from tests.data.test_formats import BIG, SOFA, coco, labelme, yolo_line
from tests.data.test_shapes import RINGS, feature


def masks_with_a_table(root):
    save(write_pairs(root, [block(n) for n in range(4)]) / "info/classes.txt", "soil\nweed")


def file_per_class(root):
    for n in range(3):
        save(write_photos(root, 3) / f"masks/cat/p{n}.png", block(n, value=255))
        save(root / f"masks/dog/p{n}.png", block(20, n, 5, 255))


def file_per_band(root):
    for n in range(3):
        save(root / f"masks/t{n}.png", block(n))
        for index, band in enumerate(("red", "nir")):
            save(root / f"images/t{n}_{band}.png", photo(n)[..., index])


def stack(root):
    save(root / "images/a.tif", np.stack([photo(n)[..., 0] for n in range(6)]))
    save(root / "masks/a.tif", np.stack([block(n) for n in range(6)]))


def lone_scene(root):
    write_pairs(root, [np.tile(block(), (24, 24))])


def coco_file(root):
    save(write_photos(root) / "coco.json", coco(["0a1b2c3d-p0.png", "p1.png"], [(7, [BIG])]))


def yolo_project(root):
    save(write_photos(root, 3) / "data.yaml", "names: [bed, sofa]")
    for n in range(2):
        save(root / f"labels/p{n}.txt", yolo_line(n, BIG))


def layers(root):
    save(write_photos(root, 1) / "roads.geojson", feature(RINGS))
    save(root / "=roofs.geojson", feature(RINGS + 11))


def summary(dataset):
    splits = {name: (split.names, split.class_pixels.tolist()) for name, split in dataset.splits.items()}
    return dataset.spec.classes, dataset.spec.channels, dataset.spec.band_files, splits


@pytest.mark.parametrize("place", ["data/list.csv", "elsewhere/deep/list.csv"])
@pytest.mark.parametrize(
    "write",
    [masks_with_a_table, file_per_class, file_per_band, stack, lone_scene, coco_file, yolo_project, layers],
)
def test_a_saved_list_reads_as_its_folder(tmp_path, write, place):
    write(tmp_path / "data")
    found = read(tmp_path / "data")
    save_list(found.everything.samples, tmp_path / "data", tmp_path / place)
    listed = read(tmp_path / place)
    assert summary(listed) == summary(found) == summary(read(tmp_path / "data"))
    save_list(listed.everything.samples, tmp_path / place, tmp_path / "again.csv")
    moved = shutil.move(tmp_path, tmp_path.with_name(tmp_path.name + "-moved"))
    assert summary(read(f"{moved}/again.csv")) == summary(found)


@pytest.mark.parametrize(("delimiter", "encoding"), [(";", "cp1252"), ("\t", "utf-16"), (",", "utf-8")])
def test_a_list_that_a_spreadsheet_edited(tmp_path, delimiter, encoding):
    masks_with_a_table(tmp_path / "data")
    samples, path = read(tmp_path / "data").everything.samples, tmp_path / "list.csv"
    samples[0].group = "=Zoë+1"
    save_list(samples, tmp_path / "data", path)
    save_list(samples, tmp_path / "data", path)
    header, *rows = csv.reader(path.read_text("utf-8-sig").splitlines())
    assert header[:4] == ["image", "labels", "split", "group"] and rows[0][3] == "'=Zoë+1"
    for row, split in zip(rows, ("Test", "train", "validation", "train"), strict=True):
        row[2] = split
    rows[2][header.index("folder")] = ""
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows[2::-1], [""] * len(header)])
    dataset, edited = read(path), path.read_bytes()
    assert {name: split.names for name, split in dataset.splits.items()} == {
        "test": ["images/000.png"],
        "train": ["images/001.png"],
        "val": ["images/002.png"],
    }
    assert dataset.spec.classes == ("soil", "weed") and dataset.splits["test"].samples[0].group == "=Zoë+1"
    with pytest.raises(UserError, match="not a list as segcli saved it"):
        save_list(samples, tmp_path / "data", path)
    assert path.read_bytes() == edited


def test_a_list_written_by_hand(tmp_path):
    write_photos(tmp_path, 5, "x")
    save(tmp_path / "y/first.png", block(value=255))
    save(tmp_path / "y/second.json", labelme([SOFA]))
    save(tmp_path / "y/all.json", coco(["p2.png"], [(7, [BIG])]))
    rows = [
        "x\\p0.png,y/first.png,,a,sofa",
        f"{tmp_path}/x/p1.png,y/second.json,,a",
        "x/p2.png,y/all.json,,b",
    ]
    rows += ["x/p3.png,background,,b", "x/p4.png,"]
    dataset = read(save(tmp_path / "mine.csv", "\n".join(["Image,Labels,Split,Group,Class", *rows])))
    assert pixels_of(dataset)["sofa"] == 100 + 2 * 384 and len(dataset.everything) == 4
    assert said(dataset.guesses, "having no labels", "line 6")
    assert [len({sample.group for sample in split.samples}) for split in dataset.splits.values()] == [1, 1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,b\n1,2", "image,labels,split,group"),
        ("image,labels\nimages/000.png,masks/9.png", "line 2: there is no file `masks/9.png`"),
        ("image,labels,split\nimages/000.png,masks/000.png,trian", "line 2: `trian` is no split"),
        ("image,labels\nimages/000.png,masks/000.png\nimages/000.png,masks/001.png", "line 3"),
        ("image,labels\nimages/000.png,coco.json", "no entry for 000.png"),
        ("image,labels\nimages/000.png,list.csv", "neither a mask nor"),
        ("image,labels\nimages/000.png,", "no row has labels"),
    ],
)
def test_mistakes_in_a_list(tmp_path, text, words):
    save(write_pairs(tmp_path, [block()] * 2) / "coco.json", coco(["other.png"], [(7, [BIG])]))
    assert words in refusal(save(tmp_path / "list.csv", text))


def test_a_list_with_titles_of_its_own(tmp_path):
    rows = [f"images/00{n}.png,masks/00{n}.png,{'train' if n else 'test'}" for n in range(4)]
    write_pairs(tmp_path, [block(n) for n in range(4)])
    dataset = read(save(tmp_path / "list.csv", "\n".join(["image_path,mask_path,Set", *rows])))
    assert dataset.splits["test"].names == ["images/000.png"]


def test_a_refusal_offers_the_list(tmp_path):
    assert said([refusal(write_photos(tmp_path))], "image,labels,split,group", "--save-list")
