"""`segcli label`: in Chromium from an unlabelled folder to a trained run, and its parts without a browser."""

import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import tifffile
from PIL import Image

import segcli
from scripts.benchmarks.browser import CHROMIUM, Painter, chromium, server
from scripts.benchmarks.labelling import stones
from segcli import hub
from segcli.config.data import DataConfig
from segcli.data import Painted, open_dataset
from segcli.errors import JobError, UserError
from segcli.labelling.page import edits
from segcli.labelling.page.assistant import Assistant
from segcli.labelling.page.pictures import Display, View
from segcli.labelling.page.server import Actions
from segcli.labelling.page.store import Store
from segcli.labelling.settings import settings
from tests.conftest import TINY
from tests.labelling.test_audit import ENCODER

in_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
OFFLINE = {"HF_HUB_OFFLINE": "1"}
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(5):
        stones(number, (96, 96)).save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


def store_of(folder, out=None):
    return Store(DataConfig(root=str(folder), val_share=0), out)


def paint(store, image, name, points, edit="", radius=2):
    change = partial(edits.stroke, points=points, radius=radius, value=store.value_of(name) if name else 0)
    store.edit(image, edit or repr((name, points)), change)


def blank(size=(40, 40)):
    return Painted(
        "a.png", ["background", "cell"], False, np.zeros(size, np.uint8), np.zeros(size, np.uint16)
    )


@in_browser
def test_from_an_unlabelled_folder_to_a_trained_run(browser, cli, photos, tmp_path):
    (photos / "0-broken.png").write_bytes(b"broken")
    (photos / "4.png").rename(photos / f"{MARKUP}.png")
    before, page, errors = {file: file.read_bytes() for file in photos.iterdir()}, browser.new_page(), []
    page.on("pageerror", errors.append)
    with server(photos, *ENCODER, env=os.environ | OFFLINE) as (_, address):
        user = Painter(page, address)
        assert "0-broken.png: not an image" in page.inner_text("#alert")
        page.fill("#new-class", MARKUP)
        page.keyboard.press("Enter")
        page.wait_for_selector("#classes [data-key='2']")
        for number in range(3):
            user.drag("1", [(0.1, 0.05), (0.9, 0.12)])
            user.drag("2", [(0.48, 0.5), (0.52, 0.5)])
            user.saved()
            user.predicted()
            if number < 2:
                page.keyboard.press("Enter")
                page.wait_for_selector("#strip .done[aria-pressed=true]")
                page.keyboard.press("n")
                user.seconds("keydown", "picture")
                user.predicted()  # before any stroke on this image
        page.click("#finish")
        page.wait_for_selector("#ending[open]")
        assert page.inner_text("#counts").startswith("2 accepted and 1 with strokes")
        assert (page.locator("img").count(), page.locator("#strip .unreadable").count(), errors) == (0, 1, [])
        arguments = shlex.split(page.inner_text("#command"))[1:]
    assert before == {file: file.read_bytes() for file in photos.iterdir()}
    finished = cli(*arguments, "--out", tmp_path / "run", *TINY, "train.max_steps=60", "train.lr=0.01")
    assert finished.code == 0, finished.err
    model = segcli.load(tmp_path / "run")
    found = model.predict(stones(9, (96, 96)))
    assert (model.classes, found[46:50, 46:50].min(), found[:8].mean() < 0.1) == (
        ["background", MARKUP],
        1,
        True,
    )


@in_browser
@pytest.mark.slow
def test_no_stroke_is_lost_without_weights_to_a_second_tab_or_to_a_killed_server(browser, photos, tmp_path):
    def rows():
        return np.flatnonzero(Painted.decode(tmp_path / "photos-labels/masks/0.png").classes[:, 48]) // 24

    tabs, environment = browser.new_context(), os.environ | OFFLINE | {"HF_HUB_CACHE": str(tmp_path / "none")}
    with server(photos, env=environment, stderr=subprocess.PIPE) as (process, address):
        first, second = Painter(tabs.new_page(), address), Painter(tabs.new_page(), address)
        for user, height in ((first, 0.1), (second, 0.35), (second, 0.6)):
            user.drag("1", [(0.2, height), (0.8, height)])
            user.saved()
        second.page.keyboard.press("Control+z")
        second.seconds("keydown", "labels")
        second.saved()
        assert set(rows()) == {0, 1}
        second.wait("document.getElementById('hint').textContent.includes('Painting and saving work')")
        if sys.platform == "linux":  # A disk that is full for a while, with both tabs holding the undo.
            psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (10, psutil.RLIM_INFINITY))
            second.drag("1", [(0.2, 0.6), (0.8, 0.6)])
            second.page.keyboard.press("Control+z")
            for user in (first, second):
                user.wait("document.getElementById('alert').textContent.includes('Free some space')")
            psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (psutil.RLIM_INFINITY,) * 2)
            first.saved(), second.saved()
            assert set(rows()) == {0, 1}
    first.drag("1", [(0.2, 0.85), (0.8, 0.85)])
    first.wait("document.getElementById('alert').textContent.startsWith('Cannot save')")
    first.page.close()
    with server(photos, env=environment) as (_, address):
        Painter(tabs.new_page(), address).wait("!localStorage.length")
    assert set(rows()) == {0, 1, 3}


def test_the_server_needs_its_token_and_host_and_keeps_to_its_folders(photos, tmp_path):
    stones(0).save(tmp_path / "private.png")
    (photos / "link.png").symlink_to(tmp_path / "private.png")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def status(url, values=None, **headers):
        try:
            return opener.open(
                urllib.request.Request(url, values and json.dumps(values).encode(), headers)
            ).status
        except urllib.error.HTTPError as error:
            return error.code

    with server(photos) as (_, address):
        root, token = address.split("?token=")
        assert root.startswith("http://127.0.0.1:")
        assert [status(url) for url in (address, root, f"{root}?token=x", f"{root}main.js")] == [
            200,
            403,
            403,
            404,
        ]
        assert status(address, Host="example.org") == 400
        assert (status(f"{root}{token}/main.js"), status(f"{root}{token}/%2e%2e/server.py")) == (200, 404)
        names = ("0.png", "../private.png", str(tmp_path / "private.png"), "link.png")
        assert [status(f"{root}{token}/thumbnail", {"image": name}) for name in names] == [200, 400, 400, 400]
        assert status(f"{root}x/thumbnail", {"image": "0.png"}) == 404


def test_painting_and_saving_import_no_torch(photos):
    program = f"""import sys
from segcli.labelling.page import assistant, server, store
from segcli.labelling.settings import settings
config = settings("label", {str(photos)!r}, [])
actions = server.Actions(assistant.Assistant(store.Store(config.data, None), config, None), "")
actions.stroke("", "0.png", "", "a", [(5, 5)], 2)
actions.picture("0.png", server.View((0, 0, 9, 9), (9, 9)), server.Display())
assert actions.state("0.png")["statuses"] and "torch" not in sys.modules"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_folder_that_is_not_the_pages_own_is_refused(cli, photos, tiny_data, tmp_path):
    store = store_of(photos, tmp_path / "busy")
    (other := tmp_path / "other").mkdir()
    (other / "notes.txt").write_text("mine")
    shutil.copytree(tiny_data, tmp_path / "data")
    refusals = {
        photos / "labels": "within each other",
        other: "holds other files",
        tmp_path / "data": "not written by segcli label",
        store.out: "Another segcli label",
    }
    for out, words in refusals.items():
        finished = cli("label", photos, "--out", out)
        assert finished.code == 2 and words in " ".join(finished.err.split())


def test_a_stroke_in_pieces_is_one_step_and_undoing_all_leaves_no_file(photos):
    store = store_of(photos)
    paint(store, "0.png", "a", [(10, 10), (20, 10)], "one")
    paint(store, "0.png", "a", [(20, 10), (30, 10)], "one")
    paint(store, "0.png", None, [(20, 10)])
    assert store.labels("0.png").classes[10, [12, 20, 28]].tolist() == [1, 0, 1]
    store.step("0.png", "undo"), store.step("0.png", "undo")
    assert not store.complete and not list(store.out.glob("*/*"))
    store.step("0.png", "redo")
    assert Painted.decode(store.out / "masks/0.png").classes[10, 10:30].all()


def test_an_undo_that_two_tabs_send_counts_once(photos):
    actions = Actions(Assistant(store := store_of(photos), settings("label", photos, []), None), "")
    for row in (10, 30):
        actions.stroke(f"stroke {row}", "0.png", str(row), "a", [(10, row)], 2)
    actions.step("undo", "0.png", "undo"), actions.step("undo", "0.png", "undo")
    assert store.labels("0.png").classes[[10, 30], 10].tolist() == [1, 0]


def test_an_object_outlined_again_leaves_no_rim():
    labels = blank()
    for rows in (slice(0, 10), slice(1, 10), slice(9, 20)):
        edits.add_object(labels, (rows, slice(0, 10)), np.ones((rows.stop - rows.start, 10), bool), 2)
    assert labels.objects[[0, 1, 9], 0].tolist() == [0, 1, 2] and not labels.classes[0].any()


def test_namesakes_stay_apart_and_a_renamed_class_outlasts_a_restart(photos):
    stones(7, (96, 96)).save(photos / "0.jpg")
    store = store_of(photos)
    paint(store, "0.png", "tpyo", [(10, 10)])
    paint(store, "0.jpg", "b", [(50, 50)])
    store.rename_class("tpyo", "typo")
    out = store.out
    store.ownership.release()
    store = store_of(photos)
    assert (store.classes, store.complete) == (["typo", "b"], {"0.png": False, "0.jpg": False})
    assert (out / "images/0-2.jpg").read_bytes() == (photos / "0.jpg").read_bytes()
    assert store.labels("0.jpg").classes[50, 50] == 2
    stones(8, (96, 96)).save(photos / "0.png")
    with pytest.raises(UserError, match="painted on another image"):
        paint(store, "0.png", "b", [(5, 5)])


def test_accept_drops_specks_and_fringes_and_keeps_strokes_and_objects():
    labels, predicted = blank(), np.ones((40, 40), np.uint8)
    predicted[3:17, 3:27] = predicted[25:35, 5:15] = predicted[30:32, 30:32] = 2
    for left in (5, 15):
        edits.add_object(labels, np.s_[5:15, left : left + 10], np.ones((10, 10), bool), 2)
    edits.stroke(labels, [(36.5, 5.5)], 0.5, 2)
    edits.accept(labels, edits.Proposal(predicted, 0 * predicted), background=1)
    labels = Painted.decode(io.BytesIO(labels.encode()))
    assert labels.complete and labels.classes.all() and ((labels.objects > 0) == (labels.classes == 2)).all()
    assert sorted(np.bincount(labels.objects.ravel())[1:]) == [1, 100, 100, 100]


def test_a_filled_speck_and_a_mended_edge_join_the_models_object():
    labels, objects = blank(), np.zeros((40, 40), np.uint16)
    objects[5:25, 5:25] = 1
    objects[10, 10] = 0
    edits.stroke(labels, [(26, 10), (26, 20)], 2, 2)
    edits.accept(labels, edits.Proposal(np.uint8(1 + objects), objects), background=1)
    assert labels.objects[[10, 15], [10, 26]].tolist() == [1, 1] and labels.objects.max() == 1


def test_given_labels_are_mended_into_the_new_folder(tiny_data, tmp_path):
    shutil.copytree(tiny_data, data := tmp_path / "data")
    store, given = store_of(data), open_dataset(DataConfig(root=str(data))).everything
    assert store.source.names == given.names and all(store.complete.values())
    paint(store, given.names[0], store.classes[2], [(4, 4)], radius=3)
    store.copy_given_labels()
    mended = open_dataset(DataConfig(root=str(store.out))).everything
    assert mended.spec.classes == given.spec.classes and mended.load(0)[1][4, 4] == 2
    assert all(mended.load(n)[1][8:].equal(given.load(n)[1][8:]) for n in range(len(given)))
    store.rename_class(store.classes[1], "renamed")
    store.ownership.release()
    assert store_of(data).classes == store.classes


def test_a_deep_image_is_stretched_and_its_bands_are_chosen(tmp_path):
    (folder := tmp_path / "deep").mkdir()
    ramp = np.tile(np.arange(1000, 1064, dtype=np.uint16), (64, 1))
    tifffile.imwrite(
        folder / "a.tif", np.dstack([ramp] * 4 + [ramp.T]), photometric="minisblack", planarconfig="contig"
    )
    photo = store_of(folder).source.photo("a.tif")
    drawn = photo.draw(photo.fitted(64 * 64), Display((0, 4, 0), white=0.5))
    assert (drawn[0, [0, 40], 0].tolist(), drawn[[0, 40], 0, 1].tolist()) == ([0, 255], [0, 255])


def test_a_models_objects_are_accepted_as_predict_numbers_them(tiny_run, tiny_data, tmp_path):
    shutil.copytree(tiny_data / "images", folder := tmp_path / "new")
    assistant = Assistant(store_of(folder), settings("label", folder, ENCODER), tiny_run)
    # The background thread ends once it has loaded, since Python aborts if it exits during a network's pass.
    assistant._prepare_one = Mock(side_effect=JobError("loaded"))
    assistant.predict("0003.png")
    assistant._thread.join()
    assert assistant.problem.endswith("loaded")
    assert not assistant.predict("0003.png").objects.any()
    spec = replace(assistant.segmenter.spec, instances=True)
    assistant.segmenter = replace(assistant.segmenter, spec=spec)
    proposal, model = assistant.predict("0004.png"), segcli.load(tiny_run)
    assert (proposal.classes == model.predict(folder / "0004.png") + 1).all() and not assistant.store.complete
    areas = sorted(record["pixels"] for record in model.objects(folder / "0004.png"))
    assert areas and sorted(np.bincount(proposal.objects.ravel())[1:]) == areas


def test_without_the_extra_the_outline_tool_says_how_to_get_it(photos, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assistant = Assistant(store_of(photos), settings("label", photos, ENCODER), None)
    with pytest.raises(UserError, match=r"pip install '\.\[outline\]'"):
        assistant.encode("0.png", View((0, 0, 96, 96), (96, 96)), Display())


@in_browser
def test_a_box_outlines_an_object_and_a_further_click_replaces_it(browser, photos, tmp_path):
    pytest.importorskip("transformers")
    if not hub._downloaded("facebook/sam2.1-hiera-tiny"):
        pytest.skip("needs SAM's weights")
    truth = np.hypot(*np.mgrid[-48:48, -48:48] + 0.5) < 20
    Image.fromarray(np.uint8(40 + 160 * truth)).save(photos / "0.png")
    with server(photos, "--classes", "disc", *ENCODER, env=os.environ | OFFLINE) as (_, address):
        user = Painter(browser.new_page(), address)
        user.drag("o", [(0.28, 0.28), (0.72, 0.72)])
        user.page.wait_for_selector("#strip .painted", timeout=120_000)
        with user.page.expect_response("**/outline"):
            user.page.mouse.click(*user.place((0.1, 0.1)), button="right")
    found = Painted.decode(tmp_path / "photos-labels/masks/0.png").objects
    assert found.max() == 1 and ((found > 0) != truth).sum() < 0.1 * truth.sum()
