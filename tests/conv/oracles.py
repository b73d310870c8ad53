"""Comparing the fused path with the same module in float64, which runs on plain torch."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from segcli import backends


def random_map(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def assert_close(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert (found.double() - expected).abs().max() <= tolerance * expected.abs().max()


@torch.no_grad()
def randomize_norms(module):
    """Negative scales too, under which pooling before batch norm would be wrong."""
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.5, 1.5).mul_(torch.randn(norm.num_features).sign())
            norm.bias.normal_(0, 0.3)
            norm.running_mean.normal_(0, 0.3)
            norm.running_var.uniform_(0.5, 2)
    return module


def closest_call(module, x):
    """How near any batch norm's output comes to flipping a ReLU or a 2×2 argmax."""
    gaps = []

    def look(norm, inputs, y):
        even = F.pad(y, (0, y.shape[3] % 2, 0, y.shape[2] % 2), value=-torch.inf)
        best = F.pixel_unshuffle(even, 2).unflatten(1, (-1, 4)).topk(2, dim=2).values
        gaps.extend([y.abs().min(), (best[:, :, 0] - best[:, :, 1]).min()])

    module = copy.deepcopy(module).double()
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.register_forward_hook(look)
    with torch.no_grad(), backends.use("reference"):
        module(x.double())
    return min(gaps)


def input_without_ties(module, shape):
    """Rounding decides near-ties, so they say nothing about a kernel."""
    for _ in range(200):
        x = torch.randn(shape)
        if closest_call(module, x) > 2e-5:
            return x
    raise AssertionError("use a smaller map")


def assert_matches_float64(module, shape, input_gradient=True):
    """The output, every gradient and every buffer; then the output without gradients."""
    x = input_without_ties(module, shape).requires_grad_(input_gradient)
    exact, exact_x = copy.deepcopy(module).double(), x.detach().double().requires_grad_(input_gradient)
    y = module(x)
    with backends.use("reference"):
        exact_y = exact(exact_x)
    upstream = torch.randn(y.shape)
    y.backward(upstream)
    with backends.use("reference"):
        exact_y.backward(upstream.double())
    assert_close(y.detach(), exact_y.detach())
    for found, expected in zip([x, *module.parameters()], [exact_x, *exact.parameters()], strict=True):
        assert (found.grad is None) == (expected.grad is None)
        if expected.grad is not None:
            assert_close(found.grad, expected.grad)
    for found, expected in zip(module.buffers(), exact.buffers(), strict=True):
        assert_close(found, expected)
    with torch.inference_mode():
        assert_close(module(x), exact_y.detach())
