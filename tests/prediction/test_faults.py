"""Memory that runs out, runs that stop or overlap, and what earlier runs have left."""

import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from scripts.reliability.processes import wait_until
from tests.reliability.helpers import RENAME, before_call, fail, start

BLOCK = "segcli.prediction.segmenter.Block.labels"
PNG_SAVE = "PIL.Image.Image.save"
EARLIER = "results of an earlier run"
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and locks")


@pytest.fixture(autouse=True)
def photos(tiny_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name, image in zip("abc", sorted((tiny_data / "images").rglob("*.png")), strict=False):
        shutil.copy(image, f"in/{name}.png")


@pytest.fixture
def predict(cli, tiny_run):
    return lambda *arguments, out="out": cli("predict", tiny_run, *arguments, "--out", out)


def contents(folder="out"):
    files = filter(Path.is_file, (path for path in Path(folder).rglob("*") if ".segcli" not in path.parts))
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def allocate_too_much():
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(
    "fault",
    [
        (allocate_too_much,),
        (fail, MemoryError()),
        (fail, torch.OutOfMemoryError("CUDA")),
        (fail, Exception("[ONNXRuntimeError] : 1 : FAIL : Failed to allocate memory for requested buffer")),
    ],
)
def test_memory_that_runs_out_costs_one_image(predict, fault):
    with before_call(BLOCK, 2, *fault):
        done = predict("in", "--probabilities")
    assert done.code == 1 and "b.png: memory ran out. Predict it with --tile 256" in done.err
    assert set(contents()) == {"a.png", "c.png", "probabilities/a.npy", "probabilities/c.npy"}
    assert predict("in/b.png", "--probabilities", "--tile", 256).code == 0


def test_images_predicted_in_pairs_give_the_same_files_and_a_bad_one_costs_only_itself(predict, monkeypatch):
    Path("in/b2.png").write_bytes(Path("in/b.png").read_bytes()[:60])
    threads, flags = torch.get_num_threads(), ("in", "--objects", "--confidence")
    alone = predict(*flags, out="alone")
    monkeypatch.setattr("segcli.prediction.job.MIN_PAIRED_FILES", 2)
    paired = predict(*flags, out="paired")
    assert alone.code == paired.code == 2 and "b2.png" in paired.err
    assert contents("paired") == contents("alone") and {"a.png", "b.png", "c.png"} < set(contents("paired"))
    assert torch.get_num_threads() == threads


def test_another_fault_is_not_taken_for_memory(predict):
    with before_call(BLOCK, 2, fail, RuntimeError("a bug")), pytest.raises(RuntimeError, match="a bug"):
        predict("in")


@pytest.mark.parametrize("moment", [(BLOCK, 1), (PNG_SAVE, 1), (PNG_SAVE, 2)])
def test_ctrl_c_during_an_image_keeps_its_earlier_results(predict, moment):
    flags = ("in/a.png", "--probabilities", "--confidence")
    assert predict(*flags).code == 0
    before = contents()
    with before_call(*moment, fail, KeyboardInterrupt()):
        done = predict(*flags, "--flip")
    assert done.code == 130 and EARLIER in done.err
    assert contents() == before


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("rename", [1, 2])
def test_ctrl_c_between_files_leaves_no_probabilities_of_another_mask(predict, earlier, rename):
    if earlier:
        assert predict("in/a.png", "--probabilities").code == 0
    with before_call(RENAME, rename, fail, KeyboardInterrupt()):
        assert predict("in/a.png", "--probabilities", "--flip").code == 130
    assert set(contents()) <= {"a.png"}
    assert predict("in/a.png", "--probabilities", "--flip").code == 0


@posix_only
def test_a_second_run_waits_its_turn_and_clears_up_after_a_killed_one(tiny_run):
    command = ("predict", tiny_run, "in", "--out", "out", "--probabilities")
    Path("out/probabilities").mkdir(parents=True)
    Path("out/probabilities/.partial-mine.npy").touch()
    with start(*command, hooks=[(BLOCK, 2, time.sleep, 600)]) as first:
        wait_until(lambda: Path("out/a.png").exists() and len(contents()) == 4, "the second image")
        before = contents()
        with start(*command, "--flip") as second:
            wait_until(lambda: "Waiting for another" in second.output, "the second run")
            assert contents() == before
            first.kill()
            assert second.wait() == 0
    results = {file for name in "abc" for file in (f"{name}.png", f"probabilities/{name}.npy")}
    assert set(contents()) == {*results, "probabilities/.partial-mine.npy"}


def test_results_that_a_run_does_not_replace_are_named_and_kept(predict):
    assert EARLIER not in predict("in", "--probabilities", "--overlays", "--areas").err
    shutil.copy("in/a.png", "out/mine.png")
    before = contents()
    Path("in/b.png").write_text("damaged")
    done = predict("in/a.png", "in/b.png", "--overlays", "--flip")
    assert done.err.partition(EARLIER)[2].replace(os.sep, "/").splitlines()[1:5] == [
        "  out/areas/areas.csv",
        "  out/b.png and 1 other",
        "  out/overlays/b.png and 1 other",
        "  out/probabilities/a.npy and 2 others",
    ]
    assert set(contents()) == set(before)
    assert EARLIER not in predict("in/a.png", out="empty").err


def test_a_run_that_replaces_every_result_does_not_warn(predict):
    tags = [(33550, "d", 3, (0.5, 0.5, 0.0), True)]
    tifffile.imwrite("in/map.tif", np.asarray(Image.open("in/a.png")), extratags=tags)
    everything = ("--overlays", "--confidence", "--probabilities", "--geotiff", "--areas")
    for flags, warns in (everything, False), (["--flip"], True), (everything, False):
        done = predict("in", *flags)
        assert (done.code, EARLIER in done.err) == (0, warns), done.err


@pytest.mark.parametrize("file", ["probabilities/a.npy", "geotiff/a.tif", "areas/areas.csv"])
def test_a_users_file_beside_an_earlier_mask_is_not_overwritten(predict, file):
    assert predict("in", "--probabilities").code == 0
    mine = Path("out", file)
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    done = predict("in", f"--{mine.parent.name}")
    assert (done.code, mine.read_text()) == (2, "mine")
    assert f"{mine} exists and is not an earlier prediction" in done.err
    mine.rename("moved")
    assert predict("in", f"--{mine.parent.name}").code == 0


def test_images_and_results_may_be_on_different_drives(predict, monkeypatch):
    monkeypatch.setattr("os.path.relpath", lambda *_: fail(ValueError("path is on another mount")))
    assert [predict("in").code for _ in range(2)] == [0, 0]
