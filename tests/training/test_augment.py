from dataclasses import replace

import numpy as np
import pytest
import torch

from segcli.config import AugmentConfig
from segcli.data import IGNORE, DataSpec
from segcli.training.sampling.augment import Augmenter, pixel_of_class

OFF = AugmentConfig(crop=False, scale=False, hflip=False, vflip=False, rotate=False, color=False)
SPEC = DataSpec(("a", "b"), ((0, 0, 0), (1, 1, 1)), 1, (100.0,), (50.0,))


def blocks(height, width, dtype=torch.uint8):
    """An image that is 100 times its mask, so that any slip between the two shows."""
    coarse = torch.randint(3, (height // 8 + 1, width // 8 + 1), generator=torch.Generator().manual_seed(0))
    mask = coarse.repeat_interleave(8, 0).repeat_interleave(8, 1)[:height, :width]
    return (100 * mask)[None].to(dtype), mask.to(torch.int16)


def draws(config, image, mask, crop=None, border=0, count=12, focus=None):
    augmenter = Augmenter(config, SPEC, crop or tuple(mask.shape), border)
    return [augmenter.geometry(image, mask, np.random.default_rng(seed), focus) for seed in range(count)]


def test_with_every_switch_off_nothing_changes():
    image, mask = blocks(30, 44)
    for new_image, new_mask in draws(OFF, image, mask):
        assert torch.equal(new_image, image) and torch.equal(new_mask, mask)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("switch", ["crop", "scale", "hflip", "vflip", "rotate"])
def test_each_switch_moves_image_and_mask_together(switch, dtype):
    image, mask = blocks(60, 84, dtype)
    results = draws(replace(OFF, **{switch: True}), image, mask, (40, 48))
    assert len({new_mask.numpy().tobytes() for _, new_mask in results}) > 1
    for new_image, new_mask in results:
        assert new_mask.shape == (40, 48)
        assert set(new_mask.unique().tolist()) <= {IGNORE, 0, 1, 2}
        # A slip of one pixel would leave one in twelve wrong by a whole class.
        wrong = (new_image[0].float() - 100 * new_mask).abs() > 90
        assert wrong[new_mask != IGNORE].float().mean() < 0.02


@pytest.mark.parametrize(("switch", "axis"), [("hflip", 1), ("vflip", 0)])
def test_each_flip_has_its_own_axis(switch, axis):
    image, mask = blocks(24, 32)
    seen = {new.numpy().tobytes() for _, new in draws(replace(OFF, **{switch: True}), image, mask)}
    assert seen == {mask.numpy().tobytes(), mask.flip(axis).numpy().tobytes()}


def test_masks_shrink_by_centre_aligned_nearest():
    mask = torch.arange(9, dtype=torch.int16).expand(9, 9)
    config = replace(OFF, scale=True, scale_range=[1 / 3, 1 / 3])
    ((_, shrunk),) = draws(config, mask[None].float(), mask, (3, 3), count=1)
    assert shrunk[0].tolist() == [1, 4, 7]


@pytest.mark.parametrize("rotate", [False, True])
def test_padding_is_ignored_and_never_class_0(rotate):
    image, mask = torch.full((1, 10, 14), 77, dtype=torch.uint8), torch.ones(10, 14, dtype=torch.int16)
    for new_image, new_mask in draws(replace(OFF, crop=True, rotate=rotate), image, mask, (32, 32), border=5):
        assert new_mask.shape == (42, 42)
        assert set(new_mask.unique().tolist()) == {IGNORE, 1}
        assert abs(int((new_mask == 1).sum()) - 140) <= (8 if rotate else 0)
        assert (new_image.float() - 77).abs().max() < 0.01


def test_a_crop_can_be_placed_on_a_single_rare_pixel():
    mask = torch.zeros(200, 300, dtype=torch.int16)
    mask[197, 3] = 1
    focus = pixel_of_class(mask, 1, np.random.default_rng(0))
    assert focus == (197, 3)
    for _, new_mask in draws(replace(OFF, crop=True), mask[None].float(), mask, (16, 16), focus=focus):
        assert new_mask.sum() == 1


@pytest.mark.parametrize("color", [False, True])
def test_the_colour_switch(color):
    image = blocks(16, 16, torch.float32)[0]
    changed = image.clone()
    Augmenter(replace(OFF, color=color), SPEC, (16, 16), 0).recolor_(changed, np.random.default_rng(0))
    assert torch.equal(changed, image) != color
    assert torch.corrcoef(torch.stack([changed.flatten(), image.flatten()]))[0, 1] > 0.999
