import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from segcli import backends, models, ops
from segcli.backends.conv import launch as conv
from segcli.models.fused import accelerate, recompute, rules
from segcli.models.fused.blocks import AddEnlarged, Classifier, ConvBlock, DecoderBlock, EncoderBlock
from segcli.models.pooling import Pooling
from segcli.models.zoo.mini import Mini
from segcli.models.zoo.mobile import _split_norms as split_norms
from tests.conv.oracles import assert_close, assert_matches_float64, input_without_ties, randomize_norms


@pytest.fixture(autouse=True)
def small_maps_are_recomputed_too(monkeypatch):
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", 0)


class Stage(nn.Module):
    """An encoder block, a block in between, the decoder block and a classifier."""

    def __init__(self, kernel=3, depth=2, channels=3, pooling=(), addition=False, relu=True, head=1):
        super().__init__()
        pooling = Pooling(*pooling)
        self.down = EncoderBlock(
            ConvBlock([channels, *[17] * depth], kernel), pooling, keep_features=addition
        )
        self.middle = ConvBlock([17, 17], 1)
        self.up = DecoderBlock(ConvBlock([17, *[9] * depth], kernel, relu=relu), pooling)
        self.head = Classifier(9, 5, head) if head else None
        randomize_norms(self)

    def forward(self, x):
        y, switches = self.down(x)
        return self.up(self.middle(y), switches, self.head)


STAGES = {
    "like mini": {},
    "like basic": {"kernel": 7, "depth": 1, "relu": False},
    "like vgg16": {"depth": 3, "channels": 21, "head": 3},
    "encoder addition": {"addition": True, "head": 0},
    "no transform": {"kernel": 5, "depth": 1, "addition": True},
    "average pooling": {"pooling": ("avg",), "addition": True},
    "overlapping windows": {"pooling": ("max", 3, 2, 1), "depth": 1},
}


@pytest.mark.parametrize("training", [True, False], ids=["training", "frozen norms"])
@pytest.mark.parametrize("options", STAGES.values(), ids=STAGES)
def test_blocks_match_float64(isa, convolutions, options, training):
    stage = Stage(**options).train(training)
    assert_matches_float64(stage, (2, options.get("channels", 3), 11, 13))
    assert {tuple(layer.weight.shape) for layer in stage.modules() if isinstance(layer, nn.Conv2d)} == set(
        convolutions
    )


@pytest.mark.parametrize("smallest", [5000, 1 << 30], ids=["some", "all"])
@pytest.mark.parametrize("addition", [False, True])
def test_saving_small_maps_gives_the_gradients_of_recomputing_them(monkeypatch, smallest, addition):
    stage, x = Stage(addition=addition), torch.randn(2, 3, 11, 13)
    expected = torch.autograd.grad(stage(x).square().sum(), list(stage.parameters()))
    monkeypatch.setattr(recompute, "SMALLEST_BYTES", smallest)
    found = torch.autograd.grad(stage(x).square().sum(), list(stage.parameters()))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("channels", [1, 11, 35])
@pytest.mark.parametrize(
    ("fine", "coarse"), [((1, 1), (1, 1)), ((2, 7), (1, 4)), ((9, 12), (5, 6)), ((3, 4), (4, 5))]
)
def test_adding_an_enlarged_map_matches_float64(isa, channels, fine, coarse):
    maps = [torch.randn(2, channels, *size, requires_grad=True) for size in (fine, coarse)]
    found, expected = AddEnlarged()(*maps), AddEnlarged()(*(x.double() for x in maps))
    assert "AddEnlarged" in found.grad_fn.name() and "AddEnlarged" not in expected.grad_fn.name()
    assert_close(found.detach(), expected.detach(), 1e-6)
    upstream = torch.randn_like(expected)
    for pair in zip(*(torch.autograd.grad(y, maps, upstream.to(y)) for y in (found, expected)), strict=True):
        assert_close(*pair, 1e-6)


@pytest.mark.parametrize("coarse", [(1, 2, 2, 3), (1, 2, 3, 2), (1, 1, 3, 3), (2, 2, 3, 3)])
def test_an_enlarged_map_must_cover_the_fine_one(coarse):
    with pytest.raises(ValueError, match="does not cover"):
        AddEnlarged()(torch.randn(1, 2, 5, 5), torch.randn(coarse))


@pytest.mark.parametrize("addition", [False, True])
def test_valid_padding_matches_float64(convolutions, addition):
    model = models.build("mini", 3, widths=[5, 6], padding="valid", encoder_addition=addition)
    assert_matches_float64(randomize_norms(model), (1, 3, 29, 31))
    assert convolutions


@pytest.mark.parametrize("input_gradient", [True, False])
@pytest.mark.parametrize("frozen", ["down", "down.block.convs", "up.block.norms", "head"])
def test_frozen_parameters_get_no_gradient(frozen, input_gradient):
    stage = Stage()
    stage.get_submodule(frozen).requires_grad_(False)
    assert_matches_float64(stage, (2, 3, 7, 9), input_gradient)


def test_parameters_need_not_be_dense(convolutions):
    stage = Stage()
    for parameter in stage.parameters():
        parameter.data = torch.stack([parameter.data] * 2, -1)[..., 0]
    assert_matches_float64(stage, (2, 3, 7, 9))
    assert convolutions


def test_one_backward_pass_serves_a_plain_and_a_fused_call(convolutions):
    block = ConvBlock([96, 96], 3)
    small, large = (block(torch.randn(1, 96, size, size)) for size in (4, 8))
    assert len(convolutions) == 1
    (small.sum() + large.sum()).backward()


@pytest.mark.parametrize("training", [True, False], ids=["training", "frozen norms"])
def test_a_small_norm_weight_makes_no_ties(isa, training):
    down, x = EncoderBlock(ConvBlock([3, 8], 3), Pooling(), keep_features=False), torch.randn(2, 3, 12, 12)
    down.block.train(training)
    with torch.set_grad_enabled(training):
        expected = down(x)[1].argmax
        down.block.norms[0].weight.data.mul_(2**-20)
        assert torch.equal(down(x)[1].argmax, expected)


def test_flat_regions_tie_however_large_the_input(isa):
    down = EncoderBlock(ConvBlock([3, 8], 7), Pooling(), keep_features=False)
    x = torch.randn(2, 3, 1, 1).expand(-1, -1, 24, 24) * 1e4
    assert not down(x)[1].argmax[..., 2:-2, 2:-2].any()


def test_cumulative_running_statistics():
    stage = Stage()
    for norm in stage.down.block.norms:
        norm.momentum = None
    stage(torch.randn(2, 3, 7, 9))
    assert_matches_float64(stage, (2, 3, 7, 9))


@pytest.mark.parametrize("training", [True, False])
def test_an_accelerated_encoder_keeps_its_function_and_keys(convolutions, training):
    from timm.models.resnet import BasicBlock, downsample_conv

    plain = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=not training),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        BasicBlock(8, 8),
        BasicBlock(8, 12, stride=2, downsample=downsample_conv(8, 12, 1, stride=2)),
        nn.Conv2d(12, 12, 3, padding=2, dilation=2),
    )
    fast = accelerate(copy.deepcopy(randomize_norms(plain).train(training)))
    x = input_without_ties(plain, (2, 3, 9, 7))
    assert_close(fast(x), plain(x))
    assert convolutions == [
        (8, 3, 3, 3),
        (8, 8, 3, 3),
        (8, 8, 3, 3),
        (12, 8, 3, 3),
        (12, 12, 3, 3),
        (12, 8, 1, 1),
    ]
    assert list(fast.state_dict()) == list(plain.state_dict())
    assert_matches_float64(fast, (2, 3, 9, 7))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["resnet18", "mobile"])
def test_whole_encoders_run_on_the_kernels_and_match_float64(convolutions, name, training):
    encoder = randomize_norms(models.build(name, 2, pretrained=False).encoder).train(training)
    exact, x = copy.deepcopy(encoder).double(), torch.randn(4, 3, 128, 128)
    convolutions.clear()
    found = encoder(x)[-1]
    with backends.use("reference"):
        expected = exact(x.double())[-1]
    assert_close(found.detach(), expected.detach(), 1e-3)
    assert len(convolutions) == sum(isinstance(layer, nn.Conv2d) for layer in encoder.modules())


def test_a_chain_of_mobile_blocks_matches_float64(convolutions):
    from timm.models._efficientnet_blocks import ConvBnAct, UniversalInvertedResidual

    chain = nn.Sequential(
        ConvBnAct(3, 8, 3, stride=2),
        ConvBnAct(8, 8, 1, skip=True),
        UniversalInvertedResidual(8, 8, 3, 5, exp_ratio=2, layer_scale_init_value=None),
        nn.MaxPool2d(3, 2, 1),
    )
    split_norms(chain)
    chain = accelerate(randomize_norms(chain))
    chain[2].dw_start.bn[0].bias.requires_grad_(False)  # The next batch norm cancels its gradient.
    assert_matches_float64(chain, (2, 3, 9, 11))
    assert len(set(convolutions)) == 6


@pytest.mark.parametrize("part", ["pw_proj", "pw_proj.bn", "drop_path"])
def test_what_a_hook_kept_is_not_overwritten_by_the_shortcut(part):
    from timm.models._efficientnet_blocks import UniversalInvertedResidual

    plain, x, kept = UniversalInvertedResidual(8, 8, layer_scale_init_value=None), torch.randn(2, 8, 5, 7), []
    split_norms(plain)
    for block in (plain, accelerate(copy.deepcopy(plain))):
        block.get_submodule(part).register_forward_hook(lambda *arguments: kept.append(arguments[2]))
        block(x)
    assert_close(kept[1], kept[0])


def test_layers_swapped_in_an_accelerated_block_are_used():
    from timm.models.resnet import BasicBlock

    plain, x = BasicBlock(4, 4), torch.randn(2, 4, 7, 9)
    fast = accelerate(copy.deepcopy(plain))
    plain.act1 = fast.act1 = nn.SiLU()
    assert_close(fast(x), plain(x))


@pytest.mark.parametrize(("name", "widths"), [("mini", [16, 160]), ("basic", [48, 48])])
def test_steps_repeat_exactly(isa, name, widths):
    model, x = models.build(name, 4, widths=widths), torch.rand(2, 3, 45, 51) * 255

    def step():
        loss = model(x).square().mean()
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    assert all(map(torch.equal, step(), step()))


@pytest.mark.parametrize("name", ["mini", "basic"])
@pytest.mark.slow
def test_a_training_curve_follows_the_reference(name):
    images = F.interpolate(torch.randn(4, 3, 6, 6), size=(29, 31), mode="bilinear")
    target, start = images.argmax(1), models.build(name, 3, widths=[8, 12], encoder_addition=True)

    def curve(backend):
        model, losses = copy.deepcopy(start), []
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.8)
        with backends.use(backend):
            for _ in range(25):
                optimizer.zero_grad()
                losses.append(ops.cross_entropy(model(images), target))
                losses[-1].backward()
                optimizer.step()
        return torch.stack(losses).detach()

    found, expected = curve("auto"), curve("reference")
    assert expected[-1] < 0.6 * expected[0]
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0)


@pytest.fixture
def alive(monkeypatch):
    """Lists the channels and heights of the kernels' maps that are still held."""
    storages, empty = [], conv.memory.empty

    def record(shape, *arguments, **options):
        tensor = empty(shape, *arguments, **options)
        if len(shape) == 4 and tensor.is_floating_point():
            storages.append((shape[1], shape[2], weakref.ref(tensor.untyped_storage())))
        return tensor

    monkeypatch.setattr(conv.memory, "empty", record)
    return lambda: [(channels, height) for channels, height, storage in storages if storage() is not None]


def test_only_one_map_a_layer_is_kept_and_none_next_to_the_image(alive, monkeypatch):
    monkeypatch.setattr(Mini, "depths", (2,))
    model = models.build("mini", 2, widths=[5, 6])
    loss = model(torch.rand(1, 3, 16, 16)).sum()
    assert alive() == [(3, 16), (6, 8), (6, 8), (6, 8), (5, 8), (5, 16), (5, 16)]
    loss.backward()
    model.zero_grad()
    assert alive() == []


def test_checkpointing_keeps_only_the_result(alive):
    stage, x = Stage(addition=True, head=0), torch.randn(2, 3, 7, 9)
    y = checkpoint(stage, x, use_reentrant=False)
    assert alive() == [(9, 7)]
    found, expected = (torch.autograd.grad(z.square().sum(), list(stage.parameters())) for z in (y, stage(x)))
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("module", [Classifier(3, 4), ConvBlock([3, 4], 3)], ids=["classifier", "block"])
def test_second_derivatives_are_refused_rather_than_dropped(module):
    x = torch.randn(2, 3, 7, 9, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(module(x).sum(), x, create_graph=True)
    with backends.use("reference"):
        assert torch.autograd.grad(module(x).sum(), x, create_graph=True)[0].requires_grad


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@torch.no_grad()
def test_forward_mode_keeps_its_tangent():
    block, x = ConvBlock([3, 4], 3, relu=False).eval(), torch.randn(1, 3, 5, 5)
    with forward_ad.dual_level():
        y, tangent = forward_ad.unpack_dual(block(forward_ad.make_dual(x, x)))
    assert_close(tangent, y)  # the block is linear


def test_backward_can_run_twice_and_leaves_its_upstream_alone():
    stage, x = Stage(head=0), torch.randn(2, 3, 9, 8, requires_grad=True)
    y = stage(x)
    upstream = torch.randn_like(y)
    given = upstream.clone()
    first, second = (torch.autograd.grad(y, x, given, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(given, upstream)


def test_a_map_changed_between_blocks_is_saved_as_changed():
    class Doubling(Stage):
        def forward(self, x):
            y, switches = self.down(x)
            return self.up(self.middle(y.mul_(2)), switches, self.head)

    assert_matches_float64(Doubling(), (2, 3, 7, 9))


def test_weights_changed_before_backward_are_an_error():
    stage = Stage()
    y = stage(torch.randn(2, 3, 7, 9))
    with torch.no_grad():
        stage.down.block.convs[0].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@torch.no_grad()
def test_inference_sees_every_change_of_weights():
    stage, x = Stage().eval(), torch.randn(1, 3, 7, 9)
    before = stage(x)
    for tensor in (stage.down.block.convs[0].weight, stage.up.block.norms[1].running_mean):
        tensor.data.neg_()  # which no version counter notices
        after = stage(x)
        assert not torch.allclose(before, after)
        assert torch.equal(after, before := copy.deepcopy(stage)(x))


def test_torch_keeps_what_the_kernels_cannot_do_or_do_slowly(convolutions):
    block, x = ConvBlock([3, 4], 3), torch.randn(2, 3, 6, 6)
    with backends.use("reference"):
        block(x)
    with torch.autocast("cpu"):
        assert block(x).dtype == torch.bfloat16
    nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(block)).eval()(x)
    accelerate(nn.Conv2d(3, 6, 3, groups=3))(x)
    forgetful = copy.deepcopy(block)
    forgetful.norms[0].running_mean = forgetful.norms[0].running_var = None
    forgetful(x)
    ConvBlock([128, 128], 3)(torch.randn(1, 128, 4, 4))
    assert block.eval()(x[:0]).shape == (0, 4, 6, 6)
    assert not convolutions
    block(x)
    assert convolutions


def test_hooks_see_their_layers_and_change_nothing():
    stage, seen = Stage(addition=True), []
    stage.up.block.norms[0].register_forward_hook(lambda *arguments: seen.append(arguments[2].dtype))
    assert_matches_float64(stage, (2, 3, 7, 9))
    assert torch.float32 in seen


def test_global_backward_hooks_see_every_layer():
    seen = []
    with nn.modules.module.register_module_full_backward_hook(lambda module, *_: seen.append(type(module))):
        ConvBlock([3, 4], 3, relu=False)(torch.randn(2, 3, 5, 5, requires_grad=True)).sum().backward()
    assert set(seen) == {ConvBlock, nn.Conv2d, nn.BatchNorm2d}


def test_one_value_per_channel_cannot_be_normalised():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        ConvBlock([3, 4], 3)(torch.randn(1, 3, 1, 1))


@pytest.mark.parametrize("name", rules.PRIVATE_NAMES[:3])
def test_a_torch_without_a_private_name_gets_the_plain_path(monkeypatch, convolutions, capsys, name):
    monkeypatch.delattr(f"torch.{name}")
    with torch.no_grad():
        assert models.build("mini", 2, widths=[4]).eval()(torch.rand(1, 3, 8, 8)).shape == (1, 2, 8, 8)
    assert not convolutions and name in capsys.readouterr().err
