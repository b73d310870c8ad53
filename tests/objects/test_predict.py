"""What an input states about itself: its calibration, its place, its frames and where it holds no data."""

import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import tifffile
from PIL import Image

from segcli.data.io.georeference import georeference
from tests.data.helpers import block, paletted, pixels_of, read, save, write_pairs
from tests.objects.helpers import SPEC, picture_of, placed, rows

PICTURE = picture_of(block())


def pixels(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize("tile", [0, 8])
def test_the_tables_count_whole_objects_and_keep_names_as_text(predict, tile, monkeypatch):
    monkeypatch.setattr("segcli.prediction.segmenter.Segmenter._tiling", lambda *_: (tile, 0))
    save(Path("in/a.png"), picture_of(block() + block(20, 2, 2) + block(20, 10, 4, value=2)))
    save(Path("in/b.png"), picture_of(block(value=0)))
    done = predict("in", "--objects", "--pixel-size", "0.0005mm")
    assert "Wrote 3 objects" in done.out, done.err
    assert [(row["class"], float(row["area"]), row["unit"], row["touches_edge"]) for row in rows()] == [
        ("pore", 2.5e-5, "mm", "0"),
        ("pore", 1e-6, "mm", "0"),
        ("'=crack", 4e-6, "mm", "0"),
    ]
    assert float(rows()[0]["confidence"]) == pytest.approx(1 / (1 + 2 * np.exp(-5)), abs=0.004)
    summary = rows("out/objects/summary.csv")
    assert [row["count"] for row in summary] == ["2", "1", "0", "0"]
    assert float(summary[0]["share"]) == pytest.approx(104 / 768, abs=1e-6)


DEGREES = (1, 1, 0, 2, 1024, 0, 1, 2, 2048, 0, 1, 4326)
MERCATOR = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 3857)
FEET = (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 2263)


@pytest.mark.parametrize(
    ("options", "area", "unit"),
    [
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "micron"}}, 25, "um"),
        ({"imagej": True, "resolution": (2, 4), "metadata": {"unit": r"\u00B5m"}}, 12.5, "um"),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"unit": "pixel"}}, 100, "px"),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}}, 6.25, "um"),
        ({"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}, 25, "um"),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, 100, "px"),
        ({}, 100, "px"),
        ({"extratags": placed()}, 25, "m"),
        ({"extratags": placed(1, (1e6, 2e5), FEET)}, 9.29, "m"),
        ({"extratags": placed(1e-5, (10, 60), DEGREES)}, 62.2, "m"),
        ({"extratags": placed(1, (0, 8_399_738), MERCATOR)}, 25.1, "m"),
    ],
)
def test_a_files_own_calibration_gives_the_unit(predict, options, area, unit):
    save(Path("a.tif"), PICTURE, **options)
    assert predict("a.tif", "--objects").code == 0
    assert (float(rows()[0]["area"]), rows()[0]["unit"]) == (pytest.approx(area, rel=0.003), unit)


def test_calibrations_are_taken_file_by_file_and_carried_to_the_mask(predict):
    for name, unit in {"a": "um", "b": "nm", "c": "smoot"}.items():
        save(Path(f"in/{name}.tif"), PICTURE, imagej=True, resolution=(2, 2), metadata={"unit": unit})
    done = predict("in", "--objects")
    assert done.code == 2 and "c.tif has the unit 'smoot'" in done.err and "differ in their unit" in done.err
    assert [row["unit"] for row in rows()] == ["um", "nm"]
    assert Image.open("out/a.png").info["dpi"] == pytest.approx((50_800, 50_800))
    assert [predict("in", *flags).code for flags in ([], ["--objects", "--pixel-size", "1um"])] == [0, 0]


def test_a_world_file_is_carried_over(predict):
    save(Path("in/a.tif"), PICTURE)
    save(Path("in/a.tfw"), "0.5\r\n0\r\n0\r\n-0.5\r\n500000.25\r\n3999999.75\r\n")
    save(Path("out/a.pgw"), Path("in/a.tfw").read_bytes())
    assert [predict("in", "--geotiff").code for _ in range(2)] == [0, 0]
    for mask in "out/a.png", "out/geotiff/a.tif":
        assert georeference(mask).to_map[:2].tolist() == [[0.5, 0, 500_000], [0, -0.5, 4_000_000]]


@pytest.mark.parametrize("kind", ["no data", "nan", "alpha", "tiff alpha", "palette"])
def test_no_data_stays_no_data_in_every_output(predict, kind):
    mask, missing = block(), np.indices((24, 32))[1] < 8
    picture, tags = picture_of(mask), placed()
    if kind == "no data":
        picture[missing] = 200
        save(Path("in/a.tif"), picture, extratags=[*tags, (42113, "s", 0, "200", True)])
    elif kind == "nan":
        save(
            Path("in/a.tif"), np.where(missing[..., None], np.nan, picture), photometric="rgb", extratags=tags
        )
    elif kind == "palette":
        colors = [(0, 0, 0), (100, 0, 0), (200, 0, 0)]
        save(Path("in/a.png"), paletted(np.where(missing, np.uint8(2), mask), colors), transparency=2)
    else:
        clear = np.dstack([picture, ~missing * np.uint8(255)])
        save(Path("in/a.png"), clear) if kind == "alpha" else save(Path("in/a.tif"), clear, extratags=tags)
    done = predict("in", "--objects", "--areas", "--overlays", "--confidence", "--probabilities", "--geotiff")
    assert done.code == 0, done.err
    np.testing.assert_array_equal(pixels("out/a.png"), np.where(missing, 255, mask))
    for file in "a.png", "overlays/a.png", "confidence/a.png":
        np.testing.assert_array_equal(
            np.asarray(Image.open(f"out/{file}").convert("RGBA"))[..., 3] == 0, missing
        )
    np.testing.assert_array_equal(np.isnan(np.load("out/probabilities/a.npy")), [missing] * 3)
    assert [(row["pixels"], row["touches_edge"]) for row in rows()] == [("40", "1")]
    for share in rows("out/areas/areas.csv")[1]["share"], rows("out/objects/summary.csv")[0]["share"]:
        assert float(share) == pytest.approx(40 / 576, abs=1e-6)
    if Path("in/a.tif").exists():
        with tifffile.TiffFile("out/geotiff/a.tif") as tiff:
            assert tiff.pages.first.nodata == 255 and (tiff.asarray()[missing] == 255).all()


def write_video(path, frames):
    with av.open(path, "w") as video:
        stream = video.add_stream("ffv1", Fraction(5), width=32, height=24, pix_fmt="bgr0")
        for frame in [*(av.VideoFrame.from_ndarray(frame, format="rgb24") for frame in frames), None]:
            video.mux(stream.encode(frame))


def write_positions(path, frames):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for frame in frames:
            tiff.write(frame.transpose(2, 0, 1), photometric="minisblack", metadata={"axes": "CYX"})


def write_with_thumbnails(path, frames):
    with tifffile.TiffWriter(path) as tiff:
        for frame in frames:
            tiff.write(frame, metadata=None)
            tiff.write(frame[::2, ::2], subfiletype=1, metadata=None)


STACKS = {
    "positions.btf": write_positions,
    "thumbnails.tif": write_with_thumbnails,
    "grey.tif": lambda path, f: tifffile.imwrite(path, f[..., 0], imagej=True, metadata={"axes": "TYX"}),
    "rgb.tif": lambda path, f: tifffile.imwrite(path, f, compression="zlib"),
    "channels.tif": lambda path, f: tifffile.imwrite(path, f.transpose(0, 3, 1, 2), imagej=True),
    "packed.tif": lambda path, f: tifffile.imwrite(
        path,
        f.transpose(0, 3, 1, 2),
        ome=True,
        photometric="minisblack",
        metadata={"axes": "TCYX"},
        compression="zlib",
    ),
    "long.tif": lambda path, f: tifffile.imwrite(
        path, f[..., 0], imagej=True, truncate=True, metadata={"axes": "ZYX"}
    ),
    "moving.png": lambda path, f: Image.fromarray(f[0]).save(
        path, save_all=True, append_images=[*map(Image.fromarray, f[1:])]
    ),
    "film.mkv": write_video,
}


@pytest.mark.parametrize("name", STACKS)
def test_stacks_and_videos_are_predicted_frame_by_frame(predict, name):
    masks = [block(side=side) for side in range(1, 6)]
    STACKS[name](name, np.stack([picture_of(mask) for mask in masks]))
    for _ in range(2):
        done = predict(name, "--objects")
        assert (done.code, "earlier run" in done.err) == (0, False), done.err
    np.testing.assert_array_equal([pixels(f"out/{Path(name).stem}#000{n}.png") for n in range(1, 6)], masks)
    assert [(row["frame"], row["pixels"]) for row in rows()] == [(str(n), str(n * n)) for n in range(1, 6)]


def test_videos_must_be_asked_for_and_their_faults_are_named(predict, monkeypatch):
    save(Path("in/bad.mp4"), "no video")
    assert "'*.mp4'" in predict("in").err
    assert "bad.mp4: damaged" in predict("in/*.mp4").err
    monkeypatch.setitem(sys.modules, "av", None)
    assert "pip install av" in predict("in/bad.mp4").err


def test_a_frame_does_not_replace_a_users_file(predict):
    STACKS["rgb.tif"]("a.tif", np.stack([PICTURE] * 2))
    mine = save(Path("out/a#0002.png"), "mine")
    assert (predict("a.tif").code, mine.read_text()) == (2, "mine")


def test_an_overlay_draws_a_ring_around_one_pixel(predict):
    save(Path("a.png"), picture_of(block(5, 5, 1)))
    assert predict("a.png", "--overlays").code == 0
    ring = (pixels("out/overlays/a.png") == SPEC.colors[1]).all(2)
    np.testing.assert_array_equal(ring, block(4, 4, 3) - block(5, 5, 1))


def test_infrared_is_not_taken_for_transparency(predict):
    infrared = np.arange(768).reshape(24, 32).astype(np.uint8)
    tifffile.imwrite("no-suffix", np.dstack([PICTURE, infrared]))
    assert predict("no-suffix", "data.bands=[1,2,3]", "--objects").code == 0
    np.testing.assert_array_equal(pixels("out/no-suffix.png"), block())


def test_a_mask_with_no_data_can_join_masks_of_0_and_255(cli, predict):
    save(Path("in/002.png"), np.dstack([PICTURE, 255 - block(20, 2, 2, value=255)]))
    assert predict("in").code == 0
    write_pairs(Path("data"), [block(value=255)] * 3)
    settings = "data.exclude=000.png,001.png", "data.predictions=trust"
    scores = cli("eval", "out", "--data", "data", "--split", "all", "--json", *settings).json()
    assert scores["confusion"] == [[664, 0], [0, 100]]
    Path("out/002.png").replace("data/masks/002.png")
    assert pixels_of(read(Path("data").resolve())) == {"background": 2000, "foreground": 300, None: 4}


@pytest.mark.parametrize(("limit", "notes"), [(0, 1), (60, 0)])
def test_a_long_job_of_a_transformer_says_what_an_image_costs(predict, monkeypatch, limit, notes):
    monkeypatch.setattr("segcli.prediction.job.SLOW_SECONDS", limit)
    for number in range(5):
        save(Path(f"in/{number}.png"), PICTURE)
    assert predict("in", windowed=True).err.count("An image takes about") == notes
