"""Pairs are tested against their pixels, whatever paired them."""

import numpy as np
import pytest
from PIL import Image

from segcli.data import dataset
from tests.data.helpers import photo, read, refusal, sizes, write_pairs

SIZE = (64, 64)


def spots(seed, contrast=120):
    random, (y, x) = np.random.default_rng(seed), np.mgrid[: SIZE[0], : SIZE[1]]
    mask = sum(np.hypot(y - row, x - column) < 6 for row, column in random.integers(6, 58, (5, 2))) > 0
    return (60 + contrast * mask + random.integers(0, 40, SIZE)).astype(np.uint8), mask.astype(np.uint8)


def write_spots(root, order):
    images, masks = zip(*map(spots, range(len(order))), strict=True)
    return write_pairs(root, [masks[place] for place in order], images)


def test_right_pairs_pass_even_if_one_label_is_poor(tmp_path):
    assert sizes(read(write_spots(tmp_path, [0, 1, 2, 3, 3, 5, 6, 7, 8, 9]))) == {"train": 8, "val": 2}


@pytest.mark.parametrize("order", [[1, 2, 3, 4, 5, 0], [0, 1, 4, 3, 2, 5], [1, 0]])
def test_masks_of_other_images_stop_the_run(tmp_path, order):
    first = next(place for place, other in enumerate(order) if place != other)
    message = refusal(write_spots(tmp_path, order))
    assert (
        f"{first:03}.png is paired with images/{first:03}.png, but outlines images/{order[first]:03}.png"
        in message
    )
    assert "--save-list" in message


def test_it_catches_a_pairing_rule_that_has_gone_wrong(tmp_path, monkeypatch):
    def by_position(*arguments, find=dataset.find_pairs, **options):
        finding = find(*arguments, **options)
        labels = [pair.labels for pair in finding.pairs]
        for pair, other in zip(finding.pairs, reversed(labels), strict=True):
            pair.labels = other
        return finding

    write_spots(tmp_path, range(6))
    monkeypatch.setattr(dataset, "find_pairs", by_position)
    assert "fit other images far better" in refusal(tmp_path)


@pytest.mark.parametrize("settings", [{}, {"remap": "foreground"}])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_photo_is_never_a_mask(tmp_path, mode, settings):
    photos = [
        Image.fromarray(photo(n, (8, 8))).resize(SIZE, Image.Resampling.BICUBIC).convert(mode)
        for n in range(3)
    ]
    assert "These hold photos" in refusal(write_pairs(tmp_path, photos), **settings)


def test_a_dense_jpeg_mask_is_no_photo(tmp_path):
    masks = [np.kron(photo(n, (13, 13))[..., 0] > 127, np.full((5, 5), 255, np.uint8)) for n in range(3)]
    assert read(write_pairs(tmp_path, masks, suffix=".jpg")).spec.classes == ("background", "foreground")
