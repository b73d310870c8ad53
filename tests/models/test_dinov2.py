import re
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from segcli import models
from segcli.errors import UserError
from segcli.models import vit
from segcli.models.vit import VitEncoder, windows_along


def tiny(channels=3, **options):
    torch.manual_seed(0)
    return models.build("dinov2", 3, channels, encoder="test_vit", **{"pretrained": False} | options).eval()


def random_vit(**options):
    torch.manual_seed(1)
    source = timm.create_model("test_vit", num_classes=0, **options).eval()
    for parameter in source.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    return source


@torch.no_grad()
def test_the_features_are_timms_own():
    source, image = random_vit(), torch.randn(2, 3, 160, 160)
    expected = source.forward_intermediates(image, [2, 3, 5], norm=True, intermediates_only=True)
    torch.testing.assert_close(VitEncoder(source, 16)(image), torch.cat(expected, 1), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_finer_patches_equal_enlarging_each_patch():
    source, image = random_vit(), torch.randn(1, 3, 8, 8)
    enlarged = F.interpolate(image, (16, 16), mode="bicubic", antialias=True)
    torch.testing.assert_close(
        VitEncoder(source, 8)(image), VitEncoder(source, 16)(enlarged), atol=1e-4, rtol=0
    )


def test_windows_serve_every_position_from_inside_their_margin():
    for length in range(1, 200):
        windows, serving, place = windows_along(length, torch.device("cpu"))
        positions, side = torch.arange(length), windows.shape[1]
        assert torch.equal(windows[serving, place], positions)
        assert side <= vit.WINDOW and (len(windows) == 1) == (length <= vit.WINDOW)
        to_edge = torch.minimum(positions, length - 1 - positions).clamp(max=vit.WINDOW_MARGIN)
        assert (torch.minimum(place, side - 1 - place) >= to_edge).all()


@torch.no_grad()
def test_a_large_image_gets_the_features_of_its_windows(monkeypatch):
    monkeypatch.setattr(vit, "WINDOW", 8)
    encoder, image = VitEncoder(random_vit(), 16), torch.randn(2, 3, 12 * 16, 16 * 16)
    corner = encoder(image[1:, :, -8 * 16 :, -8 * 16 :])
    torch.testing.assert_close(encoder(image)[1:, :, -6:, -6:], corner[..., 2:, 2:], atol=1e-4, rtol=0)


def test_the_encoder_gets_its_own_mean_and_deviation_whatever_the_datas():
    image = torch.rand(1, 5, 4, 4) * 255
    expected = image[:, :3] / 127.5 - 1  # test_vit was trained at 0.5 ± 0.5
    torch.testing.assert_close(tiny(mean=[10] * 3, std=[3] * 3).encoder_input(image[:, :3]), expected)
    torch.testing.assert_close(tiny(5).encoder_input(image)[:, :3], expected)
    torch.testing.assert_close(tiny(1).encoder_input(image[:, :1]), expected[:, [0, 0, 0]])


def test_deep_images_reach_the_encoder_by_their_own_statistics():
    model = tiny(1, mean=[900], std=[50], pixel_max=4095)
    assert model.encoder_input(torch.full((1, 1, 1, 1), 1000.0)).flatten().tolist() == [2, 2, 2]


@torch.no_grad()
@pytest.mark.parametrize(("bands", "groups"), [(4, 2), (5, 2), (7, 3), (20, 4)])
def test_every_band_reaches_the_features(bands, groups):
    model, images = tiny(bands), (torch.rand(1, bands, 16, 16) * 255).repeat(bands + 1, 1, 1, 1)
    images[range(1, bands + 1), range(bands)] = 0
    whole, *each_without_one = model.encoder(model.encoder_input(images))
    assert len(whole) == model.encoder.out_channels == groups * tiny().encoder.out_channels
    assert not any(torch.allclose(features, whole, atol=1e-3) for features in each_without_one)


@torch.no_grad()
def test_a_fourth_band_is_encoded_as_a_grey_image_would_be():
    image = torch.rand(2, 4, 32, 32) * 4095
    four, grey = (tiny(n, mean=[2000] * n, std=[1000] * n, pixel_max=4095) for n in (4, 1))
    expected = grey.encoder(grey.encoder_input(image[:, 3:]))
    torch.testing.assert_close(four.encoder(four.encoder_input(image)).chunk(2, 1)[1], expected)


@torch.no_grad()
def test_bands_that_the_encoder_lacks_still_count():
    model, image = tiny(5, encoder_bands=3), torch.rand(1, 5, 32, 32) * 255
    assert not torch.allclose(model(image), model(image * torch.tensor([1, 1, 1, 1, 0]).view(5, 1, 1)))


@torch.no_grad()
def test_bfloat16_changes_the_features_only_slightly(monkeypatch):
    monkeypatch.setattr(vit, "cpu_has_bfloat16", lambda: True)
    model, image = tiny(), torch.randn(1, 3, 48, 48)
    exact = model.encoder(image)
    model.prefer_16_bits()
    assert 0 < (model.encoder(image) - exact).abs().mean() < 0.02


def in_transformers_names(source):
    weights = {}
    for key, tensor in source.state_dict().items():
        key = re.sub(r"ls(\d)\.gamma", r"layer_scale\1.lambda1", key).replace("blocks", "encoder.layer")
        key = key.replace("attn.proj", "attention.output.dense").replace(
            "pos_embed", "embeddings.position_embeddings"
        )
        key = key.replace("patch_embed.proj", "embeddings.patch_embeddings.projection")
        key = re.sub("^norm", "layernorm", key.replace("cls_token", "embeddings.cls_token"))
        if "attn.qkv" in key:
            for name, part in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                weights[key.replace("attn.qkv", f"attention.attention.{name}")] = part.clone()
        else:
            weights[key] = tensor
    return weights


def test_weights_load_as_dinov2_is_published(tmp_path, monkeypatch):
    source, file = random_vit(init_values=0.1), tmp_path / "model.safetensors"
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, init_values=0.1))
    weights = in_transformers_names(source)
    save_file(weights, file)
    loaded = tiny(pretrained=True, weights=str(file)).encoder
    torch.testing.assert_close(loaded.state_dict(), VitEncoder(source, 16).state_dict())

    del weights["encoder.layer.2.mlp.fc1.bias"]
    save_file(weights, file)
    with pytest.raises(UserError, match=r"model\.safetensors does not hold weights.*lacks.*blocks\.2\.mlp"):
        tiny(pretrained=True, weights=str(file))


@pytest.mark.parametrize("patch", [4, 6, 11, 14, 24, 32])
def test_any_patch_gives_features_at_the_centres_of_the_decoder_s_cells(patch):
    model = models.build("dinov2", 2, encoder="test_vit", pretrained=False, patch=patch).eval()
    assert model(torch.zeros(1, 3, 75, 101)).shape == (1, 2, 38, 51)
    stride, centres = model.feature_stride, (torch.arange(-(-101 // patch)) + 0.5) * patch
    found = model.encoder._resampled(centres.view(1, 1, -1, 1), 2, 101).flatten()
    expected = ((torch.arange(-(-101 // stride)) + 0.5) * stride).clamp(centres[0], centres[-1])
    torch.testing.assert_close(found, expected)


@torch.no_grad()
def test_fitted_features_have_one_spread_but_flat_channels_are_not_blown_up():
    features = torch.randn(4, 5, 20, 20) * torch.tensor([1, 1.5, 1, 30, 1e-4]).view(-1, 1, 1) + 7
    layer = vit.Standardise(5).eval()
    layer.fit(features)
    spread, mean = torch.std_mean(layer(features), (0, 2, 3))
    torch.testing.assert_close(spread, torch.tensor([1.0, 1, 1, 1, 0]), atol=0.01, rtol=0)
    assert mean.abs().max() < 1e-3
