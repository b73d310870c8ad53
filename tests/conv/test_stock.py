"""The benchmark's baselines are stock, compute the same function, and get what torch can offer."""

import copy

import pytest
import torch

from scripts.benchmarks.stock import Features, stock_model
from segcli import models
from segcli.models import vit


@pytest.mark.parametrize("name", ["mini", "resnet18", "mobile"])
@torch.no_grad()
def test_a_baseline_gives_the_same_logits_from_none_of_our_layers(convolutions, name):
    ours, image = models.build(name, 3, pretrained=False).eval(), torch.rand(1, 3, 64, 64) * 255
    stock = stock_model(copy.deepcopy(ours), torch.channels_last)
    convolutions.clear()
    logits = stock(image)
    assert not convolutions
    assert not [layer for layer in stock.modules() if type(layer).__module__.startswith("segcli")]
    found = ours(image)
    assert (found - logits).abs().median() < 1e-3 * logits.abs().median()  # Rounding may move an argmax.


@torch.no_grad()
def test_the_baseline_for_the_default_step_gives_the_same_logits(convolutions):
    ours = models.build("dinov2", 3, encoder="test_vit", pretrained=False).train()
    ours.standardise.eval()
    inputs = torch.rand(2, 3, 64, 64) * 255, torch.randn(2, ours.encoder.out_channels, 4, 4)
    stock = stock_model(copy.deepcopy(ours), torch.channels_last)
    logits = stock(*inputs)
    assert not convolutions
    assert (ours.outputs(*inputs).logits - logits).abs().median() < 1e-4 * logits.abs().median()


@pytest.mark.parametrize("has_bfloat16", [True, False])
@torch.no_grad()
def test_the_baseline_for_features_takes_bfloat16_wherever_the_processor_has_it(monkeypatch, has_bfloat16):
    monkeypatch.setattr(vit, "cpu_has_bfloat16", lambda: has_bfloat16)
    model = models.build("dinov2", 3, encoder="test_vit", pretrained=False).eval()
    stock, products = stock_model(Features(model), torch.contiguous_format), []
    stock.encoder.stage4[-1].mlp.register_forward_hook(lambda *arguments: products.append(arguments[2].dtype))
    stock(torch.rand(1, 3, 32, 32))
    assert products == [torch.bfloat16 if has_bfloat16 else torch.float32]
    assert type(stock.encoder) is vit.VitEncoder
