"""Large images in the cache of tiles. Here every image counts as large."""

import errno
import json
import os
import pickle
import shutil
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from scripts.reliability.kill_check import differences
from segcli import disk_cache, store
from segcli.config import compose
from segcli.data import IGNORE, TiledImage, open_dataset
from segcli.data.samples import Sample
from segcli.disk_cache import DiskCache
from segcli.errors import UserError
from segcli.files import PARTIAL_PREFIX
from segcli.models.dense import reflect
from segcli.models.geometry import Geometry
from segcli.training.sampling import tiles
from segcli.training.sampling.augment import cut, pixel_of_class
from segcli.training.sampling.batches import Batches
from segcli.training.targets.store import Store, count_pixels
from tests.conftest import TINY

HEIGHT, WIDTH, COUNT = 90, 141, 4


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SEGCLI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tiles, "MIN_PIXELS", 1)
    monkeypatch.setattr(tiles, "decoding_threads", lambda: 1)
    monkeypatch.setattr(disk_cache, "RESERVE_BYTES", 0)
    return tmp_path / "cache/tiles"


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each pair that is decoded after the scan."""
    pairs, arrays = [], Sample.arrays
    monkeypatch.setattr(Sample, "arrays", lambda self, spec: pairs.append(self) or arrays(self, spec))
    return pairs


def write_set(root, dtype="uint8", bands=3):
    """Class 2 is one pixel that the coarse search misses, and some pixels are ignored."""
    random = np.random.default_rng(0)
    for name in ("images", "masks"):
        (root / name).mkdir(parents=True)
    for number in range(COUNT):
        low, high = {"uint8": (0, 255), "int16": (-900, 900)}.get(dtype, (0, 60000))
        image = random.uniform(low, high, (HEIGHT, WIDTH, bands)).astype(dtype)
        tifffile.imwrite(
            root / f"images/{number}.tif",
            image.squeeze(),
            photometric="rgb" if bands == 3 else "minisblack",
            planarconfig="contig" if bands > 1 else None,
        )
        mask = np.kron(random.choice([0, 0, 1, 255], (9, 47)), np.ones((10, 3))).astype(np.uint8)
        mask[33 + 4 * number, 65] = 2
        Image.fromarray(mask).save(root / f"masks/{number}.png")
    (root / "classes.txt").write_text("ground\nfield\nspeck\n")
    return root


@pytest.fixture
def data(tmp_path):
    return write_set(tmp_path / "data")


@pytest.fixture
def three_cores(monkeypatch):
    monkeypatch.setattr(tiles, "_threads", lambda: 3)


def opened(root, *settings):
    """The split without any cache, and with tiles."""
    config = compose([*TINY, "data.val_share=0", "data.cache_mb=0", *settings], data_dir=root)
    dataset = open_dataset(config.data)
    plain = dataset.splits["train"]
    tiled = tiles.tiled(plain, plain.spec.scale)
    return SimpleNamespace(
        plain=plain, tiled=tiled, config=config, warnings=tiles.describe_tiles(tiled, None)[1]
    )


def assert_same_images(run):
    for index in range(len(run.plain)):
        torch.testing.assert_close(run.tiled.load_scaled(index), run.plain.load_scaled(index), rtol=0, atol=0)


def age(folder):
    for file in folder.iterdir():
        os.utime(file, (1, 1))


@pytest.mark.parametrize(
    ("dtype", "bands", "settings", "stored_bytes"),
    [
        ("uint8", 3, [], 1),
        ("uint8", 3, ["augment.rotate=true", "augment.scale_range=[0.2,2]"], 1),
        ("uint8", 1, ["data.scale=0.6"], 1),
        ("uint16", 3, [], 2),
        ("uint16", 3, ["data.scale=0.6"], 4),
        ("int16", 1, [], 2),
        ("float32", 7, [], 4),
    ],
)
def test_crops_are_the_same_and_each_image_is_decoded_once(
    tmp_path, folder, decoded, dtype, bands, settings, stored_bytes
):
    run = opened(write_set(tmp_path / "data", dtype, bands), "augment.rare_classes=0.6", *settings)

    def crops(split):
        batches = Batches(split, split.spec, run.config, (40, 48), Geometry(1, 0, 2, 8))
        return [batches[first][:2] for first in range(0, 40, 4)]

    found = crops(run.tiled), crops(pickle.loads(pickle.dumps(run.tiled)))
    assert len(decoded) == COUNT
    torch.testing.assert_close(found, [crops(run.plain)] * 2, rtol=0, atol=0)
    pixels = run.plain.load_scaled(0)[1].numel()
    assert all(1 < file.stat().st_size / pixels - bands * stored_bytes < 1.6 for file in folder.iterdir())


def test_idle_cores_store_other_images_meanwhile(data, folder, decoded, three_cores):
    run = opened(data)
    run.tiled.open_scaled(2)
    assert len(list(folder.iterdir())) == 3
    for index in range(COUNT):
        run.tiled.open_scaled(index)
    assert len(decoded) == COUNT
    assert_same_images(run)


def test_an_image_that_breaks_during_a_run_is_named_at_its_own_turn(data, three_cores):
    run = opened(data)
    (data / "images/0.tif").write_bytes(b"")
    run.tiled.open_scaled(2)
    with pytest.raises(UserError, match=r"0\.tif: the file is empty"):
        run.tiled.open_scaled(0)


def test_threads_keep_to_the_cap_together(data, folder, monkeypatch, three_cores):
    make_room = DiskCache.make_spare_room
    monkeypatch.setattr(DiskCache, "make_spare_room", lambda *given: (make_room(*given), time.sleep(0.02))[0])
    monkeypatch.setenv("SEGCLI_CACHE_GB", str(2.1 * HEIGHT * WIDTH * 4 / 1e9))
    assert_same_images(opened(data))
    assert len(list(folder.iterdir())) == 1


def test_a_crop_on_a_rare_class_reads_only_its_window(data):
    run = opened(data)
    run.tiled.open_scaled(0)
    image, mask = run.tiled.open_scaled(0)
    tracemalloc.start()
    found = pixel_of_class(mask, 2, np.random.default_rng(0)), cut(image, mask, (20, 40), (10, 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found[0] == (33, 65) and peak < HEIGHT * WIDTH
    assert pixel_of_class(mask, 3, np.random.default_rng(0)) is None


@pytest.mark.parametrize("start", [-12, -2, 0, 3, 4])
@pytest.mark.parametrize("side", [1, 4, 25])
def test_a_window_is_cut_as_from_the_whole_reflected_image(start, side):
    image = torch.arange(35).view(1, 7, 5)
    padded = reflect(reflect(image, 1, 30, 30), 2, 30, 30)
    labels = torch.nn.functional.pad(image[0], [30] * 4, value=IGNORE)
    window = slice(30 + start, 30 + start + side)
    found = cut(image, image[0], (start, start), (side, side))
    assert torch.equal(found[0], padded[:, window, window]) and torch.equal(found[1], labels[window, window])


def test_a_later_run_decodes_only_what_has_changed(data, decoded):
    assert_same_images(opened(data))
    # The same size and the same time of modification.
    before = (file := data / "images/1.tif").stat()
    tifffile.imwrite(file, tifffile.imread(file)[::-1], photometric="rgb", planarconfig="contig")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    shutil.copy(data / "masks/0.png", data / "masks/3.png")
    run = opened(data)
    decoded.clear()
    for index in range(COUNT):
        run.tiled.open_scaled(index)
    assert [pair.images[0][-5:] for pair in decoded] == ["1.tif", "3.tif"]
    assert_same_images(run)


@pytest.mark.parametrize("setting", ["data.remap=2:1", "data.scale=0.5", "data.channels=1"])
def test_other_settings_get_other_tiles(data, setting):
    assert_same_images(opened(data))
    assert_same_images(opened(data, setting))


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_photo_is_stored_upright(data, orientation):
    assert_same_images(opened(data))
    upright, exif = tifffile.imread(file := data / "images/0.tif"), Image.Exif()
    exif[274] = orientation
    file.unlink()
    Image.fromarray(np.rot90(upright, {3: 2, 6: 1}[orientation])).save(file.with_suffix(".png"), exif=exif)
    image, _ = opened(data, "data.exif=true").tiled.open_scaled(0)
    assert isinstance(image, TiledImage)
    assert np.array_equal(image[:, :, :].permute(1, 2, 0), upright)
    if orientation == 3:  # The mask fits either way.
        assert_same_images(opened(data, "data.exif=false"))


def test_shapes_that_are_edited_during_a_run_do_not_mislead_the_next(data):
    def annotate(right):
        shape = [[5, 5, right, 5, right, 50, 5, 50]]
        coco = {
            "images": [
                {"id": n, "file_name": f"{n}.tif", "height": HEIGHT, "width": WIDTH} for n in range(4)
            ],
            "annotations": [
                {"id": n, "image_id": n, "category_id": 1, "segmentation": shape} for n in range(4)
            ],
            "categories": [{"id": 1, "name": "box"}],
        }
        (data / "labels.json").write_text(json.dumps(coco))

    shutil.rmtree(data / "masks")
    (data / "classes.txt").unlink()
    annotate(40)
    running = opened(data)
    annotate(80)
    assert_same_images(running)
    assert_same_images(opened(data))


@pytest.mark.parametrize("damage", ["a pixel", "the index", "cut short", "empty", "zeros", "gone"])
def test_a_damaged_file_is_written_again(data, folder, damage):
    run = opened(data)
    run.tiled.open_scaled(0)
    (file,) = folder.iterdir()
    whole, run = file.read_bytes(), opened(data)
    file.unlink()
    if damage != "gone":
        damaged = {
            "a pixel": whole[:300] + bytes([whole[300] ^ 1]) + whole[301:],
            "the index": whole.replace(b"141", b"140"),
            "cut short": whole[:-100],
            "empty": b"",
            "zeros": bytes(len(whole)),
        }
        file.write_bytes(damaged[damage])
    assert_same_images(run)
    run.tiled.open_scaled(0)
    assert file.read_bytes() == whole


def test_a_set_past_the_cap_keeps_its_first_images_and_warns(data, folder, decoded, monkeypatch):
    monkeypatch.setenv("SEGCLI_CACHE_GB", str(2.7 * HEIGHT * WIDTH * 4 / 1e9))
    run, other = opened(data), opened(data, "data.scale=0.9")
    assert "SEGCLI_CACHE_GB=1," in run.warnings[-1] and "2 of the 4" in run.warnings[-1]
    for _ in range(3):
        for index in range(COUNT):
            run.tiled.open_scaled(index)
    assert len(decoded) == 2 + 3 * 2
    kept = set(folder.iterdir())
    assert_same_images(run)
    assert_same_images(other)  # Nor does a run at the same time take their place.
    assert set(folder.iterdir()) == kept
    age(folder)
    assert_same_images(other)
    assert not kept & set(folder.iterdir())
    assert sum(file.stat().st_size for file in folder.parent.glob("*/*")) <= disk_cache.cap()


@pytest.mark.parametrize(("images", "kept"), [(0.9, 0), (1.7, 1), (3.8, 3)])
def test_the_warning_counts_the_images_that_then_fit(data, folder, monkeypatch, images, kept):
    monkeypatch.setenv("SEGCLI_CACHE_GB", str(images * HEIGHT * WIDTH * 4 / 1e9))
    run = opened(data)
    assert_same_images(run)
    assert f"{kept} of the 4" in run.warnings[-1] and len(list(folder.glob("*"))) == kept


def test_features_displace_tiles_but_tiles_displace_only_unused_features(monkeypatch):
    monkeypatch.setattr(disk_cache, "CAP_BYTES", 3300)
    scans, features, tiled = map(DiskCache, ("scans", "features", "tiles"))
    for cache in (scans, features, tiled):
        cache.save(cache.file("a"), [np.zeros(750, np.uint8)])
    age(scans.folder)
    features.save(features.file("b"), [np.zeros(750, np.uint8)])
    assert features.file("a").exists() and not tiled.file("a").exists()
    assert not tiled.make_spare_room(1000)
    age(features.folder)
    assert not tiled.make_spare_room(2500) and len(list(features.folder.iterdir())) == 2
    assert tiled.make_spare_room(2000) and not any(features.folder.iterdir()) and scans.file("a").exists()


def test_a_file_counts_while_it_is_written_and_goes_first_if_its_writer_was_killed(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "CAP_BYTES", 3000)
    cache = DiskCache("tiles")
    with cache.streaming(cache.file("a"), 2000) as stream:
        stream.write(bytes(500))
        assert not cache.make_spare_room(1000) and not cache.file("a").exists()
    (left := folder / f"{PARTIAL_PREFIX}0-0.tiles").write_bytes(bytes(2000))
    age(folder)
    assert cache.make_spare_room(1000) and not left.exists() and cache.file("a").stat().st_size == 500


def test_tiles_leave_room_on_the_disk(data, folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "RESERVE_BYTES", 10**15)
    run = opened(data)
    assert_same_images(run)
    assert "0 of the 4" in run.warnings[-1] and "SEGCLI_CACHE_DIR" in run.warnings[-1] and not folder.exists()


def test_a_failed_write_warns_once_and_leaves_nothing(data, folder, monkeypatch, capsys, three_cores):
    def fail(stream, *_):
        stream.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(store, "write", fail)
    assert_same_images(opened(data))
    assert capsys.readouterr().err.count("No space left") == 1 and not any(folder.iterdir())


@pytest.mark.parametrize("cap", ["8GB", "0", "nan"])
def test_a_cap_that_is_no_size_is_refused(data, monkeypatch, cap):
    monkeypatch.setenv("SEGCLI_CACHE_GB", cap)
    with pytest.raises(UserError, match=f"SEGCLI_CACHE_GB={cap} is not a size"):
        opened(data)


def test_small_images_stay_out_of_the_cache(data, folder, monkeypatch):
    monkeypatch.setattr(tiles, "MIN_PIXELS", HEIGHT * WIDTH + 1)
    assert_same_images(opened(data))
    assert not folder.exists()


def test_a_run_with_workers_and_validation_ends_as_one_without_tiles(
    cli, data, folder, tmp_path, monkeypatch
):
    def train(name, *settings):
        given = (*TINY, "train.max_steps=6", "data.scale=0.5", *settings)
        finished = cli("train", "--data", data, "--out", tmp_path / name, *given)
        assert finished.code == 0, finished.err
        return finished.err

    assert "4 large images" in train("tiled", "train.workers=2")
    assert len(list(folder.glob("[!.]*"))) == COUNT
    monkeypatch.setattr(tiles, "MIN_PIXELS", 10**9)
    assert "large image" not in train("plain")
    assert not differences(tmp_path / "tiled", tmp_path / "plain")


def test_filled_masks_get_tiles_of_their_own(data, folder, tmp_path):
    run, targets, mask = opened(data), Store(tmp_path / "targets"), np.ones((HEIGHT, WIDTH), np.int16)
    assert_same_images(run)
    targets.add("0", mask)
    filled = targets.filled(run.tiled, ["0"], {"0": count_pixels(mask, 3)})
    assert filled.load(0)[1].eq(1).all() and len(list(folder.iterdir())) == COUNT + 1
