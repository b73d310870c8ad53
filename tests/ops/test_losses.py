import functools
import math
from fractions import Fraction

import pytest
import torch

from segcli import ops
from segcli.backends.cpu.launch import CpuBackend
from tests.ops import oracles
from tests.ops.oracles import assert_close, assert_equal


def nll_of_logits(logits, target, **options):
    return ops.spatial_nll(logits.log_softmax(1), target, **options)


LOSSES = [ops.focal_loss, ops.cross_entropy, ops.spatial_nll]
NLL_FORMS = [ops.cross_entropy, nll_of_logits]


def sample(shape=(2, 3, 5, 7), ignore_index=255):
    images, classes, height, width = shape
    target = torch.randint(classes, (images, height, width))
    target[torch.rand(target.shape) < 0.2] = ignore_index
    return torch.randn(shape) * 2, target


@functools.cache
def focal_case(shape, gamma):
    logits, target = sample(shape, ignore_index=-1)
    weight = torch.rand(shape[1]) + 0.5
    return logits, target, weight, *oracles.focal(logits, target, 0.7, gamma, weight, -1)


def loss_and_gradient(function, scores, target, **options):
    loss = function(scores, target.to(scores.device), **options)
    return loss, torch.autograd.grad(loss, scores)[0]


def test_focal_worked_value(place):
    logits = place(torch.tensor([2.0, 0.0, -1.0]).view(1, 3, 1, 1))
    loss, gradient = loss_and_gradient(ops.focal_loss, logits, torch.tensor([[[1]]]), alpha=0.25, gamma=2)
    assert_close(loss, 0.4256425)
    assert_close(gradient.flatten(), [0.2581232, -0.2709744, 0.0128512])


@pytest.mark.parametrize(
    ("shape", "gamma"),
    [
        ((2, 1, 3, 4), 0.0),
        ((2, 2, 13, 23), 2.0),
        ((2, 3, 5, 7), 0.5),
        ((1, 5, 16, 4), 1.0),
        ((2, 11, 3, 9), 2.0),
        ((1, 16, 4, 8), 0.0),
        ((1, 20, 17, 16), 2.0),
        ((1, 37, 3, 6), 3.5),
    ],
)
def test_focal_matches_plain_loops(place, device, shape, gamma):
    logits, target, weight, losses, gradient = focal_case(shape, gamma)
    logits = place(logits)
    options = {"alpha": 0.7, "gamma": gamma, "weight": weight.to(device), "ignore_index": -1}
    loss = ops.focal_loss(logits, target.to(device, torch.int16), normalization="none", **options)
    loss.backward(torch.tensor(-0.6, device=device))
    assert_close(loss, losses.sum(), rtol=1e-6)
    assert_close(logits.grad, -0.6 * gradient)


@pytest.mark.parametrize("normalization", ["valid", "full", "batch_size", "none"])
def test_focal_divisor_ignores_the_weights(device, normalization):
    logits, target = sample()
    weight = torch.tensor([0.5, 2.0, 7.0])
    divisor = {"valid": int((target != 255).sum()), "full": 70, "batch_size": 2, "none": 1}[normalization]
    losses, expected = oracles.focal(logits, target, gamma=2.0, weight=weight)
    options = {"weight": weight.to(device), "normalization": normalization}
    loss, gradient = loss_and_gradient(ops.focal_loss, logits.to(device).requires_grad_(), target, **options)
    assert_close(loss, losses.sum() / divisor, rtol=1e-6)
    assert_close(gradient * divisor, expected, atol=5e-6)


@pytest.mark.parametrize("size_average", [True, False])
@pytest.mark.parametrize("function", NLL_FORMS)
def test_nll_and_its_map_match_plain_loops(place, device, function, size_average):
    logits, target = sample((2, 4, 5, 7))
    weight, per_pixel = torch.rand(4), torch.rand(2, 5, 7)
    losses, gradient = oracles.focal(logits, target, weight=weight)
    divisor = int((target != 255).sum()) if size_average else 1
    logits = place(logits)
    options = {"weight": weight.to(device), "size_average": size_average, "return_map": True}
    loss, loss_map = function(logits, target.to(device), **options)
    (0.3 * loss + (loss_map * per_pixel.to(device)).sum()).backward()
    assert_close(loss, losses.sum() / divisor, rtol=1e-6)
    assert_close(loss_map, losses, rtol=1e-6)
    assert_close(logits.grad, gradient * (0.3 / divisor + per_pixel[:, None]).numpy())


def test_focal_with_gamma_0_is_cross_entropy_and_gives_probabilities(device):
    logits, target = (x.to(device) for x in sample())
    loss, probabilities = ops.focal_loss(logits, target, gamma=0, return_probabilities=True)
    assert_close(loss, torch.nn.functional.cross_entropy(logits.double(), target, ignore_index=255))
    assert_close(probabilities, logits.double().softmax(1))


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_extreme_logits(place, gamma):
    """One pixel is surely right, one surely wrong, and one has a class masked out."""
    logits = place(torch.tensor([[1e4, -1e4, 0.0], [-1e4, 1e4, -math.inf]]).view(1, 2, 1, 3))
    target = torch.zeros(1, 1, 3, dtype=torch.int64)
    loss, gradient = loss_and_gradient(ops.focal_loss, logits, target, gamma=gamma, normalization="none")
    assert_close(loss, 2e4)
    assert_close(gradient.view(2, 3), [[0, -1, 0], [0, 1, 0]])


@pytest.mark.parametrize("function", LOSSES)
def test_nan_counts_unless_it_is_ignored(place, function):
    scores, target = sample()
    target[1, 2, 3] = 255
    expected = loss_and_gradient(function, place(scores), target)
    scores[1, :, 2, 3] = math.nan
    for actual, clean in zip(loss_and_gradient(function, place(scores), target), expected, strict=True):
        assert_equal(actual, clean)
    target[1, 2, 3] = 1
    assert loss_and_gradient(function, place(scores), target)[0].isnan()


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (0, 3, 4, 5), (2, 3, 0, 5)])
@pytest.mark.parametrize("function", LOSSES)
def test_nothing_to_score_gives_zero(device, function, shape):
    scores, target = sample(shape)
    loss, gradient = loss_and_gradient(function, scores.to(device).requires_grad_(), target.fill_(255))
    assert loss == 0
    assert_equal(gradient, torch.zeros(shape))


@pytest.mark.parametrize("label", [3, -1, 2**32 + 1])
@pytest.mark.parametrize("function", LOSSES)
def test_a_bad_label_is_an_error(place, device, function, label):
    scores, target = sample()
    good = target.to(device, copy=True)
    target[1, 4, 6] = label
    with pytest.raises(ValueError, match=f"label {label}," if device == "cpu" else "label"):
        assert function(place(scores), target.to(device)).isnan()  # Only a GPU gets this far.
        ops.check_labels()
    assert function(place(scores), good).isfinite()
    ops.check_labels()


@pytest.mark.parametrize(
    ("dtype", "ignored", "bad"),
    [(torch.int16, -100, -1), (torch.int64, -100, 2**32 - 100), (torch.int64, 2**32 + 1, 2**33 + 1)],
)
def test_every_bit_of_a_label_counts_anywhere_in_a_row(cpp_kernels, dtype, ignored, bad):
    logits, target = sample((1, 3, 1, 35), ignored)
    loss = ops.cross_entropy(logits, target.to(dtype), ignore_index=ignored)
    assert_close(loss, torch.nn.functional.cross_entropy(logits.double(), target, ignore_index=ignored))
    for column in range(35):
        spoiled = target.index_fill(2, torch.tensor(column), bad).to(dtype)
        with pytest.raises(ValueError, match=f"label {bad},"):
            ops.cross_entropy(logits, spoiled, ignore_index=ignored)


def test_the_backward_kernel_gives_bad_labels_no_gradient(place, device):
    target = torch.tensor([[[3, -7, 2**40]]], device=device)
    scores, upstream = place(torch.randn(1, 3, 1, 3)).detach(), torch.ones((), device=device)
    weight = torch.ones(3, device=device)
    gradient = torch.ops.segcli.pixel_loss_backward(upstream, scores, target, weight, True, 1, 2, 255, 1)
    assert not gradient.any()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32])
def test_label_types_and_an_ignored_class(device, dtype):
    logits, target = sample(ignore_index=1)
    loss = ops.cross_entropy(logits.to(device), target.to(device, dtype).mT.contiguous().mT, ignore_index=1)
    assert_close(loss, torch.nn.functional.cross_entropy(logits.double(), target, ignore_index=1))


@pytest.mark.parametrize(
    ("target_size", "ratio"),
    [((8, 12), 1), ((15, 21), 1 / 3), ((24, 27), Fraction(1, 4)), ((3, 5), 2), ((9, 11), Fraction(2, 3))],
)
@pytest.mark.parametrize("function", LOSSES)
def test_losses_crop_and_resample_the_target(place, function, target_size, ratio):
    scores, target = place(sample()[0]), sample((2, 3, *target_size))[1]
    actual = loss_and_gradient(function, scores, target, resample_target=ratio)
    expected = loss_and_gradient(function, scores, ops.adjust_target(target, (5, 7), ratio))
    assert_equal(actual[0], expected[0])
    assert_equal(actual[1], expected[1])


@pytest.mark.parametrize(("count", "pixels"), [(1, 1), (9, 9), (24, 24), (1000, 24)])
@pytest.mark.parametrize("function", NLL_FORMS)
def test_num_gradients_keeps_the_dense_loss_and_gradient(device, function, count, pixels):
    logits, target = torch.randn(2, 3, 4, 6, device=device, requires_grad=True), torch.randint(3, (2, 4, 6))
    dense_loss, dense = loss_and_gradient(function, logits, target)
    loss, gradient = loss_and_gradient(function, logits, target, num_gradients=count)
    chosen = gradient.any(1, keepdim=True)
    assert chosen.flatten(1).sum(1).tolist() == [pixels, pixels]
    assert count != 1 or chosen[:, 0, 1, 2].all()
    assert_equal(loss, dense_loss)
    assert_close(gradient, dense * chosen, atol=1e-8)


def test_random_pixels_are_uniform_and_follow_the_generator():
    logits, target = torch.zeros(2000, 2, 3, 5, requires_grad=True), torch.zeros(2000, 3, 5).long()

    def draw(seed):
        options = {"num_gradients": 3, "generator": torch.Generator().manual_seed(seed)}
        return loss_and_gradient(ops.cross_entropy, logits, target, **options)[1].any(1)

    assert draw(1).equal(draw(1))
    assert not draw(1).equal(draw(2))
    assert_close(draw(1).float().mean(0), torch.full((3, 5), 3 / 15), atol=0.035)


@pytest.mark.parametrize("loss", [ops.focal_loss, ops.cross_entropy, ops.spatial_nll])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("factor", [1.0, 0.25, math.inf])
def test_the_forward_pass_makes_the_first_gradient(cpp_kernels, monkeypatch, loss, layout, factor):
    """A graph that is kept gives the same again, from the backward kernel."""
    calls, backward = [], CpuBackend.loss_backward
    monkeypatch.setattr(CpuBackend, "loss_backward", lambda *call: calls.append(backward(*call)))
    x = torch.randn(2, 5, 23, 31).contiguous(memory_format=layout).requires_grad_()
    target = torch.randint(6, (2, 23, 31))
    value = loss(x, target, ignore_index=5, weight=torch.rand(5))
    first, second = (torch.autograd.grad(value, x, torch.tensor(factor), retain_graph=True)[0] for _ in "12")
    assert len(calls) == 1 + math.isinf(factor)
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    assert not first.movedim(1, -1)[target == 5].any()
