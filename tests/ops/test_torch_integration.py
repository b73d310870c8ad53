"""opcheck, gradcheck, autocast, torch.compile and torch.export."""

import subprocess
import sys
from fractions import Fraction

import pytest
import torch

from segcli import backends, ops

WINDOW = [3, 2], [2, 2], [1, 0]


def samples(device, layout):
    def leaf(*shape):
        return torch.randn(shape, device=device).contiguous(memory_format=layout).requires_grad_()

    x, y = leaf(2, 3, 5, 7), leaf(2, 3, 3, 4)
    argmax = ops.max_pool(x, *WINDOW, True)[1]
    target, weight = torch.randint(3, (2, 10, 14), device=device), torch.rand(3, device=device)
    loss = True, 0.5, 2.0, 255, 0.5
    return {
        "max_pool": (x, *WINDOW, True, 0.0),
        "unpool": (y, argmax, [5, 7], *WINDOW),
        "gather": (x, argmax, *WINDOW),
        "avg_pool": (x, *WINDOW, True),
        "avg_pool_backward": (y.detach(), [5, 7], True, *WINDOW),
        "lrn": (x, 3, 1.0, 0.75, 1.0),
        "lrn_backward": (x.detach(), x.detach() + 1, 3, 1.0, 0.75, 1.0),
        "pixel_loss": (x, target, weight, None, "valid", True, *loss),
        "pixel_loss_backward": (weight.sum(), x.detach(), target, weight, *loss),
        "adjust_target": (target, [5, 7], 0.5),
    }


def network(x, target):
    y, argmax = ops.max_pool(ops.lrn(x, 3, alpha=1.0), 2, ceil_mode=True)
    z = ops.avg_pool(ops.unpool(y * 2, argmax, x.shape), 3, 1, "auto")
    return (
        ops.focal_loss(z, target, resample_target=Fraction(1, 3))
        + ops.cross_entropy(z, target, resample_target=1 / 3, num_gradients=1)
        + ops.spatial_nll(z, ops.adjust_target(target, z.shape[2:], 1 / 3))
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_opcheck(device, layout):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    for name, arguments in samples(device, layout).items():
        results = torch.library.opcheck(getattr(torch.ops.segcli, name), arguments, test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}


def test_opcheck_with_dynamic_tracing():
    """Tracing is slow and sees no kernel, so once is enough."""
    for name, arguments in samples("cpu", torch.channels_last).items():
        results = torch.library.opcheck(
            getattr(torch.ops.segcli, name), arguments, test_utils="test_aot_dispatch_dynamic"
        )
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: ops.unpool(*ops.max_pool(x, 2, 1), x.shape, 2, 1),
        lambda x, _: ops.avg_pool(x, 3, 2, 1, True),
        lambda x, _: ops.lrn(x, 2, alpha=1.0),
        lambda x, target: ops.focal_loss(x, target, gamma=0.5, ignore_index=0, weight=torch.arange(3.0)),
        lambda x, target: ops.cross_entropy(x, target, return_map=True),
        lambda x, target: ops.spatial_nll(x, target, size_average=False),
    ],
)
def test_gradcheck_of_the_reference(function):
    torch.manual_seed(0)
    x, target = torch.randn(1, 3, 2, 4, dtype=torch.float64), torch.randint(3, (1, 2, 4))
    with backends.use("reference"):
        assert torch.autograd.gradcheck(function, (x.requires_grad_(), target))


def test_autocast_keeps_maps_narrow_and_losses_wide(device):
    convolution = torch.nn.Conv2d(3, 3, 1).to(device)
    x, target = torch.randn(2, 3, 5, 7, device=device), torch.randint(3, (2, 15, 21), device=device)
    with torch.autocast(device, torch.bfloat16):
        features = convolution(x)
        assert ops.lrn(features, 3).dtype == ops.max_pool(features, 2)[0].dtype == torch.bfloat16
        loss, full_precision = network(features, target), network(x, target)
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.equal(network(features, target))
    assert full_precision.equal(network(x, target))
    assert convolution.weight.grad.abs().min() > 0


def assert_same_as_eager(compiled, device, height, width):
    x = torch.randn(2, 3, height, width, device=device).contiguous(memory_format=torch.channels_last)
    target = torch.randint(3, (2, 3 * height, 3 * width), device=device)
    losses = [function(x.requires_grad_(), target) for function in (compiled, network)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, x) for loss in losses))


def test_one_compiled_graph_serves_odd_and_even_sizes():
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_as_eager(compiled, "cpu", 5, 7)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(compiled, "cpu", 8, 10)


INDUCTOR = torch.compile(lambda x, target: network(x, target), fullgraph=True, dynamic=False)


@pytest.mark.slow
def test_inductor(device):
    assert_same_as_eager(INDUCTOR, device, 5, 7)


def test_export_adds_no_guard_on_height_or_width():
    class Layers(torch.nn.Module):
        def forward(self, x):
            y, argmax = ops.max_pool(ops.lrn(x, 3), 3, 2, 1, ceil_mode=True)
            return ops.avg_pool(ops.unpool(y, argmax, x.shape, 3, 2, 1), 2, ceil_mode=True)

    sizes = {2: torch.export.Dim("height", min=4), 3: torch.export.Dim("width", min=4)}
    program = torch.export.export(Layers(), (torch.randn(1, 3, 8, 10),), dynamic_shapes=[sizes])
    x = torch.randn(1, 3, 13, 5)
    assert program.module()(x).equal(Layers()(x))


def test_scoring_gives_the_same_loss_without_importing_dynamo():
    script = """
import sys, torch
from segcli import ops
scores, target = torch.randn(2, 3, 4, 5), torch.randint(3, (2, 4, 5))
with torch.no_grad():
    loss = ops.cross_entropy(scores, target)
assert "torch._dynamo" not in sys.modules
assert loss == ops.cross_entropy(scores, target)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
