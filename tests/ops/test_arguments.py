"""Argument rules and the modules, which do not depend on the back end."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from segcli import nn, ops

X = torch.linspace(-1, 1, 2 * 3 * 6 * 8).flip(0).view(2, 3, 6, 8)
Y = torch.zeros(2, 3, 3, 4)
ARGMAX = Y.to(torch.uint8)
TARGET = torch.arange(2 * 6 * 8).view(2, 6, 8) % 3


def test_output_sizes_follow_torch():
    sizes = itertools.product(range(1, 9), range(1, 6), range(1, 5), range(3), [False, True])
    for length, kernel, stride, padding, ceil_mode in sizes:
        if padding > kernel // 2:
            continue
        arguments = torch.zeros(0, 1, length, 9), kernel, stride, padding
        try:
            expected = F.max_pool2d(*arguments, ceil_mode=ceil_mode).shape
        except RuntimeError:
            with pytest.raises(ValueError, match="too small"):
                ops.max_pool(*arguments, ceil_mode)
        else:
            assert ops.max_pool(*arguments, ceil_mode)[0].shape == expected


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(2, 2, 0), (3, None, 0), (3, 2, 1), (2, 1, 1), ((3, 5), (3, 1), (0, 2))]
)
def test_auto_padding(kernel, stride, padding):
    assert ops.avg_pool(X, kernel, stride, "auto").equal(ops.avg_pool(X, kernel, stride, padding))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.max_pool(X[0], 2), "N×C×H×W"),
        (lambda: ops.max_pool(X.long(), 2), "floating-point"),
        (lambda: ops.max_pool(X, (1, 257)), "more than 256 cells"),
        (lambda: ops.max_pool(X, 2, 0), "at least 1"),
        (lambda: ops.max_pool(X, 2, padding=2), "half of kernel_size"),
        (lambda: ops.max_pool(X, 2, padding="same"), "'auto'"),
        (lambda: ops.max_pool(X, (2, 2, 2)), "an int or a pair"),
        (lambda: ops.max_pool(X, 2, tolerance=-1), "tolerance"),
        (lambda: ops.unpool(Y, ARGMAX.long(), (6, 8)), "uint8"),
        (lambda: ops.unpool(Y, ARGMAX[..., :3], (6, 6)), "must have shape"),
        (lambda: ops.unpool(Y, ARGMAX.to("meta"), (6, 8)), "must be on cpu"),
        (lambda: ops.unpool(Y, ARGMAX, (6, 10)), "6×10 map does not pool to 3×4"),
        (lambda: ops.unpool(Y, ARGMAX, (4, 8)), "4×8 map does not pool to 3×4"),
        (lambda: ops.lrn(X, 0), "size"),
        (lambda: ops.lrn(X, 3, k=math.nan), "finite"),
        (lambda: ops.focal_loss(X, TARGET, gamma=-1), "gamma"),
        (lambda: ops.focal_loss(X, TARGET, normalization="mean"), "batch_size"),
        (lambda: ops.focal_loss(X, TARGET.float()), "integer"),
        (lambda: ops.focal_loss(X, TARGET[:1]), "target must have shape"),
        (lambda: ops.focal_loss(X, TARGET[:, None]), "N×H×W"),
        (lambda: ops.focal_loss(X, TARGET, weight=torch.ones(2)), "weight must have shape"),
        (lambda: ops.focal_loss(X, TARGET, weight=torch.ones(3, requires_grad=True)), "detach"),
        (lambda: ops.focal_loss(X, TARGET, resample_target=0), "positive"),
        (lambda: ops.spatial_nll(X, TARGET, num_gradients=0), "num_gradients"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
LOSS = {"weight": torch.tensor([1.0, 2.0, 3.0]), "ignore_index": 1, "resample_target": 2}
NLL = {**LOSS, "size_average": False, "return_map": True}
FOCAL = {**LOSS, "alpha": 0.5, "gamma": 1.0, "normalization": "full", "return_probabilities": True}


@pytest.mark.parametrize(
    ("module", "function", "inputs", "options"),
    [
        (nn.MaxPool, ops.max_pool, [X], {**WINDOW, "ceil_mode": True, "tolerance": 0.5}),
        (nn.AvgPool, ops.avg_pool, [X], {**WINDOW, "ceil_mode": True}),
        (nn.Unpool, ops.unpool, [Y + 1, ARGMAX, (6, 8)], WINDOW),
        (nn.LRN, ops.lrn, [X], {"size": 2, "alpha": 1.0, "beta": 0.5, "k": 2.0}),
        (nn.FocalLoss, ops.focal_loss, [X, TARGET], FOCAL),
        (nn.SpatialNLL, ops.spatial_nll, [X, TARGET], NLL),
        (nn.CrossEntropy, ops.cross_entropy, [X, TARGET], NLL),
    ],
)
def test_modules_equal_their_ops_and_keep_only_class_weights(module, function, inputs, options):
    layer = module(**options)
    torch.testing.assert_close(layer(*inputs), function(*inputs, **options), atol=0, rtol=0)
    assert set(layer.state_dict()) == {"weight"} & set(options)
