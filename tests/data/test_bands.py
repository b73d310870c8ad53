"""Bands, depths and transparency, and what a file states about its values."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from segcli.data import decode, model_input
from segcli.data.io import decoding
from segcli.errors import UserError
from tests.data.helpers import (
    H,
    W,
    block,
    conform,
    image_of,
    mask_of,
    paletted,
    photo,
    pixels_of,
    read,
    read_image,
    refusal,
    said,
    save,
    write_pairs,
    write_photos,
)

MASK = block()
CHANNELS = {"imagej": True, "metadata": {"axes": "CYX"}}
FIJI = {"description": "ImageJ=1.54f\n", "metadata": None}


def bands(seed, count=5):
    return np.random.default_rng(seed).integers(300, 4000, (count, H, W), np.uint16)


@pytest.fixture
def grey_model(tmp_path):
    return read(write_pairs(tmp_path / "grey", [MASK] * 2, [photo(n)[..., 0] for n in range(2)])).spec


@pytest.mark.parametrize(("setting", "chosen"), [(2, [1]), ([4, 1], [3, 0]), ("[1,2,5]", [0, 1, 4])])
@pytest.mark.parametrize("options", [CHANNELS, {}])
def test_the_model_sees_the_chosen_bands(tmp_path, setting, chosen, options):
    for n in range(2):
        path = save(tmp_path / f"images/{n}.tif", bands(n), **options)
        save(tmp_path / f"masks/{n}.png", MASK)
    dataset = read(tmp_path, bands=setting, val_share=0)
    spec = dataset.spec
    np.testing.assert_allclose(spec.mean, np.mean([bands(0), bands(1)], (0, 2, 3))[chosen], rtol=1e-4)
    for seen in (dataset.everything.load(1)[0], read_image(path, spec), conform(bands(1), spec)):
        np.testing.assert_array_equal(seen, bands(1)[chosen])
    assert read(tmp_path, spec, val_share=0).fingerprint == dataset.fingerprint
    with pytest.raises(UserError, match=r"has 1 band, but data\.bands asks for band"):
        conform(bands(1)[0], spec)


@pytest.mark.parametrize("setting", [0, "red", [1, -2], 1.5, []])
def test_bands_count_from_one(tmp_path, setting):
    assert "a number from 1" in refusal(tmp_path, bands=setting)


def test_grey_band_files_saved_as_rgb(tmp_path):
    for n in range(2):
        save(tmp_path / f"gt_{n}.png", MASK)
        for index, name in enumerate(("red", "green", "blue")):
            save(tmp_path / f"{name}_{n}.png", photo(n)[..., [index] * 3])
    np.testing.assert_array_equal(image_of(read(tmp_path), 1), photo(1))
    np.testing.assert_array_equal(image_of(read(tmp_path, bands=3), 1), photo(1)[..., 2:])


def test_three_label_planes_tagged_as_rgb(tmp_path):
    planes = np.stack([block(top=n) for n in range(3)])
    save(tmp_path / "images/z.tif", bands(0, 3), imagej=True, metadata={"axes": "ZYX"})
    save(tmp_path / "labels/z.tif", planes, photometric="rgb", planarconfig="separate")
    dataset = read(tmp_path, val_share=0)
    np.testing.assert_array_equal([mask_of(dataset, n) for n in range(3)], planes)
    np.testing.assert_array_equal(image_of(dataset, 2)[..., 0], bands(0, 3)[2])


def save_inverted(path, values):
    if path.suffix == ".png":
        return save(path, paletted(values, [(level,) * 3 for level in range(255, -1, -1)]))
    return save(path, values, photometric="miniswhite", **FIJI)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_an_inverting_table_shows_an_image_but_leaves_labels(tmp_path, suffix):
    save_inverted(tmp_path / f"images/0{suffix}", photo()[..., 0])
    save_inverted(tmp_path / f"masks/0{suffix}", MASK * 255)
    save(tmp_path / f"images/1{suffix}", photo(1)[..., 0])
    save(tmp_path / f"masks/1{suffix}", MASK * 255)
    dataset = read(tmp_path)
    assert pixels_of(dataset) == {"background": 1336, "foreground": 200}
    np.testing.assert_array_equal(image_of(dataset)[..., 0], 255 - photo()[..., 0])


@pytest.mark.parametrize(("rule", "suffix"), [("MINISWHITE", ".tif"), ("PALETTE", ".png")])
def test_a_statement_that_no_rule_applies_is_refused(tmp_path, monkeypatch, rule, suffix):
    save_inverted(write_photos(tmp_path, 1) / f"masks/p0{suffix}", MASK * 255)
    monkeypatch.delitem(decoding._COLOR_RULES, rule)
    assert f"p0{suffix}: states that its uint8 values are {rule}" in refusal(tmp_path)


def test_lab_is_not_taken_for_rgb(tmp_path):
    save(write_pairs(tmp_path, [MASK], image_suffix=".tif") / "images/000.tif", photo(), photometric="cielab")
    assert "CIELAB" in refusal(tmp_path)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_transparent_pixels_are_no_data(tmp_path, suffix):
    clear = block(0, 0, 4, 1) > 0
    images = [np.dstack([photo(n), ~clear * np.uint8(255)]) for n in range(2)]
    dataset = read(write_pairs(tmp_path, [MASK] * 2, images, image_suffix=suffix))
    assert dataset.spec.channels == 3
    np.testing.assert_array_equal(mask_of(dataset) == -1, clear)
    picture = decode(tmp_path / f"images/000{suffix}", decoding.Decoding())
    np.testing.assert_array_equal(model_input(picture, dataset.spec, "")[1], ~clear)
    as_data = read(tmp_path, channels=4)
    assert None not in pixels_of(as_data) and model_input(picture, as_data.spec, "")[1] is None


def test_infrared_in_alpha_is_not_transparency(tmp_path):
    images = [np.dstack([photo(n), photo(n + 2)[..., 0] // 4]) for n in range(2)]
    dataset = read(write_pairs(tmp_path, [MASK] * 2, images))
    assert None not in pixels_of(dataset) and said(dataset.guesses, "data.channels=4")
    np.testing.assert_array_equal(image_of(read(tmp_path, bands=[4, 1])), images[0][..., [3, 0]])


def test_a_grey_model_refuses_composites_but_takes_photos(tmp_path, grey_model):
    stains = np.dstack([MASK * 200, block(15, 9, 8, 90), 0 * MASK])
    composites = [
        save(tmp_path / "merged.png", stains),
        save(tmp_path / "two.tif", stains.transpose(2, 0, 1)[:2], **CHANNELS),
        save(tmp_path / "three.tif", photo().transpose(2, 0, 1), **CHANNELS),
    ]
    for path in composites:
        with pytest.raises(UserError, match=r"data\.bands"):
            read_image(path, grey_model)
    np.testing.assert_array_equal(read_image(composites[1], grey_model.with_bands((2,)))[0], stains[..., 1])
    night = (MASK[..., None] * (200, 120, 40) + 5).astype(np.uint8)
    grey = np.asarray(Image.fromarray(night).convert("L"))
    np.testing.assert_allclose(conform(night, grey_model)[0], grey, atol=1)


def test_twelve_bits_are_not_taken_for_sixteen(tmp_path, grey_model):
    grey = photo()[..., 0]
    np.testing.assert_array_equal(conform(grey * np.uint16(257), grey_model)[0], grey)
    for deeper in (grey * np.uint16(16), grey * np.float32(16), grey / 255):
        with pytest.raises(UserError, match="trained on values up to 255"):
            conform(deeper, grey_model)
    mixed = write_pairs(tmp_path / "mixed", [MASK] * 2, [grey * np.uint16(16), grey])
    assert "images/000.png" in refusal(mixed) and "images/000.png" in refusal(mixed, grey_model)


def test_a_photo_is_read_without_torch_or_map_libraries(tmp_path):
    script = f"""
import sys, pathlib
from segcli.data import DataSpec, Decoding, decode, model_input, pixel_size_of, rescale
path = pathlib.Path({str(save(tmp_path / "a.tif", photo()))!r})
spec = DataSpec(("a",), ((0, 0, 0),), 3, (0,) * 3, (1,) * 3, scale=0.5)
assert rescale(model_input(decode(path, Decoding()), spec, path)[0], spec).shape == (3, 12, 16)
assert pixel_size_of(path).unit == "px" and not {{"torch", "rasterio", "pyproj"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_fractions_among_sixteen_bits_are_refused(tmp_path):
    images = [bands(0)[0], bands(1)[0], bands(2)[0].astype(np.float32)]
    assert len(read(write_pairs(tmp_path, [MASK] * 3, images, image_suffix=".tif")).everything) == 3
    save(tmp_path / "images/002.tif", images[2] / 4095)
    assert "1 image (images/002.tif) have another depth" in refusal(tmp_path)
