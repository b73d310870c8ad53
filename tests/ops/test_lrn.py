import math

import pytest
import torch
import torch.nn.functional as F

from segcli import ops
from tests.ops import oracles
from tests.ops.oracles import assert_close, uniform


def test_worked_value(place):
    y = ops.lrn(place(torch.arange(1.0, 7.0).view(1, 6, 1, 1)), 3, alpha=3, beta=1, k=1.5)
    assert_close(y.flatten(), [0.153846, 0.129032, 0.098361, 0.077670, 0.063694, 0.096])


@pytest.mark.parametrize(
    ("shape", "size", "beta"),
    [
        ((2, 3, 29, 37), 5, 0.75),
        ((1, 3, 5, 7), 6, 0.6),
        ((1, 3, 5, 7), 4, 0.75),
        ((2, 1, 3, 5), 1, 0.75),
        ((1, 7, 4, 9), 2, 1.0),
        ((1, 19, 3, 7), 4, 0.6),
        ((1, 67, 5, 4), 5, 0.75),
        ((1, 5, 2, 3), 40, -0.5),
    ],
)
def test_matches_the_definition(place, shape, size, beta):
    options = size, 1.3, beta, 1.5  # The usual tiny alpha would hide a misplaced window.
    exact, upstream = uniform(*shape).double().requires_grad_(), uniform(*shape)
    expected = oracles.lrn(exact, *options)
    expected.backward(upstream.double())
    x = place(exact.float())
    y = ops.lrn(x, *options)
    y.backward(place(upstream))
    assert_close(expected, F.local_response_norm(exact, *options), atol=1e-12)
    assert_close(y, expected)
    assert_close(x.grad, exact.grad)


@pytest.mark.parametrize("outlier", [1e15, 1e30, math.nan])
def test_an_outlier_stays_inside_its_windows(place, outlier):
    clean = uniform(1, 9, 2, 3)
    spoiled = clean.clone()
    spoiled[0, 0, 1, 1] = outlier
    x, exact = place(spoiled), clean.double().requires_grad_()
    y, expected = ops.lrn(x, 3, alpha=1.0), oracles.lrn(exact, 3, 1.0, 0.75, 1.0)
    y.sum().backward()
    expected.sum().backward()
    untouched = torch.ones_like(clean, dtype=torch.bool)
    untouched[0, :3, 1, 1] = False
    assert_close(y.cpu()[untouched], expected[untouched])
    assert_close(x.grad.cpu()[untouched], exact.grad[untouched])
    assert y[0, 1, 1, 1].isnan() if math.isnan(outlier) else y[0, 1, 1, 1].abs() < 1e-6
