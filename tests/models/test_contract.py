"""What every model does, whatever its options."""

import ast
import re
from itertools import combinations
from pathlib import Path

import pytest
import torch

import segcli
from segcli import backends, models
from segcli.config.cards import cards
from segcli.config.model import ModelConfig
from segcli.errors import UserError
from segcli.models.dense import FullSize

TINY_ENCODERS = {
    "resnet18": {"encoder": "test_resnet"},
    "dinov2": {"encoder": "test_vit"},
    "mobile": {"encoder": "test_efficientnet"},
}
# The tiny encoders have other proportions than the real ones, and gates that see all of the image.
OWN_ENCODER = {name: {"encoder": None} for name in ("mobile", "resnet18")}
NARROW = {
    name: {"widths": [4, 4, 8, 8, 8][: len(card.defaults["widths"])], **TINY_ENCODERS.get(name, {})}
    for name, card in cards().items()
}
EVERY_MODEL = [
    {},
    {"pool": "avg"},
    {"lrn": True},
    {"encoder_addition": True},
    {"output_stride": 1},
    {"output_stride": 2},
    {"output_stride": 4, "encoder_addition": False},
]
OTHER_WINDOWS = [
    {"pool_window": 3},
    {"pool_window": 3, "pool_stride": 2, "output_stride": 2},
    {"pool_window": 3, "pool_stride": 2, "pool_padding": 0, "output_stride": 4},
    {"pool_window": 2, "pool_stride": 1},
    {"pool_window": 2, "pool_stride": 3, "pool_padding": 0},
    {"pool_window": 3, "pool_stride": 2, "pool": "avg"},
]
VALID = [
    {"padding": "valid"},
    {"padding": "valid", "output_stride": 4, "encoder_addition": True},
    {"padding": "valid", "pool": "avg", "output_stride": 2},
]
CASES = [
    *((name, options) for name in NARROW for options in EVERY_MODEL),
    *(("mini", options) for options in OTHER_WINDOWS),
    *((name, options) for name in NARROW if "valid_padding" in cards()[name].offers for options in VALID),
    ("dinov2", {"patch": 8}),
    ("dinov2", {"patch": 8, "output_stride": 4}),
]


def narrow(name, classes=3, channels=3, **options):
    torch.manual_seed(0)
    return models.build(name, classes, channels, pretrained=False, **NARROW[name] | options)


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_takes_any_size_and_reaches_every_parameter(name, options):
    model = narrow(name, classes=5, channels=2, **options)
    geometry = model.geometry
    assert geometry.stride == options.get("output_stride", geometry.stride)
    assert (geometry.border > 0) == (options.get("padding") == "valid")
    assert model.feature_stride == options.get("patch", model.feature_stride)
    height, width = 45 + 2 * geometry.border, 34 + 2 * geometry.border
    logits = model(torch.randn(2, 2, height, width))
    assert logits.shape == (2, 5, geometry.outputs(height), geometry.outputs(width))
    logits.square().mean().backward()
    for key, parameter in model.named_parameters():
        if key.startswith("laterals") and options.get("encoder_addition") is False:
            continue  # They give only an argmax.
        assert parameter.grad is not None and parameter.grad.isfinite().all(), key
        # timm starts some residual branches at zero.
        assert parameter.grad.any() or (name in TINY_ENCODERS and key.startswith("encoder.")), key

    with torch.no_grad():
        for size in [(1, 1), (2, 7), (33, 16)]:
            assert FullSize(model.eval())(torch.randn(1, 2, *size)).shape == (1, 5, *size)


@pytest.mark.parametrize("name", cards())
@torch.no_grad()
def test_no_option_is_ignored(name):
    usual, image = (
        ModelConfig(name),
        torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)) * 255,
    )
    changes = [{}, {"pool": "avg"}, {"lrn": not usual.lrn}, {"encoder_addition": not usual.encoder_addition}]
    if name == "mini":
        changes += [options for options in OTHER_WINDOWS if "output_stride" not in options]
        changes += [{"pool_window": 3, "pool_stride": 2, "pool_padding": padding} for padding in (0, 1)]
    found = [(options, narrow(name, **options)(image)) for options in changes]
    for (first, one), (second, other) in combinations(found, 2):
        assert not torch.allclose(one, other, atol=1e-3), (first, second)


@pytest.mark.parametrize("name", cards())
@pytest.mark.parametrize("output_stride", [1, 2])
def test_does_what_it_declares(name, output_stride):
    model, image = narrow(name, classes=5, output_stride=output_stride), torch.rand(2, 3, 64, 96) * 255
    logits, coarse, _ = model.outputs(image)
    assert len(coarse) == len(model.coarse_outputs) > 0
    for found, (channels, stride) in zip(coarse, model.coarse_outputs, strict=True):
        assert found.shape[1:] == (channels or 5, logits.shape[2] // stride, logits.shape[3] // stride)
    assert model.geometry.stride == output_stride

    by_class = {key for key, tensor in model.state_dict().items() if tensor.shape[:1] == (5,)}
    assert model.class_tensors() == by_class
    assert set(model.pretrained_parameters()) == set(model.encoder.parameters())
    with torch.no_grad():
        before = model.eval()(image)
        for key in by_class:  # as the temperature does
            model.state_dict()[key].mul_(2)
        before *= 2
        torch.testing.assert_close(model(image), before)
        model.classifier.bias[3] += 1
        torch.testing.assert_close(
            (model(image) - before).mean((0, 2, 3)), torch.eye(5)[3], atol=1e-4, rtol=0
        )
    (part, first), *_ = model.encoder.named_children()
    model.freeze([part])
    assert {each for each in model.parameters() if not each.requires_grad} == set(first.parameters())
    model.freeze(list(dict(model.encoder.named_children())))
    assert not any(parameter.requires_grad for parameter in model.encoder.parameters())


@pytest.mark.parametrize("name", cards())
@torch.no_grad()
def test_its_cost_covers_its_largest_map(name):
    model, widths = narrow(name, **OWN_ENCODER.get(name, {})), []
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda _, __, found: widths.append(found.numel() / 64**2))
    model.eval()(torch.zeros(1, 3, 64, 64))
    assert max(widths) <= model.cost.width <= 2 * max(widths)


@pytest.mark.parametrize("name", sorted(set(cards()) - {"dinov2"}))  # Its tokens see all of the image.
@torch.no_grad()
def test_a_shift_by_the_total_stride_only_shifts_the_logits(name):
    model = narrow(name, **OWN_ENCODER.get(name, {})).double()
    shift, reach = model.geometry.total_stride, model.geometry.reach
    image = torch.randn(2, 3, 32, 4 * reach, dtype=torch.float64)
    for _ in range(3):  # Batch norm's statistics, without which the deep maps fade.
        model(image[..., :64])
    whole, shifted = FullSize(model.eval())(image), FullSize(model)(image[..., shift:])
    middle = 2 * reach  # A pretrained encoder sees faintly beyond its reach.
    torch.testing.assert_close(shifted[..., middle - shift], whole[..., middle], rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", cards())
def test_its_card_names_real_parts_and_the_help_names_it(cli, name):
    recipe = cards()[name].recipe
    named = {*recipe.frozen_in_short_runs, *recipe.frozen_in_long_runs, *recipe.tuned_for_other_bands}
    assert named <= set(dict(narrow(name).encoder.named_children()))
    words = re.findall(r"\w+", cli("train", "--help").out)
    assert " ".join(re.findall(r"\w+", f"{name} {cards()[name].summary}")) in " ".join(words)


def test_no_code_outside_the_zoo_knows_a_model_by_its_name():
    root = Path(segcli.__file__).parent
    for file in set(root.rglob("*.py")) - {
        root / "config/cards.py",
        root / "migration.py",
        *root.glob("models/zoo/*.py"),
    }:
        constants = [
            node.value for node in ast.walk(ast.parse(file.read_bytes())) if type(node) is ast.Constant
        ]
        assert not set(cards()) & set(constants), file


@pytest.mark.parametrize(("name", "millions"), [("basic", 1.4), ("vgg16", 29.4)])
def test_has_the_papers_size(name, millions):
    with torch.device("meta"):
        model = models.build(name, 11)
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e6, 1) == millions


def test_lrn_sees_pixels_in_the_8_bit_range_at_any_depth():
    image = torch.rand(1, 3, 4, 5) * 255
    expected = torch.nn.functional.local_response_norm(image, 5)
    assert (expected / image).min() < 0.7
    torch.testing.assert_close(narrow("basic").normalize(image), expected)
    deep = narrow("basic", pixel_max=65535, std=[257] * 3)
    torch.testing.assert_close(deep.normalize(image * 257), expected)


def test_a_forward_call_leaves_no_argmax_behind():
    model = narrow("mini").eval()
    first, second = torch.randn(2, 1, 3, 20, 20)
    attributes = [dict(vars(layer)) for layer in model.modules()]
    before = model(first)
    model(second)
    assert torch.equal(model(first), before)
    assert not any(tensor.dtype == torch.uint8 for tensor in model.buffers())
    for layer, own in zip(model.modules(), attributes, strict=True):
        assert all(key in own and value is own[key] for key, value in vars(layer).items()), layer


@pytest.mark.parametrize("name", ["mini", "basic", "vgg16"])
def test_reach_bounds_what_a_pixel_depends_on(name):
    model = narrow(name, pool="avg").double().eval()
    for parameter in model.parameters():
        parameter.detach().abs_()  # so that no ReLU cuts a path
    reach = model.geometry.reach
    image = torch.rand(1, 3, 4, 2 * reach + 100, dtype=torch.float64, requires_grad=True)
    centre = reach + 50
    model(image)[..., centre].sum().backward()
    seen = image.grad.abs().sum((0, 1, 2)).nonzero().flatten()
    assert reach / 2 < (seen - centre).abs().max() <= reach


def test_an_encoder_that_rounds_sizes_down_gets_a_padded_input():
    model = narrow("resnet18", encoder="test_convnext", output_stride=4)
    assert model(torch.randn(2, 3, 45, 70)).shape == (2, 3, 12, 18)
    with pytest.raises(UserError, match=r"Raise model\.output_stride"):
        narrow("resnet18", encoder="test_convnext")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vgg16", {"padding": "valid"}, "only basic and mini"),
        ("mini", {"output_stride": 3}, "not one of 1, 2, 4"),
        ("mini", {"output_stride": 2, "pool_window": 3}, "power of the pooling stride"),
        ("mini", {"pool_padding": 2}, "from 0 to 1"),
        ("resnet18", {"pool_window": 3}, "pools 2×2"),
        ("dinov2", {"encoder": "test_resnet"}, "not a plain vision transformer"),
        ("dinov2", {"patch": 2}, "model.patch"),
        ("mobile", {"encoder": "test_resnet"}, "MobileNet or EfficientNet"),
        ("resnet18", {"encoder": "resnet1"}, "Did you mean resnet1"),
        ("resnet18", {"encoder": "hf-hub:someone/resnet18"}, "not a timm model"),
    ],
)
def test_refuses_options_that_cannot_work(name, options, message):
    with pytest.raises(UserError, match=message):
        narrow(name, **options)


def test_names_the_size_that_unpadded_convolutions_need():
    with pytest.raises(ValueError, match="at least 181 pixels"):
        narrow("basic", padding="valid")(torch.zeros(1, 3, 180, 200))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_in_use_rounding_does_not_decide_ties_in_flat_regions(backend):
    stage, flat = narrow("mini").encoder[0].eval(), torch.ones(1, 3, 16, 16)
    with torch.no_grad(), backends.use(backend):
        image = flat + 1e-5 * torch.randn_like(flat)
        in_use, in_training = (stage.train(mode)(image)[1].argmax[..., 1:-1, 1:-1] for mode in (False, True))
    assert in_training.any() and not in_use.any()
