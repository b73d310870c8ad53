import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file

from segcli import models
from segcli.errors import UserError


def published(name, folder):
    """A timm model with distinct statistics, and a file of its weights as the hub would serve it."""
    torch.manual_seed(1)
    source = timm.create_model(name).eval()
    for key, tensor in source.state_dict().items():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.0) if key.endswith(("var", "weight")) else tensor.normal_(0, 0.1)
    save_file(source.state_dict(), folder / "model.safetensors")
    return source, str(folder / "model.safetensors")


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_the_encoder_takes_weights_from_a_file_and_adapts_its_first_layer(tmp_path, channels):
    source, file = published("test_resnet", tmp_path)
    encoder = models.build("resnet18", 2, channels, encoder="test_resnet", weights=file).encoder
    assert torch.equal(encoder.layer4[0].conv1.weight, source.layer4[0].conv1.weight)
    first, original = encoder.conv1[0].weight, source.conv1[0].weight
    expected = {1: original.sum(1, keepdim=True), 3: original, 5: original[:, [0, 1, 2, 0, 1]] * 3 / 5}
    torch.testing.assert_close(first, expected[channels])


def test_vgg16_computes_what_the_published_encoder_does(monkeypatch):
    # The real classifier has 120 M parameters that nothing here needs.
    layers = timm.models.vgg.cfgs["vgg16"]
    source = timm.models.vgg.VGG(layers, mlp_ratio=0.001, norm_layer=torch.nn.BatchNorm2d).features.eval()
    for module in source:
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.normal_(module.bias, 0, 0.1)
    monkeypatch.setattr("segcli.models.zoo.vgg16.create_encoder", lambda *_: source)
    model = models.build("vgg16", 2, pretrained=True).eval()
    x = image = torch.randn(1, 3, 32, 32)
    with torch.no_grad():
        for stage in model.encoder:
            x, _ = stage(x)
        torch.testing.assert_close(x, source(image), rtol=1e-3, atol=1e-4)


def test_offline_the_error_names_the_ways_out():
    with pytest.raises(UserError, match=r"(?s)Cannot get.*model\.weights=FILE.*model\.pretrained=false"):
        models.build("resnet18", 2, encoder="test_resnet.r160_in1k")


def test_a_wrong_weights_file_is_named(tmp_path):
    save_file({"other": torch.zeros(1)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match=r"other\.safetensors does not hold weights"):
        models.build("resnet18", 2, encoder="test_resnet", weights=str(tmp_path / "other.safetensors"))


@pytest.fixture
def empty_hub_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize(
    "settings", ["model=resnet18", "model=dinov2", "model=mobile", "model=vgg16 model.pretrained=true"]
)
def test_missing_weights_are_reported_before_the_data_is_read(cli, empty_hub_cache, tmp_path, settings):
    refused = cli("train", "--data", tmp_path / "not-read", *settings.split())
    assert (
        refused.code == 2 and "HF_HUB_OFFLINE is set" in refused.err and "model.weights=FILE" in refused.err
    )


@pytest.mark.parametrize(
    ("name", "encoder"), [("resnet18", "test_resnet.r160_in1k"), ("dinov2", "test_vit.r160_in1k")]
)
def test_downloaded_weights_need_no_network(empty_hub_cache, tmp_path, name, encoder):
    repository = tmp_path / "hub" / f"models--timm--{encoder}"
    for folder in ("refs", "snapshots/abc"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text("abc")
    source, _ = published(encoder, repository / "snapshots/abc")
    loaded = models.build(name, 2, encoder=encoder).encoder
    assert any(torch.equal(list(loaded.parameters())[-1], parameter) for parameter in source.parameters())
