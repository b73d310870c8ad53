import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

from segcli import backends
from segcli.backends.conv import launch as conv
from segcli.features.cache import FeatureCache
from segcli.models import fused, vit


@pytest.fixture(autouse=True)
def without_bfloat16(monkeypatch):
    found = {name: has for name, has in torch.cpu.get_capabilities().items() if "bf16" not in name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: found)
    return found


def encoders(width=64, heads=2, **options):
    """One encoder in float32, and the same after it was asked for 16 bits."""
    options = {"init_values": 1.0} | options
    source = VisionTransformer(64, 16, num_classes=0, embed_dim=width, depth=4, num_heads=heads, **options)
    for parameter in source.parameters():
        parameter.data.add_(0.15 * torch.randn_like(parameter))
    exact, quick = (fused.accelerate(torch.nn.ModuleList([vit.VitEncoder(source, 16)]))[0] for _ in range(2))
    quick.prefer_16_bits()
    return exact.eval(), quick.eval()


def gap(found, expected):
    return float((found - expected).abs().max() / expected.abs().max())


@pytest.mark.parametrize(
    ("width", "heads", "shape"),
    [(64, 2, (1, 3, 16, 16)), (96, 8, (3, 3, 80, 112)), (32, 1, (1, 3, 16, 496)), (64, 1, (1, 3, 48, 704))],
)
@torch.no_grad()
def test_integer_features_are_close_to_float(isa, width, heads, shape):
    (exact, quick), image = encoders(width, heads), torch.randn(shape)
    assert quick.cpu_precision == ("int16" if isa.startswith("avx") else "float32")
    found = gap(quick(image), exact(image))
    assert 0 < found < 2e-3 if isa.startswith("avx") else found == 0


@torch.no_grad()
def test_no_sum_overflows_when_tokens_and_weights_line_up(isa):
    exact, quick = encoders()
    block = exact.stage1[0]
    for norm, linear in ((block.norm1, block.attn.qkv), (block.norm2, block.mlp.fc1)):
        norm.bias.fill_(1e3)
        linear.weight.fill_(1e-4)
    block.mlp.fc2.weight.zero_()[:, 0] = 50
    image = torch.randn(1, 3, 64, 64)
    assert gap(quick(image), exact(image)) < 2e-3


@torch.no_grad()
def test_features_do_not_depend_on_threads_or_neighbours_in_the_batch():
    quick, tokens = encoders()[1], torch.randn(3, 37, 64)
    together = quick.through(quick.stage1, tokens)
    torch.set_num_threads(3)
    assert torch.equal(quick.through(quick.stage1, tokens[1:2]), together[1:2])


@torch.no_grad()
def test_vnni_changes_no_bit(isa, monkeypatch):
    if not (conv.has_transformer() and conv.has_vnni()):
        pytest.skip("this processor or build has no VNNI")
    # Heads of 12 and of 32 take the kernels for 4 and for 8 rows.
    cases = [(encoders(96, heads)[1], torch.randn(1, 3, 80, 112)) for heads in (8, 3)]
    found = [quick(image) for quick, image in cases]
    monkeypatch.setattr(conv, "has_vnni", lambda: False)
    assert all(torch.equal(quick(image), one) for (quick, image), one in zip(cases, found, strict=True))


@pytest.mark.parametrize("instructions", ["avx512_bf16", "amx_bf16"])
def test_bfloat16_serves_with_amx_and_for_learning(without_bfloat16, instructions):
    without_bfloat16[instructions] = True
    (exact, quick), image = encoders(), torch.randn(1, 3, 32, 32)
    integers = instructions != "amx_bf16" and conv.has_transformer()
    assert quick.cpu_precision == ("int16" if integers else "bfloat16")
    features = quick(image)
    assert features.requires_grad and 0 < gap(features.detach(), exact(image).detach()) < 0.1


def test_an_encoder_that_learns_stays_in_float():
    (exact, quick), image = encoders(), torch.randn(1, 3, 32, 32)
    features = quick(image)
    assert features.requires_grad
    assert torch.equal(features, exact(image))


@pytest.mark.parametrize("options", [{"qk_norm": True}, {"act_layer": "gelu_tanh"}, {"width": 48}])
def test_other_blocks_stay_in_float(options):
    assert encoders(**options)[1].cpu_precision == "float32"


def test_each_precision_has_its_own_cached_features():
    exact, quick = encoders()
    same = FeatureCache(exact, 16)._identity == FeatureCache(quick, 16)._identity
    assert same == (not conv.has_transformer())


def test_the_reference_back_end_neither_claims_integers_nor_shares_their_cache():
    with backends.use("reference"):
        exact, asked = encoders()
    assert asked.cpu_precision == "float32"
    assert FeatureCache(exact, 16)._identity == FeatureCache(asked, 16)._identity
