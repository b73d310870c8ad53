import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely.geometry
from pycocotools.coco import COCO
from scipy import ndimage

from tests.data.helpers import block, mask_of, read, save
from tests.objects.helpers import SPEC, picture_of, placed

FORMS = ["labelme", "coco", "geojson"]


def tangle(seed):
    """From specks that meet at corners to blobs with islands in their holes."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(24, 32)), seed % 4 * 0.5)
    return np.digitize(noise, np.quantile(noise, [0.15 * (seed % 3 + 1), 0.85])).astype(np.uint8)


def read_back(form, spec=None):
    shutil.copytree("in", f"out/{form}", dirs_exist_ok=True)
    return read(Path("out", form).resolve(), spec, val_share=0)


def loaded(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.mark.parametrize("form", FORMS)
def test_read_back_they_give_the_same_masks(predict, form):
    rings = block(1, 1, 20) - block(3, 3, 16) + block(5, 5, 12) - block(8, 8, 2) + block(12, 12, 2)
    masks = [*map(tangle, range(24)), rings, block(0, 0, 40), block(value=0), block(side=1)]
    for number, mask in enumerate(masks):
        save(Path(f"in/{number:02}.png"), picture_of(mask, number))
    assert predict("in", "--annotations", form).code == 0
    dataset = read_back(form)
    assert dataset.spec.classes == SPEC.classes
    np.testing.assert_array_equal([mask_of(dataset, number) for number in range(len(masks))], masks)


@pytest.mark.parametrize("form", FORMS)
def test_transparency_is_read_back_as_unlabelled(predict, form):
    mask, clear = block() + block(20, 2, 3, value=2), block(8, 8, 8) > 0
    save(Path("in/a.png"), np.dstack([picture_of(mask), ~clear * np.uint8(255)]))
    assert predict("in", "--annotations", form).code == 0
    np.testing.assert_array_equal(mask_of(read_back(form)), np.where(clear, -1, mask.astype(int)))


def test_each_tool_gets_its_own_corners(predict):
    save(Path("in/a.png"), picture_of(block() + block(20, 20, 1, value=2)))
    assert predict("in", *(word for form in FORMS for word in ("--annotations", form))).code == 0
    square, dot = loaded("out/labelme/a.json")["shapes"]
    assert (
        sorted(square["points"]) == [[2, 2], [2, 11], [11, 2], [11, 11]] and dot["points"] == [[20, 20]] * 4
    )
    square, dot = loaded("out/coco/annotations.json")["annotations"]
    assert (set(square["segmentation"][0]), square["bbox"], square["area"]) == ({2, 12}, [2, 2, 10, 10], 100)
    square, dot = (shapely.geometry.shape(f["geometry"]) for f in loaded("out/geojson/a.geojson")["features"])
    assert (square.bounds, dot.bounds) == ((2, 2, 12, 12), (20, 20, 21, 21))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_libraries_accept_the_files(predict):
    mask = tangle(1)
    save(Path("in/a.png"), picture_of(mask))
    assert predict("in", "--annotations", "coco", "--annotations", "geojson").code == 0
    coco = COCO("out/coco/annotations.json")
    np.testing.assert_array_equal(sum(coco.annToMask(a) * a["category_id"] for a in coco.anns.values()), mask)
    shapes = [shapely.geometry.shape(f["geometry"]) for f in loaded("out/geojson/a.geojson")["features"]]
    assert all(shape.is_valid for shape in shapes) and "MultiPolygon" in {shape.geom_type for shape in shapes}
    assert sum(shape.area for shape in shapes) == np.count_nonzero(mask)


def test_geojson_lies_on_the_map(predict):
    mask = tangle(2)
    save(Path("in/a.tif"), picture_of(mask), extratags=placed())
    save(Path("one/b.tif"), picture_of(block()), extratags=placed())
    assert predict("in", "--annotations", "geojson").code == 0
    np.testing.assert_array_equal(mask_of(read_back("geojson")), mask)
    assert predict("one", "--annotations", "geojson").code == 0
    document = loaded("out/geojson/b.geojson")
    (feature,) = document["features"]
    assert document["crs"]["properties"]["name"].endswith("32633")
    assert shapely.geometry.shape(feature["geometry"]).bounds == (500_001, 3_999_994, 500_006, 3_999_999)
    assert (feature["properties"]["area"], feature["properties"]["unit"]) == (25, "m")


@pytest.mark.parametrize("file", ["labelme/a.json", "geojson/a.geojson", "coco/annotations.json"])
def test_a_corrected_file_is_never_replaced(predict, file):
    save(Path("in/a.png"), picture_of(block()))
    flags, path = ("in", "--annotations", Path(file).parent), Path("out", file)
    assert [predict(*flags).code for _ in range(2)] == [0, 0]
    path.write_text(edited := path.read_text().replace("pore", "dent"))
    done = predict(*flags)
    assert (done.code, path.read_text()) == (2, edited) and "has been edited" in done.err
