"""Guards that know no format. Each is shown to stop the run once the rule for a format is switched off."""

import pytest

from segcli.data.formats import FORMATS, cvat, geojson, records, via
from segcli.data.formats import coco as coco_format
from segcli.data.layouts import given_splits
from segcli.data.layouts.sample_list import save_list
from tests.data.helpers import (
    block,
    photo,
    pixels_of,
    read,
    refusal,
    said,
    save,
    sizes,
    write_pairs,
    write_photos,
)
from tests.data.test_formats import BIG, SOFA, coco, labelme, yolo_line
from tests.data.test_shapes import POINTS, RINGS, cvat_image, feature


def six_pairs(root):
    return write_pairs(root, [block(n) for n in range(6)])


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("train_test_split.yaml", "train: [0, 2, 3, 5]\ntest: [1, 4]"),
        (
            "sets.json",
            {"Training": ["000.png", "002.png", "003.png", "005.png"], "Test": ["001.png", "004.png"]},
        ),
        (
            "meta.csv",
            "row;file;set\n"
            + "".join(f"{5 - n};00{n}.png;{'test' if n % 3 == 1 else 'train'}\n" for n in range(6)),
        ),
    ],
)
def test_a_file_that_gives_splits_is_used_or_stops_the_run(tmp_path, monkeypatch, file, content):
    save(six_pairs(tmp_path) / file, content)
    assert read(tmp_path).splits["test"].names == ["images/001.png", "images/004.png"]
    monkeypatch.setattr(given_splits, "apply_table", lambda *arguments: False)
    assert said([refusal(tmp_path)], file, f"data.exclude={file}", "--save-list")
    assert "test" not in read(tmp_path, exclude=file).splits


def test_lists_of_splits_that_go_unread_stop_the_run(tmp_path, monkeypatch):
    save(six_pairs(tmp_path) / "val.txt", "001\n004")
    assert sizes(read(tmp_path)) == {"train": 4, "val": 2}
    monkeypatch.setattr(given_splits, "apply_lists", lambda tree, pairs, notes: pairs)
    assert "val.txt seems to give the images splits" in refusal(tmp_path)


def test_splits_that_contradict_the_folders_or_fit_no_numbering(tmp_path):
    save(six_pairs(tmp_path / "a") / "split.yaml", "train: [1, 2, 3, 4]\ntest: [5, 6]")
    assert "split.yaml seems to give" in refusal(tmp_path / "a")
    rows = "".join(f"00{n}.png,{'train' if n else 'holdout'}\n" for n in range(6))
    save(six_pairs(tmp_path / "c") / "meta.csv", "image,split\n" + rows)
    assert "meta.csv seems to give" in refusal(tmp_path / "c")
    for n, split in enumerate(("train", "train", "val")):
        save(tmp_path / f"b/{split}/images/p{n}.png", photo(n))
        save(tmp_path / f"b/{split}/masks/p{n}.png", block(n))
    save(tmp_path / "b/meta.csv", "id,split\np0,train\np1,test\np2,val")
    assert "puts train/images/p1.png in test" in refusal(tmp_path / "b")


@pytest.mark.parametrize(
    ("layout", "file", "content"),
    [
        ("coco", "coco.json", coco(["000.png"], [(7, [BIG])])),
        ("geojson", "shapes/000.geojson", feature(RINGS)),
        ("yolo", "shapes/000.txt", yolo_line(0, BIG)),
        (
            "cvat",
            "a.xml",
            f'<annotations><image name="000.png"><polygon label="a" {POINTS}/></image></annotations>',
        ),
        ("labelme", "images/000.json", labelme([SOFA])),
    ],
)
def test_a_file_that_gives_labels_is_used_or_stops_the_run(tmp_path, monkeypatch, layout, file, content):
    save(six_pairs(tmp_path) / file, content)
    assert said([refusal(tmp_path)], file, f"data.layout={layout}", "data.layout=folders")
    monkeypatch.delitem(FORMATS, layout)
    assert said([refusal(tmp_path)], file, "outlines are not read", "data.layout=folders")
    assert pixels_of(read(tmp_path, layout="folders"))["foreground"] == 600


def test_an_edited_list_and_predictions_in_the_folder_draw_no_stop(tmp_path):
    save_list(read(six_pairs(tmp_path)).everything.samples, tmp_path, tmp_path / "list.csv")
    save(tmp_path / "list.csv", (tmp_path / "list.csv").read_bytes().replace(b",val,", b",test,"))
    features = [feature(RINGS)]
    seal = {"classes": ["background", "a"], "digest": geojson.digest(features)}
    save(tmp_path / "out/000.geojson", {"features": features, "segcli": seal})
    save(tmp_path / "out/.segcli/manifest.jsonl", "")
    save(tmp_path / "out/more.png", block())
    dataset = read(tmp_path, unpaired="background")
    assert len(dataset.everything) == 6 and dataset.layout == "folders" and "test" not in dataset.splits
    assert said(dataset.guesses, "list.csv", "--data") and said(dataset.guesses, "uncorrected", "000.geojson")


def test_a_model_reads_its_own_data_beside_labels_that_it_never_used(tmp_path):
    trained = read(six_pairs(tmp_path))
    save(tmp_path / "coco.json", coco(["000.png"], [(7, [BIG])]))
    assert read(tmp_path, trained.spec).fingerprint == trained.fingerprint


def test_other_files_draw_no_stop(tmp_path):
    names = [f"00{n}.png" for n in range(6)]
    for file, content in {
        "README.txt": f"We train on {' '.join(names[:4])} and test on {' '.join(names[4:])}",
        "LICENSE": "Free.",
        "patients.csv": "image,age,weight\n" + "".join(f"{name},40,70.5\n" for name in names),
        "settings.yaml": "train: {epochs: 3}\nval: {every: 1}",
        "history.csv": "epoch,train,val\n" + "".join(f"{n},0.5,0.4\n" for n in range(6)),
        "boxes.json": coco(names, [(7, [])]),
        "boxes/000.txt": "0 0.5 0.5 0.2 0.2",
        "exposure/000.json": {"gain": [1, 2, 3, 4, 5, 6, 7]},
        "runs/a/metrics.jsonl": "{}",
        "runs/a/scores.json": {"train": names[:3], "test": names[3:]},
    }.items():
        save(tmp_path / file, content)
    dataset = read(six_pairs(tmp_path))
    assert len(dataset.everything) == 6 and "test" not in dataset.splits
    assert said(dataset.guesses, "No labels or splits are taken from 6 files", "boxes.json")


def test_the_fault_of_a_format_is_not_swallowed_for_a_looser_reading(tmp_path):
    document = coco(["a.png", "a.jpg"], [(7, [BIG])])
    document["images"][1]["id"] = 0
    save(tmp_path / "coco.json", document)
    save(tmp_path / "a.jpg", photo(0))
    save(tmp_path / "a.png", block())
    assert "have the same id" in refusal(tmp_path)
    assert pixels_of(read(tmp_path, layout="folders"))["foreground"] == 100


def test_a_format_that_cannot_be_parsed_is_not_passed_over(tmp_path):
    save(six_pairs(tmp_path) / "a.xml", '<annotations><image name="000.png"')
    assert said([refusal(tmp_path)], "a.xml: not valid XML", "data.layout=folders")


def turned_coco(root):
    document = coco(["p0.png"], [(7, [BIG]), (90, [])])
    document["annotations"][1]["attributes"] = {"rotation": 30}
    save(write_photos(root, 1) / "coco.json", document)


def stepped_video(root):
    save(root / "frame_000000.png", photo())
    task = "<meta><task><size>1</size><frame_filter>step=10</frame_filter></task></meta>"
    save(
        root / "a.xml",
        f'<annotations>{task}<track label="a"><polygon frame="0" {POINTS}/></track></annotations>',
    )


def turned_ellipse(root):
    region = {"shape_attributes": {"name": "ellipse", "cx": 9, "cy": 9, "rx": 3, "ry": 6, "theta": 1}}
    save(write_photos(root, 1) / "via.json", {"p0": {"filename": "p0.png", "regions": [region]}})


@pytest.mark.parametrize(
    ("write", "module", "field"),
    [(turned_coco, coco_format, "rotation"), (stepped_video, cvat, "step"), (turned_ellipse, via, "theta")],
)
def test_stated_geometry_is_applied_or_refused(tmp_path, monkeypatch, write, module, field):
    def without_the_field(data, **fields):
        return records.geometry(data, **{name: kind for name, kind in fields.items() if name != field})

    write(tmp_path / "known")
    assert len(read(tmp_path / "known").everything) == 1
    monkeypatch.setattr(module, "geometry", without_the_field)
    write(tmp_path / "unknown")
    assert f"states {field}=" in refusal(tmp_path / "unknown")


def test_geometry_that_nobody_listed(tmp_path):
    assert "states flipX=true" in refusal(cvat_image(tmp_path, f'<polygon label="a" {POINTS} flipX="true"/>'))
    assert (
        pixels_of(read(cvat_image(tmp_path, f'<polygon label="a" {POINTS} flipX="false" scale="1"/>')))["a"]
        == 100
    )
