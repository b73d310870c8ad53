import numpy as np
import pytest
from skimage.measure import label, regionprops

from segcli.data.io.pixel_size import PixelSize
from segcli.errors import UserError
from segcli.objects import ObjectRules
from tests.data.helpers import block
from tests.objects.helpers import disc, records


def test_a_block_in_pixels_and_in_oblong_units():
    (plain,) = records(block())
    expected = {"area": 100, "x": 7, "y": 7, "left": 2, "top": 2, "right": 12, "bottom": 12, "length": 10}
    assert {key: plain[key] for key in expected} == pytest.approx(expected)
    assert (plain["class"], plain["unit"], plain["confidence"], plain["touches_edge"]) == (
        "pore",
        "px",
        1,
        False,
    )
    (scaled,) = records(block(), PixelSize(0.5, 2, "um"))
    assert [scaled[key] for key in ("area", "length", "width", "pixels")] == pytest.approx([100, 20, 5, 100])


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_scikit_image(seed):
    mask = np.random.default_rng(seed).random((40, 50)) < 0.3
    for ours, theirs in zip(records(mask), regionprops(label(mask)), strict=True):
        assert (ours["top"], ours["left"], ours["bottom"], ours["right"]) == theirs.bbox
        found = [ours["area"], ours["y"] - 0.5, ours["x"] - 0.5, ours["perimeter"]]
        assert found == pytest.approx([theirs.area, *theirs.centroid, theirs.perimeter_crofton])


def test_a_circle_has_its_circumference_also_on_oblong_pixels():
    (circle,) = records(disc(64, 64, 50, (128, 128))[::2], PixelSize(1, 2, "um"))
    assert circle["perimeter"] == pytest.approx(100 * np.pi, rel=0.03)


def test_a_slanted_line_is_long_and_thin():
    (line,) = records(np.eye(30))
    assert (line["length"], line["width"]) == pytest.approx((30 * 2**0.5, 2**0.5))


def test_a_diamond_is_as_long_as_its_diagonal():
    rows, columns = np.indices((21, 61))
    (diamond,) = records(abs(rows - 10) * 3 + abs(columns - 30) <= 30)
    assert (diamond["length"], diamond["width"]) == pytest.approx((61, 21))


def test_objects_at_the_edge_or_beside_no_data_are_flagged():
    mask = block(0, 5, 3) + block(10, 10, 3) + block(20, 10, 3) + block(23, 13, 2, value=255)
    assert [record["touches_edge"] for record in records(mask)] == [True, False, True]


def test_specks_are_dropped_and_the_rest_numbered_without_gaps():
    mask = block(1, 1, 1) + block(5, 5, 2) + block(10, 10, 3, value=2)
    assert [(r["object"], r["area"]) for r in records(mask, fewest=4)] == [(1, 4), (2, 9)]
    assert records(mask, fewest=10) == []


@pytest.mark.parametrize(
    ("mask", "areas"),
    [
        (block(4, 4, 8) + block(12, 4, 8), [56, 64]),
        (disc(20, 30, 10) | disc(35, 30, 10), 2),
        (disc(25, 30, 20) | disc(50, 30, 6), 2),
        (disc(20, 20, 8) | disc(34, 22, 8) | disc(26, 34, 8), 3),
        (disc(30, 30, 20), 1),
        (disc(30, 60, 24, (128, 64))[::2], 1),
    ],
)
def test_round_objects_that_touch_are_split(mask, areas):
    found = [record["area"] for record in records(mask, split=True)]
    assert len(records(mask)) == 1 and 0.93 < sum(found) / np.count_nonzero(mask) <= 1
    assert areas in (found, len(found))


@pytest.mark.parametrize(
    ("area", "pixels"), [("5", 20), ("5px", 5), ("5um2", 20), ("5 µm²", 20), ("5e-6mm^2", 20)]
)
def test_the_least_area_is_in_the_images_unit_unless_it_names_one(area, pixels):
    assert ObjectRules.parse("0.5µm", area, False).finder(None).fewest_pixels == pixels


@pytest.mark.parametrize(
    ("size", "area", "message"),
    [
        ("0.5", None, "with its unit"),
        ("0um", None, "above 0"),
        ("2furlong", None, "known units"),
        ("2px", None, "1px"),
        (None, "-3", "--min-area"),
        (None, "3um2", "Give --pixel-size"),
    ],
)
def test_bad_sizes_are_refused(size, area, message):
    with pytest.raises(UserError, match=message):
        ObjectRules.parse(size, area, False).finder(None)
