"""Masks whose values number objects, and masks of classes that resemble them."""

import numpy as np
import pytest
from skimage.measure import euler_number

from segcli.data.classes import object_numbers
from segcli.data.classes.mask_facts import mask_facts
from segcli.data.classes.masks import RawMask
from segcli.data.classes.solver import Classes
from tests.data.helpers import block, mask_of, photo, pixels_of, read, refusal, said, save, write_pairs
from tests.data.test_doubts import answers

SIZE = (96, 96)


def scattered(values, seed=0, sides=None):
    """A square for each value, at places that the seed decides."""
    mask, random = np.zeros(SIZE, np.uint16), np.random.default_rng(seed)
    for place, value in zip(random.permutation(64), values, strict=False):
        top, left, side = (
            12 * (place // 8),
            12 * (place % 8),
            sides[value] if sides else random.integers(9, 12),
        )
        mask[top : top + side, left : left + side] = value
    return mask


def counted_up(*counts):
    return [scattered(range(1, count + 1), seed) for seed, count in enumerate(counts)]


def objects_of(dataset):
    """As the scan counts them, which must be as they load."""
    spec, samples = dataset.spec, dataset.everything.samples
    counts = [Classes(spec.classes, spec.colors, spec.labels).object_count(sample.mask) for sample in samples]
    assert counts == [np.count_nonzero(np.unique(sample.objects(spec))) for sample in samples]
    return counts


@pytest.mark.parametrize("seed", range(20))
def test_pieces_from_runs_agree_with_scikit_image(seed):
    random = np.random.default_rng(seed)
    codes = random.integers(0, 3, random.integers(1, 12, 2))
    assert mask_facts(RawMask(codes)).pieces == [euler_number(codes == v, 2) for v in np.unique(codes)]


@pytest.mark.parametrize(
    "masks",
    [
        counted_up(3, 5, 4, 7),
        counted_up(2, 3, 1, 3, 2),
        counted_up(30),
        [scattered(range(3 + 7 * seed, 900, 71), seed) for seed in range(3)],
    ],
    ids=["few", "fewer", "one image", "crops with gaps"],
)
def test_object_numbers_need_no_setting(tmp_path, masks):
    dataset = read(write_pairs(tmp_path, masks))
    assert dataset.spec.classes == ("background", "foreground") and dataset.spec.instances
    np.testing.assert_array_equal(mask_of(dataset), masks[0] > 0)
    assert objects_of(dataset) == [len(np.unique(mask)) - 1 for mask in masks]
    assert len(read(tmp_path, class_from="values", partial=False).spec.classes) > 3
    merged = read(tmp_path, instances=False).spec
    assert merged.classes == dataset.spec.classes and not merged.instances


def test_objects_in_random_colours(tmp_path):
    colors = np.random.default_rng(0).integers(1, 255, (20, 3), np.uint8) * (np.arange(20) > 0)[:, None]
    masks = [colors.astype(np.uint8)[mask] for mask in counted_up(12, 19)]
    assert objects_of(read(write_pairs(tmp_path, masks))) == [12, 19]


def lit(masks):
    """Images in which each value has its own brightness."""
    return [
        photo(seed, SIZE) // 16 + (60 * mask[..., None]).astype(np.uint8) for seed, mask in enumerate(masks)
    ]


@pytest.mark.parametrize("sign", ["size", "look", "place", "gaps", "pieces", "table"])
def test_classes_that_are_one_piece_each(tmp_path, sign):
    masks = {
        "size": [scattered(range(1, n + 1), n, {1: 12, 2: 11, 3: 4}) for n in (2, 3, 2, 3)],
        "place": [scattered([1, 2, 3])] * 3,
        "gaps": [scattered(values, seed) for seed, values in enumerate([[1, 3], [2, 3], [1, 2, 3], [2]])],
        "pieces": [scattered([*range(1, n + 1)] * 3, n) for n in (2, 3, 2, 3)],
    }.get(sign) or counted_up(2, 3, 2, 3)
    if sign == "table":
        save(tmp_path / "classes.txt", "background\ncat\ndog\nfox")
    spec = read(write_pairs(tmp_path, masks, lit(masks) if sign == "look" else None), partial=False).spec
    assert len(spec.classes) == 4 and not spec.instances


def test_the_look_alone_keeps_those_classes(tmp_path, monkeypatch):
    masks = counted_up(2, 3, 2, 3)
    monkeypatch.setattr(object_numbers, "_consistency", lambda files: (0, 0))
    assert read(write_pairs(tmp_path, masks, lit(masks))).spec.instances


@pytest.mark.parametrize(
    "masks",
    [
        counted_up(4, 4, 4),
        [scattered(range(1, 13))] * 3,
        [scattered(range(1, count + 1)) for count in (4, 6, 5, 7)],
        [scattered(range(first, first + 9), first) for first in (2, 4, 3, 5)],
        [scattered([value], value) for value in range(1, 14)],
        counted_up(*[1, 2, 2] * 8),
    ],
    ids=["always four", "tracked", "counted in place", "parts of a spine", "one an image", "one or two"],
)
def test_values_that_may_be_either(tmp_path, masks):
    objects, classes = answers(write_pairs(tmp_path, masks))
    assert objects.spec.instances and objects_of(objects) == [len(np.unique(mask)) - 1 for mask in masks]
    assert not classes.spec.instances and len(classes.spec.classes) == len(np.unique(masks))


def test_teeth_of_which_some_are_missing(tmp_path):
    full, random = scattered(range(1, 21)), np.random.default_rng(0)
    masks = [full * ~np.isin(full, random.integers(1, 21, 4)) for _ in range(8)]
    assert len(read(write_pairs(tmp_path, masks)).spec.classes) == 21


def test_instances_need_objects(tmp_path):
    assert "hold only classes" in refusal(write_pairs(tmp_path, [block()] * 2), instances=True)


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({"classes": ["cell"]}, ("background", "cell")),
        ({"classes": ["agar", "cell"]}, ("agar", "cell")),
        ({"remap": "foreground"}, ("background", "foreground")),
        ({"remap": "foreground:cell"}, ("background", "cell")),
        ({"remap": "1-:cell"}, ("background", "cell")),
    ],
)
def test_objects_can_be_named(tmp_path, settings, names):
    dataset = read(write_pairs(tmp_path, counted_up(3, 5, 4)), **settings)
    assert dataset.spec.classes == names and dataset.spec.instances and objects_of(dataset) == [3, 5, 4]
    assert read(tmp_path, dataset.spec, **settings).spec == dataset.spec


@pytest.mark.parametrize("values", [[900, 17, 255], [254, 255, 256], [255, 255, 255]])
def test_a_model_reads_any_numbers(tmp_path, values):
    spec = read(write_pairs(tmp_path / "first", counted_up(3, 5, 4))).spec
    dataset = read(write_pairs(tmp_path / "other", [scattered(values)]), spec)
    np.testing.assert_array_equal(mask_of(dataset), scattered(values) > 0)
    assert objects_of(dataset) == [3]


def test_a_model_of_two_classes_is_scored_on_numbered_masks(tmp_path):
    spec = read(write_pairs(tmp_path / "first", [block(value=255)] * 2)).spec
    assert objects_of(read(write_pairs(tmp_path / "other", counted_up(3, 5, 4)), spec)) == [3, 5, 4]


def test_only_some_objects_are_labelled(tmp_path):
    masks = [sum(block(3 + 10 * i, 5, 4, i + 1) for i in range(count)) for count in (2, 3)]
    dataset, _ = answers(write_pairs(tmp_path, masks), "data.partial=true")
    assert pixels_of(dataset) == {"background": 5 * 48, "foreground": 5 * 16, None: 2 * 768 - 5 * 64}
    assert objects_of(read(tmp_path, partial=True, instances=True)) == [2, 3]


@pytest.mark.parametrize(
    ("gap", "second", "touch"), [(0, "cell", True), (2, "cell", False), (0, "dust", False)]
)
def test_shapes_that_touch_another_of_their_class(tmp_path, gap, second, touch):
    spans = (("cell", 2, 10), (second, 10 + gap, 20))
    shapes = "".join(f'<polygon label="{name}" points="{a},2;{b},2;{b},9;{a},9"/>' for name, a, b in spans)
    save(tmp_path / "images/p.png", photo())
    save(tmp_path / "annotations.xml", f'<annotations><image name="p.png">{shapes}</image></annotations>')
    dataset = read(tmp_path)
    assert dataset.spec.instances == touch == said(dataset.guesses, "touch") and objects_of(dataset) == [2]
    assert read(tmp_path, instances=not touch).spec.instances != touch
