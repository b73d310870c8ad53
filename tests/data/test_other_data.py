"""Reading data by a checkpoint's rules."""

import json
import shutil

import numpy as np
import pytest

from segcli.data import DataSpec, match_classes
from tests.conftest import TINY
from tests.data.helpers import (
    assert_stripes,
    mask_of,
    paletted,
    photo,
    read,
    refusal,
    save,
    sizes,
    stripes,
    write_pairs,
)
from tests.data.test_formats import CAT, SOFA, labelme, nested

RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def trained_on(root, mask, **settings):
    """The spec as it comes back from a checkpoint."""
    spec = read(write_pairs(root / "first", [mask] * 3), **settings).spec
    stored = DataSpec.from_json(json.loads(json.dumps(spec.to_json())))
    assert stored == spec and str(root) not in json.dumps(spec.to_json())
    return stored


def test_the_same_data_gives_the_same_split_wherever_it_lies(tmp_path):
    table = save(tmp_path / "table.txt", "a\nb")
    first = read(write_pairs(tmp_path / "first", [stripes([0, 255])] * 12), classes=str(table))
    table.unlink()
    again = read(shutil.copytree(tmp_path / "first", tmp_path / "moved"), first.spec, classes=str(table))
    assert again.spec == first.spec and again.fingerprint == first.fingerprint
    assert again.splits["val"].names == first.splits["val"].names
    save(tmp_path / "moved/masks/003.png", stripes([255, 0]))
    assert read(tmp_path / "moved", first.spec).fingerprint != first.fingerprint


@pytest.mark.parametrize(
    ("first", "other", "classes"),
    [
        (stripes([0, 100, 200]), stripes([200, 0]), [2, 0]),
        (stripes([0, 1, 2]), stripes([2, 1, 255]), [2, 1, -1]),
        (stripes([RED, GREEN, BLUE]), paletted(stripes([0, 1]), [RED, BLUE]), [2, 0]),
        (stripes([RED, GREEN, BLUE]), stripes([0, 2]), [0, 2]),
        (paletted(stripes([0, 1, 2]), [RED, GREEN, BLUE]), stripes([BLUE, RED]), [2, 0]),
    ],
)
def test_other_data_is_read_by_the_stored_table(tmp_path, first, other, classes):
    assert_stripes(read(write_pairs(tmp_path / "other", [other]), trained_on(tmp_path, first)), classes)


def test_unknown_values_are_refused_until_remapped(tmp_path):
    spec = trained_on(tmp_path, stripes([0, 1]))
    other = write_pairs(tmp_path / "other", [stripes([0, 255])])
    message = refusal(other, spec)
    assert "000.png holds the label 255" in message and "model's class table" in message
    assert_stripes(read(other, spec, remap="255:1"), [0, 1])


@pytest.mark.parametrize("given", ["auto", ["road", "car", "sky"]])
def test_a_contradicting_table_is_refused(tmp_path, given):
    spec = trained_on(tmp_path, stripes([0, 1, 2]), classes=["road", "car", "sky"])
    other = write_pairs(tmp_path / "other", [stripes([1, 2])])
    save(other / "classes.txt", "Road\nCar\nSky")
    assert_stripes(read(other, spec, classes=given), [1, 2])
    save(other / "classes.txt", "road\nsky\ncar")
    assert "calls the label 1 sky, but the model learned it as car" in refusal(other, spec, classes=given)
    assert_stripes(read(other, spec, remap="1:sky,2:car"), [2, 1])


def test_shapes_are_matched_by_name(tmp_path):
    spec = trained_on(tmp_path, stripes([0, 1, 2]), classes=["background", "sofa", "cat"])
    save(tmp_path / "other/a.png", photo())
    save(tmp_path / "other/a.json", labelme([CAT, SOFA]))
    np.testing.assert_array_equal(mask_of(read(tmp_path / "other", spec)), nested())
    save(tmp_path / "other/a.json", labelme([("dog", *CAT[1:])]))
    assert "holds the label dog" in refusal(tmp_path / "other", spec)


def test_a_folder_of_test_images_stays_a_test_split(tmp_path):
    spec = trained_on(tmp_path, stripes([0, 1]))
    write_pairs(tmp_path / "other/test", [stripes([1, 0])] * 3)
    assert sizes(read(tmp_path / "other", spec)) == {"test": 3}


def test_ignoring_more_at_evaluation(tmp_path):
    spec = trained_on(tmp_path, stripes([0, 1, 2]), classes=["a", "b", "c"])
    assert_stripes(read(tmp_path / "first", spec, ignore="0,c"), [-1, 1, -1])


def test_one_rule_matches_the_names_of_two_models(tmp_path):
    first = trained_on(tmp_path, stripes([0, 1, 2]), classes=["bg", "Road", "dry_grass"])
    second = trained_on(tmp_path, stripes([0, 1, 2, 3]), classes=["Background", "dry grass", "road", "car"])
    assert match_classes(second, first) == [0, 2, 1, None]
    assert match_classes(trained_on(tmp_path, stripes([0, 5, 9])), first) == [0, None, None]


def test_what_lies_between_shapes_is_not_a_class_that_they_outline(tmp_path):
    spec = trained_on(tmp_path, stripes([0, 1, 2]), classes=["sofa", "cat", "dog"])
    save(tmp_path / "other/a.png", photo())
    save(tmp_path / "other/a.json", labelme([CAT, SOFA]))
    np.testing.assert_array_equal(mask_of(read(tmp_path / "other", spec)), nested().astype(int) - 1)


def test_init_and_teacher_know_a_class_in_any_spelling(tmp_path, cli):
    data, first = write_pairs(tmp_path / "data", [stripes([0, 1, 2])] * 6), tmp_path / "first"
    common = "train", "--data", data, "train.max_steps=1"
    assert cli(*common, *TINY, "data.classes=[Sky,Road,dry_grass]", "--out", first).code == 0
    respelt = "data.classes=[sky,road,Dry Grass]"
    tuned = cli(*common, respelt, "--init", first, "--out", tmp_path / "tuned")
    assert "knows 3 of the 3" in tuned.out + tuned.err
    assert cli(*common, *TINY, respelt, "--teacher", first, "--out", tmp_path / "taught").code == 0
    other = cli(*common, *TINY, "data.classes=[sky,road,car]", "--teacher", first, "--out", tmp_path / "no")
    assert other.code == 2 and "lacks car" in other.err
