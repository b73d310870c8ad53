"""Decoding images."""

import pickle
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from segcli.data import DataSpec, rescale
from segcli.display import to_display
from segcli.errors import UserError
from tests.data.helpers import (
    H,
    W,
    assert_stripes,
    conform,
    image_of,
    photo,
    read,
    read_image,
    refusal,
    said,
    save,
    stripes,
    write_pairs,
)

MASK = stripes([0, 1])


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("L", ".png"),
        ("LA", ".png"),
        ("1", ".png"),
        ("RGBA", ".png"),
        ("P", ".png"),
        ("CMYK", ".jpg"),
        ("CMYK", ".tif"),
        ("P", ".tif"),
        ("RGBA", ".tif"),
    ],
)
def test_other_modes_among_rgb(tmp_path, mode, suffix):
    write_pairs(tmp_path, [MASK] * 2)
    (tmp_path / "images/000.png").unlink()
    path = save(tmp_path / f"images/000{suffix}", Image.fromarray(photo()).convert(mode))
    dataset = read(tmp_path)
    assert dataset.spec.channels == 3
    with Image.open(path) as stored:
        np.testing.assert_array_equal(image_of(dataset), stored.convert("RGB"))


def test_the_channel_count_is_fixed_at_the_scan(tmp_path):
    spec = read(write_pairs(tmp_path / "grey", [MASK] * 2, [photo(n)[..., 0] for n in range(2)])).spec
    grey = np.asarray(Image.fromarray(photo()).convert("L"))
    assert (
        np.abs(read_image(save(tmp_path / "x.png", photo()), spec)[0].numpy() - grey.astype(int)).max() <= 1
    )
    assert read(write_pairs(tmp_path / "rgb", [MASK] * 2), channels=1).spec.channels == 1


def deep(seed, bands, dtype=np.uint16):
    return np.random.default_rng(seed).uniform(300, 4000, (H, W, bands)).astype(dtype)


@pytest.mark.parametrize(
    ("bands", "dtype", "options"),
    [
        (1, np.uint16, {}),
        (3, np.uint16, {"compression": "lzw"}),
        (4, np.uint16, {}),
        (6, np.int16, {}),
        (2, np.float32, {"photometric": "minisblack", "planarconfig": "contig"}),
        (5, np.float64, {"photometric": "minisblack", "planarconfig": "separate"}),
        (5, np.uint16, {"imagej": True, "metadata": {"axes": "CYX"}}),
    ],
)
def test_tiffs_keep_every_band_at_full_depth(tmp_path, bands, dtype, options):
    images = [deep(n, bands, dtype) for n in range(2)]
    planar = options.get("planarconfig") == "separate" or "imagej" in options
    for n, image in enumerate(images):
        save(tmp_path / f"images/{n}.tif", image.transpose(2, 0, 1) if planar else image.squeeze(), **options)
        save(tmp_path / f"masks/{n}.png", MASK)
    dataset = read(tmp_path, val_share=0)
    np.testing.assert_array_equal(image_of(dataset), images[0].astype(np.float32))
    np.testing.assert_allclose(dataset.spec.mean, np.mean(images, (0, 1, 2)), rtol=1e-4)
    np.testing.assert_allclose(dataset.spec.std, np.std(images, (0, 1, 2)), rtol=1e-4)
    assert np.asarray(to_display(dataset.everything.load(0)[0], dataset.spec)).std() > 30


def test_16_bit_colour_png(tmp_path):
    write_pairs(tmp_path, [MASK], [imagecodecs.png_encode(deep(0, 3))])
    np.testing.assert_array_equal(image_of(read(tmp_path)), deep(0, 3))


def test_16_bit_among_8_bit(tmp_path):
    grey = photo()[..., 0]
    dataset = read(write_pairs(tmp_path, [MASK] * 2, [grey * np.uint16(257), grey]))
    np.testing.assert_array_equal(image_of(dataset)[..., 0], grey)
    assert dataset.spec.mean == pytest.approx([grey.mean()]) and said(dataset.guesses, "16 bits")


def test_nan_becomes_the_mean(tmp_path):
    images = [deep(n, 3, np.float32) for n in range(2)]
    images[0][:4] = np.nan
    images[1][:] = np.inf
    dataset = read(write_pairs(tmp_path, [MASK] * 2, images, image_suffix=".tif"), val_share=0)
    np.testing.assert_allclose(image_of(dataset)[0, 0], images[0][4:].mean((0, 1)), rtol=1e-4)
    assert np.isfinite(image_of(dataset, 1)).all() and said(dataset.guesses, "NaN")


@pytest.mark.parametrize(("dtype", "value", "tag"), [(np.int16, -9999, "-9999"), (np.float32, -3.4e38, None)])
def test_no_data_stays_out_of_the_statistics(tmp_path, dtype, value, tag):
    image = np.full((H, W), 700, dtype)
    image[:9] = value
    save(tmp_path / "images/0.tif", image, extratags=[(42113, "s", 0, tag)] if tag else [])
    save(tmp_path / "masks/0.png", MASK)
    dataset = read(tmp_path)
    assert dataset.spec.mean == (700,) and (image_of(dataset) == 700).all()


def test_differing_band_counts_are_refused(tmp_path):
    message = refusal(
        write_pairs(tmp_path, [MASK] * 3, [deep(0, 6), deep(1, 6), deep(2, 5)], image_suffix=".tif")
    )
    assert "002.tif: has 5 channels, where 6" in message


@pytest.mark.parametrize("orientation", range(2, 9))
def test_exif_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = save(tmp_path / "images/0.jpg", photo(), exif=exif)
    with Image.open(path) as stored:
        upright = np.asarray(ImageOps.exif_transpose(stored))
        save(tmp_path / "masks/0.png", stripes([0, 1], upright.shape[:2]))
        assert orientation >= 5 or "data.exif=true; if it showed them as stored" in refusal(tmp_path)
        dataset = read(tmp_path, **({"exif": True} if orientation < 5 else {}))
        assert torch.equal(conform(stored, dataset.spec), read_image(path, dataset.spec))
    np.testing.assert_array_equal(image_of(dataset), upright)
    assert said(dataset.guesses, "EXIF", "1 image")
    save(tmp_path / "masks/0.png", MASK)
    assert orientation < 5 or "data.exif=false" in refusal(tmp_path)
    assert read_image(path, read(tmp_path, exif=False).spec).shape == (3, H, W)
    assert read(tmp_path, dataset.spec, exif=False).everything.sizes == [(H, W)]


def test_mixed_and_odd_sizes_keep_their_own(tmp_path):
    shapes = [(7, 5), (33, 61), (3, 90)]
    assert read(write_pairs(tmp_path, [stripes([0, 1], size) for size in shapes])).everything.sizes == shapes


def test_every_damaged_file_is_named_at_once(tmp_path):
    write_pairs(tmp_path, [MASK] * 7, image_suffix=".jpg")
    for name, kept in (
        ("images/000.jpg", 0.8),
        ("masks/000.png", 0),
        ("masks/001.png", 0.6),
        ("images/002.jpg", 0),
    ):
        content = (tmp_path / name).read_bytes()
        save(tmp_path / name, content[: int(len(content) * kept)])
    save(tmp_path / "images/003.jpg", "<html>")
    for n in (4, 5):
        (tmp_path / f"images/00{n}.jpg").unlink()
    pages = [Image.fromarray(photo(n)) for n in range(3)]
    save(tmp_path / "images/004.tif", pages[0], save_all=True, append_images=pages[1:])
    save(tmp_path / "images/005.tif", save(tmp_path / "images/005.tif", photo()).read_bytes()[:-500])
    lines = refusal(tmp_path).splitlines()
    assert lines[0].startswith("7 problems")
    for words in (
        "000.jpg: damaged",
        "000.png: the file is empty",
        "001.png: damaged",
        "003.jpg: not an image",
        "004.tif: a stack of 3",
        "005.tif: damaged",
    ):
        assert said(lines, words)


def test_pages_can_be_declared_bands(tmp_path):
    write_pairs(tmp_path, [MASK], [deep(0, 5).transpose(2, 0, 1)], image_suffix=".tif")
    assert "data.channels=5" in refusal(tmp_path)
    np.testing.assert_array_equal(image_of(read(tmp_path, channels=5)), deep(0, 5))


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_huge_images_are_refused_from_the_header(tmp_path, side):
    path = write_pairs(tmp_path, [MASK]) / "images/000.png"
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    save(path, content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert "past the limit of 250,000,000 pixels" in refusal(tmp_path)


def test_the_pixel_limit_holds_for_tiffs(tmp_path):
    assert "000.tif: 32×24 is past the limit" in refusal(
        write_pairs(tmp_path, [MASK], image_suffix=".tif"), max_pixels=700
    )


def test_scale_shrinks_only_what_the_model_sees(tmp_path):
    dataset = read(write_pairs(tmp_path, [stripes([0, 1, 2], (30, 45))]), scale=0.4)
    (image, mask), (small, small_mask) = dataset.everything.load(0), dataset.everything.load_scaled(0)
    assert_stripes(dataset, [0, 1, 2])
    assert (
        small.shape == (3, 12, 18)
        and small.dtype == torch.uint8
        and torch.equal(small, rescale(image, dataset.spec))
    )
    expected = torch.nn.functional.interpolate(mask[None, None].float(), (12, 18), mode="nearest-exact")
    assert torch.equal(small_mask, expected[0, 0].short())


def test_the_memory_cache_is_bounded_and_stays_out_of_pickles(tmp_path):
    split = read(write_pairs(tmp_path, [stripes([0, 1], (300, 300))] * 4), cache_mb=1).everything
    assert [split.load_scaled(n)[0] is split.load_scaled(n)[0] for n in range(4)] == [
        True,
        True,
        False,
        False,
    ]
    packed = pickle.dumps(split)
    assert len(packed) < 10_000 and torch.equal(pickle.loads(packed).load(0)[0], split.load(0)[0])


def test_images_in_memory(tmp_path):
    spec = read(write_pairs(tmp_path, [MASK])).spec
    expected = torch.from_numpy(photo()).permute(2, 0, 1)
    for image in (photo(), photo().astype(np.int64), Image.fromarray(photo()), expected, expected.numpy()):
        assert torch.equal(conform(image, spec), expected)
    for wrong in (np.zeros((2, 8, 8, 3)), np.zeros((8, 8, 7)), "a.png"):
        with pytest.raises(UserError):
            conform(wrong, spec)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("size", [(8, 2), (2, 2), (2, 8)])
def test_shrinking_to_a_single_column_or_row(size, dtype):
    spec = DataSpec(("a", "b"), ((0, 0, 0), (1, 1, 1)), 3, (0.0,) * 3, (1.0,) * 3, scale=0.5)
    image = torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(0)).to(dtype)
    wanted = (size[1] // 2, size[0] // 2)
    planes = [Image.fromarray(plane.float().numpy()).resize(wanted, Image.BILINEAR) for plane in image]
    np.testing.assert_allclose(rescale(image, spec), np.stack(planes), atol=1)
