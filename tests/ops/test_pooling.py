import functools
import math

import pytest
import torch
import torch.nn.functional as F

from segcli import ops
from tests.ops import oracles
from tests.ops.oracles import assert_close, assert_equal, uniform

# shape, kernel, stride, padding, ceil_mode. Widths and depths straddle every vector length.
CASES = {
    "2x2": ((2, 16, 4, 6), (2, 2), (2, 2), (0, 0), False),
    "2x2 odd floor": ((1, 3, 5, 71), (2, 2), (2, 2), (0, 0), False),
    "2x2 odd ceil": ((1, 19, 5, 21), (2, 2), (2, 2), (0, 0), True),
    "2x2 one cell": ((2, 5, 1, 1), (2, 2), (2, 2), (0, 0), True),
    "2x2 overlapping": ((1, 5, 4, 20), (2, 2), (1, 1), (0, 0), False),
    "2x2 padded": ((1, 2, 5, 37), (2, 2), (2, 2), (1, 1), True),
    "3x3": ((1, 17, 6, 8), (3, 3), (2, 2), (1, 1), True),
    "oblong": ((2, 1, 7, 59), (2, 5), (1, 3), (1, 2), True),
    "gaps": ((1, 3, 8, 11), (1, 2), (3, 4), (0, 0), True),
    "256 cells": ((1, 2, 17, 16), (16, 16), (1, 16), (0, 0), False),
}
SPECIAL_WINDOWS = [((2, 2), (2, 2), (0, 0)), ((3, 3), (2, 2), (1, 1))]


@functools.cache
def max_pool_case(name):
    shape, *window, ceil_mode = CASES[name]
    x = uniform(*shape)
    size = F.max_pool2d(x, *window, ceil_mode=ceil_mode).shape[2:]
    y, argmax = oracles.max_pool(x, size, *window)
    upstream = uniform(*y.shape)
    return x, y, argmax, upstream, oracles.unpool(upstream, argmax, shape[2:], *window)


@functools.cache
def unpool_case(name):
    """The bytes include padding cells and codes beyond the window."""
    shape, *window, _ = CASES[name]
    y = uniform(*max_pool_case(name)[1].shape)
    argmax = torch.randint(0, min(256, math.prod(window[0]) + 1), y.shape, dtype=torch.uint8)
    argmax.view(-1)[::7] = 255
    upstream = uniform(*shape)
    x = oracles.unpool(y, argmax.numpy(), shape[2:], *window)
    return y, argmax, x, upstream, oracles.gather(upstream, argmax.numpy(), *window)


@pytest.mark.parametrize("name", CASES)
def test_max_pool_matches_plain_loops(place, name):
    x, expected_y, expected_argmax, upstream, expected_grad = max_pool_case(name)
    x = place(x)
    y, argmax = ops.max_pool(x, *CASES[name][1:])
    y.backward(place(upstream))
    assert argmax.dtype == torch.uint8
    assert_equal(y, expected_y)
    assert_equal(argmax, expected_argmax)
    assert_close(x.grad, expected_grad)


@pytest.mark.parametrize("name", CASES)
def test_unpool_matches_plain_loops_for_any_bytes(place, name):
    y, argmax, expected_x, upstream, expected_grad = unpool_case(name)
    y = place(y)
    x = ops.unpool(y, place(argmax), upstream.shape, *CASES[name][1:4])
    x.backward(place(upstream))
    assert_close(x, expected_x)
    assert_equal(y.grad, expected_grad)


@pytest.mark.parametrize("name", CASES)
def test_avg_pool_matches_torch(place, name):
    shape, *options = CASES[name]
    exact = uniform(*shape).double().requires_grad_()
    x = place(exact.float())
    y, expected = ops.avg_pool(x, *options), F.avg_pool2d(exact, *options)
    upstream = uniform(*y.shape)
    y.backward(place(upstream))
    expected.backward(upstream.double())
    assert_close(y, expected)
    assert_close(x.grad, exact.grad)


@functools.cache
def special_case(shape, window, tolerance):
    """Below 1 lie values within, exactly at and beyond a tolerance of 0.25."""
    values = torch.tensor([-math.inf] * 4 + [0.0, -0.0, 0.625, 0.75, 0.875, 1.0, 1.0, math.inf, math.nan])
    x = values[torch.randint(len(values), shape)]
    x[0, 0] = -math.inf  # Padding must not win even here.
    size = F.max_pool2d(x, *window, ceil_mode=True).shape[2:]
    y, argmax = oracles.max_pool(x, size, *window, tolerance=tolerance)
    return x, y, argmax, oracles.unpool(torch.from_numpy(y), argmax, shape[2:], *window)


@pytest.mark.parametrize("tolerance", [0.0, 0.25])
@pytest.mark.parametrize("window", SPECIAL_WINDOWS)
@pytest.mark.parametrize("shape", [(1, 5, 5, 19), (1, 16, 3, 36)], ids=["single elements", "whole vectors"])
def test_ties_nan_and_infinities(place, shape, window, tolerance):
    x, expected_y, expected_argmax, expected_x = special_case(shape, window, tolerance)
    y, argmax = ops.max_pool(place(x), *window, True, tolerance=tolerance)
    assert_equal(y, expected_y)
    assert_equal(argmax, expected_argmax)
    assert_equal(ops.unpool(y, argmax, shape, *window), expected_x)


def test_unpool_restores_an_odd_size(device):
    x = torch.rand(1, 1, 45, 45, device=device) + 1
    y, argmax = ops.max_pool(x, 2, ceil_mode=True)
    restored = ops.unpool(y, argmax, (45, 45))
    assert y.shape[2:] == (23, 23)
    assert restored.count_nonzero() == 23 * 23
    assert_equal(restored[restored > 0], x[restored > 0])


def test_unpool_takes_values_in_another_layout_than_the_argmax(place, device):
    y, argmax, expected, upstream, _ = unpool_case("2x2 odd ceil")
    assert_equal(ops.unpool(place(y), argmax.to(device), upstream.shape), expected)
    assert_equal(ops.unpool(y.to(device), place(argmax), upstream.shape), expected)


@pytest.mark.parametrize("shape", [(0, 3, 4, 6), (2, 0, 4, 6)])
def test_empty_tensors(place, shape):
    x = place(torch.zeros(shape))
    result = ops.avg_pool(ops.unpool(*ops.max_pool(ops.lrn(x, 3), 2), shape), 2)
    result.sum().backward()
    assert result.shape == (*shape[:2], 2, 3)
    assert x.grad.shape == shape
