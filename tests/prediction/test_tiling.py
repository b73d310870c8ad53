import numpy as np
import pytest
import torch
import torch.nn.functional as F

from segcli import models
from segcli.data import rescale
from segcli.errors import UserError
from segcli.models import vit
from segcli.models.dense import FullSize
from segcli.prediction import Network, Options, Segmenter
from segcli.prediction import segmenter as segmenter_module
from tests.prediction.helpers import CPU, all_logits, random_image, random_model, segmenter_of, spec_of


def whole_image(model, image, size):
    with torch.no_grad():
        return F.interpolate(FullSize(model)(image[None]), size, mode="bilinear")[0].float()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pool": "avg"},
        {"pool_window": 3, "pool_stride": 2},
        {"pool_window": 3, "widths": (8, 8)},
        {"name": "basic", "widths": (4, 4), "encoder_addition": True},
    ],
    ids=str,
)
def test_tiles_give_the_logits_of_the_whole_image(options):
    model, image = random_model(**options), random_image(139, 173)
    segmenter = segmenter_of(model, tile=64)
    assert len(list(segmenter.blocks(image))) >= 9
    torch.testing.assert_close(all_logits(segmenter, image), whole_image(model, image, (139, 173)))


@pytest.mark.parametrize("tile", [0, 40])
@pytest.mark.parametrize("scale", [1, 0.37])
def test_averaging_is_the_mean_probability_over_scales_and_mirror_images(tile, scale):
    model, image = random_model(widths=(8, 8)), random_image(131, 157)
    scaled = rescale(image, spec_of(scale=scale))
    views = [rescale(scaled, spec_of(scale=zoom)) for zoom in (0.75, 1.3)]
    passes = [whole_image(model, view, scaled.shape[1:]) for view in views]
    passes += [whole_image(model, view.flip(-1), scaled.shape[1:]).flip(-1) for view in views]
    mean = torch.stack(passes).softmax(1).mean(0, keepdim=True)
    expected = F.interpolate(mean.log(), image.shape[1:], mode="bilinear")[0]

    segmenter = segmenter_of(model, spec_of(scale=scale), tile=tile, flip=True, scales=(0.75, 1.3))
    torch.testing.assert_close(all_logits(segmenter, image), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [(1, 1), (1, 90), (90, 2)])
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_slivers_are_predicted(size, padding):
    model, image = random_model(widths=(4, 4), padding=padding), random_image(*size)
    options = {"spec": spec_of(scale=0.5), "flip": True, "scales": (0.5, 1)}
    tiled, whole = (all_logits(segmenter_of(model, tile=tile, **options), image) for tile in (16, 0))
    torch.testing.assert_close(tiled, whole)


@pytest.mark.parametrize("scale", [1, 0.2])
def test_neither_tiles_nor_blocks_grow_with_the_image(monkeypatch, scale):
    monkeypatch.setattr(segmenter_module, "MEMORY_BYTES", 0)
    monkeypatch.setattr(segmenter_module, "MIN_TILE_BYTES", 24_000_000)
    monkeypatch.setattr(segmenter_module, "BLOCK_VALUES", 50_000)
    seen = []

    def run(tile):
        seen.append(tile[0, 0].numel())
        return tile

    network = Network(run, total_stride=8, reach=16, device=CPU, width=16)
    segmenter = Segmenter(network, spec_of(scale=scale), Options(flip=True, scales=(1, 1.5)))
    sizes = [block.logits.numel() for block in segmenter.blocks(random_image(900, 1100))]
    assert sum(sizes) == 3 * 900 * 1100
    assert max(sizes) <= 50_000
    assert max(seen) < 240**2


@pytest.mark.parametrize(
    "options", [{"tile": -1}, {"scales": ()}, {"scales": (0,)}, {"scales": (float("nan"),)}]
)
def test_impossible_options_are_refused(options):
    with pytest.raises(UserError, match="Give"):
        Options(**options)


def test_arrays_and_tensors_get_the_same_logits():
    segmenter = segmenter_of(random_model(), spec_of(scale=0.6), tile=32, flip=True, scales=(1, 1.3))
    image = random_image(70, 90)
    for array, tensor in zip(segmenter.blocks(image.numpy()), segmenter.blocks(image), strict=True):
        np.testing.assert_allclose(array.logits, tensor.logits.numpy(), atol=1e-5)


def test_each_tile_of_a_transformer_is_one_window(monkeypatch):
    monkeypatch.setattr(segmenter_module, "MEMORY_BYTES", 0)
    monkeypatch.setattr(segmenter_module, "MIN_TILE_BYTES", 100_000_000)
    torch.manual_seed(0)
    model, seen = models.build("dinov2", 3, pretrained=False, encoder="test_vit").eval(), []
    model.encoder.register_forward_pre_hook(lambda _, given: seen.append(max(given[0].shape[2:])))
    assert not all_logits(segmenter_of(model), random_image(300, 1500)).isnan().any()
    assert len(seen) == 4 and max(seen) <= vit.WINDOW * model.feature_stride
