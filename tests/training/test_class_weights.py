import numpy as np
import pytest

from segcli.config import LossConfig, compose
from segcli.data import open_dataset
from segcli.errors import UserError
from segcli.training.planning.class_weights import class_weights, median_frequency
from tests.data.helpers import block, read, write_pairs


def test_frequency_counts_only_the_images_that_contain_the_class():
    # Both images have ignored pixels, which count towards their size. The last class is nowhere.
    class_pixels = np.array([[60, 30, 0, 0], [120, 0, 10, 0]])
    weights = median_frequency(class_pixels, np.array([100, 200]))
    assert weights == pytest.approx([0.3 / 0.6, 1, 0.3 / 0.05, 1])


def test_camvid_gets_its_published_weights():
    # Its training split: each class's pixels, and the number of images that contain it.
    pixels = [10682767, 14750079, 623349, 20076880, 2845085, 6166762, 743859, 714595, 3719877, 405385, 184967]
    images = np.array([366, 365, 366, 367, 349, 319, 351, 173, 360, 317, 201])
    class_pixels = (np.arange(367)[:, None] < images).astype(np.int64)
    class_pixels[0] += pixels - images
    published = [0.2793, 0.2017, 4.7865, 0.1490, 1, 0.4217, 3.8467, 1.9736, 0.7889, 6.3747, 8.8587]
    assert median_frequency(class_pixels, np.full(367, 480 * 360)) == pytest.approx(published, abs=5e-5)


def test_strokes_are_weighed_among_the_drawn_pixels(tmp_path):
    write_pairs(tmp_path, [block(side=2) + block(20, 2, 4, 2), block(side=2)])
    split = read(tmp_path, partial=True, val_share=0).splits["train"]
    frequency = np.array([8 / 24, 16 / 20])
    assert class_weights(LossConfig(class_weights="median"), split) == pytest.approx(
        frequency.mean() / frequency
    )


def test_the_choices(tiny_data):
    split = open_dataset(compose(data_dir=tiny_data).data).splits["train"]
    median, sqrt = (class_weights(LossConfig(class_weights=name), split) for name in ("median", "sqrt"))
    assert median[0] < 1 < max(median)
    assert sqrt == pytest.approx(np.sqrt(median))
    assert class_weights(LossConfig(class_weights="none"), split) is None
    assert class_weights(LossConfig(class_weights=[1, 2, 3, 4]), split) == [1, 2, 3, 4]
    with pytest.raises(UserError, match="2 entries, but the data has 4 classes"):
        class_weights(LossConfig(class_weights=[1, 2]), split)
