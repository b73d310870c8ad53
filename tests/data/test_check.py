"""`segcli check`, the scan cache and the built-in set."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import segcli
from segcli.config.data import DataConfig
from segcli.data import open_dataset, scan, shapes
from tests.data.helpers import read, said, save, stripes, write_pairs


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "data/classes.txt", "road\n[red]car\x1b[2J\nsky")
    return write_pairs(tmp_path / "data", [stripes([0, 1, 1, 255])] * 4)


def test_json(cli, folder):
    found = cli("check", "--data", folder, "--json", "data.val_share=0").json()
    assert (found["layout"], found["channels"], found["classes"][0]) == ("folders", 3, "road")
    assert found["splits"] == {
        "train": {"images": 4, "pixels": [752, 1536, 0], "ignored": 784, "objects": None}
    }
    assert len(found["warnings"]) == 1 and "sky" in found["warnings"][0]


def test_text_shows_shares_and_guesses_and_keeps_names_as_text(cli, folder):
    finished = cli("check", "--data", folder)
    assert finished.code == 0 and "\x1b" not in finished.out + finished.err
    for words in ("32×24", "[red]car", "50.00%", "255 are ignored", "segcli train --data"):
        assert words in finished.out
    assert "sky" in finished.err


def test_problems_come_all_at_once_after_the_summary(cli, folder):
    save(folder / "images/001.png", b"")
    save(folder / "masks/002.png", stripes([0, 9]))
    finished = cli("check", "--data", folder)
    assert finished.code == 2 and "road" in finished.out and "Ready" not in finished.out
    assert "001.png: the file is empty" in finished.err and "002.png holds the label 9" in finished.err


def test_preview_lays_the_class_colours_over_the_images(cli, tmp_path):
    write_pairs(tmp_path / "data", [stripes([0, 1])], [np.zeros((24, 32, 3), np.uint8)])
    sheet = tmp_path / "sheet.png"
    assert (
        cli("check", "--data", tmp_path / "data", "--preview", sheet, "data.colors=#ff0000,#0000ff").code == 0
    )
    with Image.open(sheet) as picture:
        counts = {color: count for count, color in picture.getcolors(1 << 20)}
    assert min(counts[140, 0, 0], counts[0, 0, 140]) > 20_000
    assert cli("check", "--data", tmp_path / "data", "--preview", tmp_path / "sheet.doc").code == 2


def test_the_camvid_preset(cli, tmp_path):
    write_pairs(tmp_path, [stripes(list(range(12)), (8, 24))])
    found = cli("check", "--data", tmp_path, "--json", "data=camvid").json()
    assert (
        found["classes"][3] == "road" and found["colors"][3] == [128, 64, 128] and len(found["classes"]) == 11
    )
    assert found["splits"]["train"]["ignored"] == 20


@pytest.mark.parametrize(
    "setting",
    ["scale=0", "val_share=1", "fold=5", "groups=(", "layout=cocoa", "mask_pattern=x", "threshold=half"],
)
def test_impossible_settings(cli, folder, setting):
    finished = cli("check", "--data", folder, f"data.{setting}")
    assert finished.code == 2 and f"data.{setting}" in finished.err


def test_check_never_imports_torch(folder):
    code = (
        "import sys, segcli.cli as c\ntry: c.main(sys.argv[1:])\nfinally: assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, "check", "--data", folder], check=True, capture_output=True)


def test_only_changed_files_are_scanned_again(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(tmp_path / "cache"))
    before = sorted(folder.rglob("*"))
    first = read(folder)
    scanned, scan_pair = [], scan._scan_pair
    monkeypatch.setattr(
        scan, "_scan_pair", lambda pair, how: scanned.append(pair.images[0]) or scan_pair(pair, how)
    )
    assert read(folder).spec == first.spec and not scanned
    os.utime(save(folder / "masks/002.png", stripes([0, 2])), (1, 1))
    assert read(folder).everything.class_pixels[2, 2] > 0 and [Path(path).name for path in scanned] == [
        "002.png"
    ]
    assert sorted(folder.rglob("*")) == before


def test_a_damaged_or_unwritable_cache_only_costs_time(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(tmp_path / "cache"))
    spec = read(folder).spec
    (stored,) = (tmp_path / "cache/scans").iterdir()
    stored.write_bytes(stored.read_bytes()[:50])
    assert read(folder).spec == spec
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(stored))
    assert read(folder).spec == spec


def test_the_built_in_set_is_the_one_that_write_folder_saves(tmp_path, monkeypatch):
    monkeypatch.setattr(shapes, "COUNTS", {"train": 3, "val": 1})
    built_in, saved = open_dataset(DataConfig()), read(shapes.write_folder(tmp_path, 3))
    train = built_in.splits["train"]
    assert (
        saved.spec.classes == built_in.spec.classes
        and train.ignored.all()
        and train.class_pixels.any(0).all()
    )
    for ours, theirs in zip(train.load(2), saved.everything.load(2), strict=True):
        assert (ours == theirs).all()


def test_the_manual_lists_every_setting():
    manual = (Path(__file__).parents[2] / "docs/data.md").read_text(encoding="utf-8")
    assert [
        field.name for field in dataclasses.fields(DataConfig) if f"`data.{field.name}`" not in manual
    ] == []


def test_the_list_of_splits(cli, folder):
    lines = [line.split("\t") for line in cli("check", "--data", folder, "--list").out.splitlines()]
    splits = cli("check", "--data", folder, "--list", "--json").json()["splits"]
    assert lines == [[name, file] for name in ("train", "val") for file in splits[name]["files"]]
    assert sorted(file for _, file in lines) == [f"images/00{n}.png" for n in range(4)]


@pytest.mark.parametrize("mistake", ["data.masks=nowhere", "data.scale=0", "--preview=x.doc"])
def test_json_on_an_early_error(cli, folder, mistake):
    finished = cli("check", "--data", folder, "--json", mistake)
    found = json.loads(finished.out)
    assert finished.code == 2 and found["splits"] == {} and mistake.partition("=")[0] in found["problems"][0]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks.")
def test_processes_scan_as_threads_do(tmp_path):
    write_pairs(tmp_path / "data", [stripes([0, 1 + index % 2]) for index in range(120)])
    save(tmp_path / "data/masks/077.png", b"damaged")
    program = (
        "import os, sys, segcli.cli, segcli.data.workers as workers; workers.decoding_threads = lambda: 2;"
        "os.register_at_fork(before=lambda: print('forked', file=sys.stderr)); segcli.cli.main()"
    )
    command = [sys.executable, "-c", program, "check", "--json", "--data", str(tmp_path / "data")]
    cache = {"SEGCLI_CACHE_DIR": str(tmp_path / "cache")}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | cache)
    assert done.stderr.count("forked") == 2
    forked = json.loads(done.stdout)
    assert forked == segcli.check(tmp_path / "data")
    assert said(forked["problems"], "077.png") and sum(s["images"] for s in forked["splits"].values()) == 119
