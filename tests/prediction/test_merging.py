"""A folder of results that is used again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.data.helpers import block, save
from tests.objects.conftest import predict  # noqa: F401
from tests.objects.helpers import picture_of, rows
from tests.reliability.helpers import before_call, fail, start

FLAGS = ("--objects", "--areas", "--annotations", "coco")
TABLES = ("out/objects/objects.csv", "out/objects/summary.csv", "out/areas/areas.csv")
COCO = Path("out/coco/annotations.json")
RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def run(predict):  # noqa: F811
    for side, name in enumerate("abc", 3):
        save(Path(f"in/{name}.png"), picture_of(block(side=side)))
    return predict


def stems(table):
    return sorted({Path(row["image"]).stem for row in rows(table)})


def contents():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}


def test_a_second_run_adds_its_images_and_replaces_only_their_rows(run):
    assert run("in/a.png", "in/b.png", *FLAGS).code == 0
    save(Path("in/b.png"), picture_of(block(side=9)))
    assert run(Path("in/b.png").absolute(), "in/c.png", *FLAGS).code == 0
    assert [row["pixels"] for row in rows()] == ["9", "81", "25"]
    assert [len(rows(table)) for table in TABLES] == [3, 6, 9]
    coco = json.loads(COCO.read_text())
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    areas = {each["id"]: (names[each["image_id"]], each["area"]) for each in coco["annotations"]}
    assert list(areas.values()) == [("a.png", 9), ("b.png", 81), ("c.png", 25)]


def test_edits_are_kept_or_the_run_stops_first(run):
    assert run("in/a.png", "in/b.png", *FLAGS).code == 0
    header, first, second = Path(TABLES[0]).read_text().splitlines()
    Path(TABLES[0]).write_text(f'\ufeff{header},note\n{first},"dust,\nperhaps"\n{second},\n', "utf-8")
    coco = json.loads(COCO.read_text())
    coco["annotations"][0]["attributes"], coco["licenses"] = {"checked": True}, ["mine"]
    COCO.write_text(json.dumps(coco, indent=2))
    assert run("in/b.png", "in/c.png", *FLAGS).code == 0
    assert [row["note"] for row in rows()] == ["dust,\nperhaps", "", ""]
    merged = json.loads(COCO.read_text())
    assert (merged["annotations"][0], merged["licenses"]) == (coco["annotations"][0], ["mine"])
    before = contents()
    for flags in FLAGS[:1], FLAGS[2:]:
        done = run("in", *flags)
        assert (done.code, "a.png has been edited" in done.err, contents()) == (2, True, before)


@pytest.mark.parametrize("change", [lambda text: text.replace(",", ";"), lambda text: text + '"open'])
def test_a_table_that_cannot_be_merged_stops_the_run(run, change):
    assert run("in/a.png", "--objects").code == 0
    Path(TABLES[0]).write_text(change(Path(TABLES[0]).read_text()))
    before = contents()
    assert (run("in/b.png", "--objects").code, contents()) == (2, before)


def test_images_with_more_bands_add_columns(run):
    save(Path("grey.png"), block(value=100))
    assert [run(image, "--objects").code for image in ("grey.png", "in/a.png", "in/b.png")] == [0, 0, 0]
    assert [(row["mean_1"], bool(row["mean_3"])) for row in rows()] == [("100.0", i > 0) for i in range(3)]
    assert run("grey.png", "--objects").code == 0


def test_an_interrupted_run_lists_the_images_that_it_finished(run):
    with before_call("segcli.prediction.segmenter.Block.labels", 3, fail, KeyboardInterrupt()):
        assert run("in", *FLAGS).code == 130
    assert stems(TABLES[0]) == ["a", "b"] == sorted(path.stem for path in Path("out").glob("*.png"))


def test_two_runs_at_once_both_reach_the_tables(run, tiny_run):
    a, b = (start("predict", tiny_run, f"in/{name}.png", "--out", "out", *FLAGS) for name in "ab")
    with a, b:
        assert (a.wait(), b.wait()) == (0, 0)
    assert stems(TABLES[1]) == stems(TABLES[2]) == ["a", "b"]
    assert len(json.loads(COCO.read_text())["images"]) == 2


def test_a_refused_run_leaves_nothing(run):
    save(Path("out/a.png"), np.zeros((2, 2), np.uint8))
    assert (run("in").code, [path.name for path in Path("out").iterdir()]) == (2, ["a.png"])


def test_a_folder_from_the_release_is_recognised_with_its_edits(predict):  # noqa: F811
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    flags = (*FLAGS, "--probabilities", "--overlays", "--annotations", "labelme")
    edited = Path("out/labelme/b.json")
    edited.write_text(edited.read_text() + " ")
    done = predict(Path("in/a.png").absolute(), *flags)
    assert done.code == 0, done.err
    assert stems(TABLES[2]) == ["a", "b"] and len(json.loads(COCO.read_text())["images"]) == 2
    assert len({row["image"] for row in rows(TABLES[1])}) == 2
    assert f"{edited} exists" in predict("in/b.png", *flags).err
    edited.unlink()
    assert predict("in/b.png", *flags).code == 0


def test_a_table_that_excel_holds_gets_a_new_version_beside_it(run, monkeypatch):
    assert run("in/a.png", "--areas").code == 0
    mine, replace = save(Path("out/areas/areas-new1.csv"), "mine"), Path.replace
    held = PermissionError("in use")
    held.winerror = 32
    monkeypatch.setattr(Path, "replace", lambda a, b: fail(held) if b.name == "areas.csv" else replace(a, b))
    done = run("in/b.png", "--areas")
    assert (done.code, "areas-new2.csv" in done.err, mine.read_text()) == (0, True, "mine")
    assert (stems(TABLES[2]), stems("out/areas/areas-new2.csv")) == (["a"], ["a", "b"])
