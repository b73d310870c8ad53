"""Whole-kernel properties: many tiles, misaligned tensors, thread counts and half types."""

import pytest
import torch

from segcli import backends, ops
from tests.ops.oracles import assert_close, assert_equal, uniform

KERNELS = {
    "pool and unpool": lambda x, _: ops.unpool(*ops.max_pool(x, 2, ceil_mode=True), x.shape),
    "overlapping": lambda x, _: ops.unpool(*ops.max_pool(x, 3, 2, 1), x.shape, 3, 2, 1),
    "avg_pool": lambda x, _: ops.avg_pool(x, 2),
    "lrn": lambda x, _: ops.lrn(x, 5, alpha=1.0),
    "focal": lambda x, target: ops.focal_loss(x, target, normalization="batch_size"),
    "nll": ops.spatial_nll,
}
LAYOUTS = [torch.contiguous_format, torch.channels_last]


def both_passes(kernel, x):
    x = x.detach().requires_grad_()
    target = torch.arange(x[:, 0].numel(), device=x.device).view_as(x[:, 0]) % x.shape[1]
    y = KERNELS[kernel](x, target)
    return y, torch.autograd.grad(y, x, y.detach() if y.dim() else torch.full_like(y, 0.5))[0]


def assert_matches_reference(kernel, x, atol=1e-6, rtol=1e-5):
    actual = both_passes(kernel, x)
    with backends.use("reference"):
        expected = both_passes(kernel, x.float())
    for found, wanted in zip(actual, expected, strict=True):
        assert_close(found, wanted, atol, rtol)
    return actual


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_tensors_need_no_alignment(device, kernel, channels_last):
    flat = uniform(1 + 16 * 4 * 16).to(device)[1:]
    x = flat.view(1, 4, 16, 16).permute(0, 3, 1, 2) if channels_last else flat.view(1, 16, 4, 16)
    assert assert_matches_reference(kernel, x)[1].stride()[1:] == x.stride()[1:]


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types(place, kernel, dtype):
    y, gradient = assert_matches_reference(kernel, place(uniform(2, 8, 4, 6).to(dtype)), 0.02, 0.02)
    assert y.dtype == (dtype if y.dim() else torch.float32)
    assert gradient.dtype == dtype


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_results_do_not_depend_on_the_thread_count(cpp_kernels, kernel, layout):
    x = uniform(3, 7, 45, 53).contiguous(memory_format=layout)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = assert_matches_reference(kernel, x)
        torch.set_num_threads(5)
        for shared, expected in zip(both_passes(kernel, x), alone, strict=True):
            assert_equal(shared, expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("kernel", ["pool and unpool", "lrn", "focal"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(16, 64, 64), (3, 108, 204), (11, 88, 70)])
def test_outputs_that_bypass_the_cache(cpp_kernels, kernel, layout, shape):
    """Streaming stores start at 16 MiB. Each image must come out as it does in a small batch."""
    small = uniform(1, *shape).contiguous(memory_format=layout)
    expected = both_passes(kernel, small)
    y, gradient = both_passes(kernel, small.expand(64, -1, -1, -1).contiguous(memory_format=layout))
    assert y.equal(expected[0].expand_as(y)) if y.dim() else y.allclose(expected[0])
    assert gradient.equal(expected[1].expand_as(gradient) / (1 if y.dim() else 64))
