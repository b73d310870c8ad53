"""Every output gives the same objects."""

import base64
import io
import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import roifile
import tifffile
from PIL import Image
from scipy import ndimage

from segcli.data import PixelSize, pixel_size_of
from segcli.objects import Finder, annotations, find_objects
from segcli.objects.measuring import measure
from segcli.prediction.geotiff import write_numbers
from tests.data.helpers import block, save, write_pairs
from tests.objects.helpers import PIXELS, SPEC, disc, picture_of, placed, rows
from tests.objects.test_annotations import loaded, tangle

IMAGEJ = Path("/usr/share/java/ij.jar")
MACRO = """
open("out/objects/a.tif");
roiManager("Open", "out/imagej/a.zip");
for (i = 0; i < roiManager("count"); i++) {
    roiManager("select", i);
    getStatistics(area, mean, low, high);
    print("roi", area, low, high);
}
"""


def pixels(path):
    return np.asarray(Image.open(path))


@pytest.mark.parametrize("classes", [SPEC.classes, ("sky", "road", "car")])
def test_min_area_and_splitting_hold_in_every_output(predict, classes):
    mask = (disc(20, 30, 10) | disc(35, 30, 10)).astype(np.uint8)
    mask[55:57, 5:7] = 2
    save(Path("a.png"), picture_of(mask))
    rules, spec = ("a.png", "--min-area", 10, "--split-touching"), replace(SPEC, classes=classes)
    assert predict(*rules, spec=spec).code == 0
    alone = pixels("out/a.png")
    assert predict(*rules, "--objects", "--areas", "--overlays", spec=spec).code == 0
    saved, numbers = pixels("out/a.png"), tifffile.imread("out/objects/a.tif")
    np.testing.assert_array_equal(saved, alone)
    assert np.bincount(numbers.ravel())[1:].tolist() == [int(row["pixels"]) for row in rows()]
    round_ones = [int(row["pixels"]) for row in rows() if row["class"] == classes[1]]
    assert len(round_ones) == 2 and 2 not in saved
    assert [int(row["pixels"]) for row in rows("out/areas/areas.csv")][1:] == [sum(round_ones), 0]
    assert not (pixels("out/overlays/a.png") == SPEC.colors[2]).all(2).any()
    if classes == SPEC.classes:
        assert ndimage.label(saved, np.ones((3, 3)))[1] == 2
    else:
        assert numbers.all()


def test_each_band_is_measured_in_its_own_values_whichever_the_model_sees(predict):
    mask = tangle(3)
    bands = np.random.default_rng(0).integers(0, 60_000, (5, *mask.shape), np.uint16)
    bands[3] = mask * 100
    tifffile.imwrite("a.tif", bands, imagej=True, metadata={"axes": "CYX"})
    spec = replace(SPEC, channels=1, mean=(100.0,), std=(50.0,), eight_bit=False)
    assert "data.bands" in predict("a.tif", "--objects", spec=spec).err
    done = predict("a.tif", "data.bands=4", "--objects", spec=spec)
    np.testing.assert_array_equal(pixels("out/a.png"), mask, done.err)
    numbers = tifffile.imread("out/objects/a.tif")
    for row in rows():
        for band, values in enumerate(bands[:, numbers == int(row["object"])], 1):
            found = [float(row[f"{name}_{band}"]) for name in ("mean", "sum", "max")]
            assert found == pytest.approx([values.mean(), values.sum(), values.max()])


def test_the_label_image_is_calibrated_and_placed(predict, tmp_path):
    save(Path("in/map.tif"), picture_of(block()), extratags=placed())
    save(Path("in/cell.tif"), picture_of(block()), imagej=True, resolution=(2, 4), metadata={"unit": "um"})
    assert predict("in", "--objects").code == 0
    for name in "map.tif", "cell.tif":
        assert pixel_size_of(Path("out/objects", name)) == pixel_size_of(Path("in", name))
    write_numbers(
        tmp_path / "many.tif", many := np.arange(90_000).reshape(300, 300), many > 0, PixelSize(), []
    )
    np.testing.assert_array_equal(tifffile.imread("many.tif"), many)


def test_an_overlay_numbers_the_objects(predict):
    save(Path("a.png"), picture_of(disc(16, 16, 12) + disc(46, 46, 12)) // np.uint8([1, 4, 4]))
    assert predict("a.png", "--overlays", "--objects").code == 0
    light = pixels("out/overlays/a.png").min(2) > 150
    one, two = light[10:23, 10:23], light[40:53, 40:53]
    assert one.any() and two.any() and (one != two).any() and light.sum() == one.sum() + two.sum()


def test_rois_follow_the_table(predict):
    save(Path("a.png"), picture_of(block() - block(5, 5, 2) + block(20, 20, 1, value=2)))
    assert predict("a.png", "--annotations", "imagej").code == 0
    holed, dot = roifile.roiread("out/imagej/a.zip")
    assert (holed.name, len(holed.coordinates(multi=True)), dot.name) == ("1 pore", 2, "2 =crack")
    assert sorted(dot.coordinates().tolist()) == [[20, 20], [20, 21], [21, 20], [21, 21]]


@pytest.mark.skipif(not (IMAGEJ.exists() and shutil.which("xvfb-run")), reason="needs imagej and xvfb")
def test_imagej_measures_what_the_table_says(predict):
    save(Path("a.png"), picture_of(np.hstack([tangle(seed) for seed in range(4)])))
    assert predict("a.png", "--objects", "--annotations", "imagej", "--pixel-size", "0.5x0.25um").code == 0
    Path("measure.ijm").write_text(MACRO.replace("out/", f"{Path.cwd()}/out/"))
    command = ["xvfb-run", "-a", "java", f"-Duser.home={Path.cwd()}", "-jar", IMAGEJ, "-batch", "measure.ijm"]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    found = [line.split()[1:] for line in printed.splitlines() if line.startswith("roi ")]
    expected = [(row["area"], row["object"], row["object"]) for row in rows()]
    np.testing.assert_allclose(np.array(found, float), np.array(expected, float), atol=1e-3)


def test_geojson_has_what_qupath_needs(predict):
    save(Path("a.png"), np.dstack([picture_of(block()), 255 - block(20, 20, 2, value=255)]))
    assert predict("a.png", "--annotations", "geojson").code == 0
    pore, clear = (feature["properties"] for feature in loaded("out/geojson/a.geojson")["features"])
    assert (clear["classification"]["name"], len(clear["classification"]["color"])) == ("Ignore*", 3)
    assert (pore["measurements"]["area"], pore["measurements"]["mean_1"]) == (100, 100)
    assert all(type(value) is float for value in pore["measurements"].values())


def test_geojson_names_a_system_without_an_epsg_code(predict):
    import rasterio

    grid = rasterio.Affine(2, 0, 1e6, 0, -2, 5e6)
    with rasterio.open("a.tif", "w", "GTiff", 32, 24, 3, "ESRI:54009", grid, "uint8") as file:
        file.write(picture_of(block()).transpose(2, 0, 1))
    done = predict("a.tif", "--annotations", "geojson")
    document = loaded("out/geojson/a.geojson")
    assert rasterio.CRS.from_user_input(document["crs"]["properties"]["name"]) == "ESRI:54009"
    (found,) = (feature["properties"] for feature in document["features"])
    assert (found["area"], found["unit"], done.err) == (pytest.approx(400, rel=0.01), "m", "")


def test_labelme_finds_the_image_or_holds_the_frame(predict):
    save(Path("in/deep/a.png"), picture := picture_of(block()))
    tifffile.imwrite("in/film.tif", np.stack([picture] * 2))
    assert predict("in", "--annotations", "labelme").code == 0
    assert Path("out/labelme", loaded("out/labelme/a.json")["imagePath"]).samefile("in/deep/a.png")
    embedded = base64.b64decode(loaded("out/labelme/film#0002.json")["imageData"])
    np.testing.assert_array_equal(pixels(io.BytesIO(embedded)), picture)


def test_outlines_for_labelling_lose_specks_and_points():
    mask = disc(30, 30, 20).astype(np.uint8)
    mask[30, 30], mask[60, ::4] = 0, 1
    found = find_objects(mask, SPEC, Finder(PIXELS, drop_specks=True))
    annotated = annotations.Annotated(mask.shape, SPEC, measure(found, SPEC, PIXELS))
    (shape,) = json.loads(json.dumps(annotations.labelme(annotated, "a.png", simple=True)))["shapes"]
    assert 8 <= len(shape["points"]) <= 24
    assert np.hypot(*(np.array(shape["points"]) - 30).T) == pytest.approx(20, abs=1)


def test_a_data_folders_masks_are_passed_over(predict):
    write_pairs(Path("data"), [block()] * 3)
    shutil.copy("data/masks/000.png", "data/masks/orphan.png")
    done = predict("data")
    assert sorted(path.name for path in Path("out").glob("*.png")) == ["000.png", "001.png", "002.png"]
    assert "Passing over 4 masks" in done.err


def test_a_second_folder_of_photos_is_not_taken_for_masks(predict):
    for number, folder in enumerate(["day1", "day2"] * 2):
        save(Path(f"in/{folder}/{number // 2}.png"), picture_of(block(), number))
    assert "Wrote 4 masks" in predict("in").out
