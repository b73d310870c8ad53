import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from segcli.kernels import build

from segcli import machine, ops
from segcli.backends.conv import launch as conv
from segcli.backends.conv.launch import Activation, Parts
from segcli.backends.cpu import library
from tests.conv.oracles import assert_close, random_map


def check_convolution(
    kernel, padding, shape, outputs, weight_layout=torch.contiguous_format, stride=1, depthwise=False
):
    """The convolution of relu(x · scale + shift) + unpool(y) with a bias, its moments and its gradients."""
    x, (scale, shift) = random_map(*shape), torch.randn(2, shape[1])
    y, argmax = ops.max_pool(random_map(*shape), 2, ceil_mode=True)
    argmax.random_(4)  # some past the edge
    y, argmax = (part.contiguous(memory_format=torch.channels_last) for part in (y, argmax))
    channels = (shape[1], 1) if depthwise else (outputs, shape[1])
    weight = torch.randn(*channels, kernel, kernel).contiguous(memory_format=weight_layout)
    bias, tiled = torch.randn(len(weight)), conv.Method.of(weight, shape[1], stride).tiled
    source = shape, Parts(x, y, argmax) if tiled else Parts(x), Activation(scale, shift, relu=True)

    leaves = [(x * scale.view(-1, 1, 1) + shift.view(-1, 1, 1)).relu(), y, weight]
    full, pooled, exact_weight = leaves = [leaf.double().requires_grad_() for leaf in leaves]
    if tiled:
        spread = torch.stack([pooled * (argmax == cell) for cell in range(4)], 2).flatten(1, 2)
        full = full + F.pixel_shuffle(spread, 2)[..., : shape[2], : shape[3]]
    expected = F.conv2d(full, exact_weight, bias.double(), stride, padding, groups=shape[1] // channels[1])
    upstream = random_map(*expected.shape)
    expected.backward(upstream.double())

    after = Activation(shift=bias)
    result, moments = conv.convolve(*source, weight, padding, after, stride=stride, moments=True)
    assert_close(result.full, expected.detach(), 2e-5)
    assert_close(moments, torch.stack(torch.var_mean(expected.detach(), (0, 2, 3), correction=0)[::-1]))
    for wanted in ([True, tiled, True], [True, False, False], [False, False, True]):
        gradients = conv.convolve_backward(*source, weight, padding, upstream, wanted, stride=stride)
        assert [found is not None for found in gradients] == wanted
        for found, leaf in zip(gradients, leaves, strict=True):
            if found is not None:
                assert_close(found, leaf.grad, 2e-5)


@pytest.mark.parametrize(
    ("kernel", "padding", "shape", "outputs"),
    [
        (3, 1, (1, 1, 1, 1), 1),
        (3, 1, (2, 3, 61, 67), 16),  # several batches of tiles on each thread
        (3, 0, (2, 19, 23, 17), 70),
        (3, 2, (1, 33, 5, 6), 47),
        (3, 1, (1, 140, 9, 11), 130),
        (3, 1, (1, 161, 9, 11), 145),  # threads share the batches
        (3, 1, (1, 200, 57, 59), 131),  # and transform the filters again for each
        (7, 3, (2, 3, 33, 21), 64),
        (7, 3, (1, 5, 2, 3), 9),
        (7, 0, (3, 17, 7, 28), 5),
        (7, 3, (1, 49, 71, 63), 50),  # threads share the batches
        (1, 0, (2, 64, 13, 9), 11),
        (1, 0, (1, 512, 5, 7), 128),
    ],
)
def test_convolution_and_its_gradients_match_float64(isa, kernel, padding, shape, outputs):
    check_convolution(kernel, padding, shape, outputs)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "shape", "outputs"),
    [
        (7, 2, 3, (3, 3, 45, 38), 64),
        (3, 2, 1, (3, 83, 30, 29), 250),  # several slices of the channels, and several batches
        (1, 2, 0, (2, 40, 10, 9), 24),  # pixels that no patch holds
        (2, 3, 1, (2, 5, 12, 10), 7),
        (1, 1, 0, (1, 600, 17, 19), 130),
        (5, 1, 2, (2, 21, 9, 14), None),
        (3, 2, 1, (2, 40, 12, 15), None),
    ],
)
def test_strided_and_depthwise_convolutions_match_float64(isa, kernel, stride, padding, shape, outputs):
    check_convolution(kernel, padding, shape, outputs, stride=stride, depthwise=outputs is None)


@settings(max_examples=100)
@given(
    kernel=st.sampled_from([1, 2, 3, 5, 7]),
    stride=st.sampled_from([1, 1, 2, 3]),
    depthwise=st.booleans(),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 40), st.integers(1, 24), st.integers(1, 24)),
    outputs=st.integers(1, 80),
    threads=st.integers(1, 5),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_shape_thread_count_and_weight_layout(kernel, stride, depthwise, shape, outputs, threads, layout):
    torch.set_num_threads(threads)
    check_convolution(kernel, kernel // 2, shape, outputs, layout, stride, depthwise)


def test_openmp_may_grant_fewer_threads_than_asked():
    openmp, x = machine.openmp(), random_map(2, 5, 9, 7)
    if openmp is None:
        pytest.skip("the kernels have threads of their own")
    levels = openmp.omp_get_max_active_levels()
    openmp.omp_set_max_active_levels(0)  # every team gets one thread
    try:
        check_convolution(3, 1, (2, 3, 21, 27), 16)
        check_convolution(7, 3, (1, 49, 11, 13), 50)
        check_convolution(3, 1, (2, 20, 11, 13), 50, stride=2)
        check_convolution(3, 1, (2, 40, 11, 13), 40, depthwise=True)
        assert_close(conv.measure(x)[0], x.double().mean((0, 2, 3)))
    finally:
        openmp.omp_set_max_active_levels(levels)


def test_a_large_mean_does_not_swamp_the_variance(isa):
    x = random_map(2, 5, 40, 50) + 3000
    identity = torch.eye(5).view(5, 5, 1, 1)
    expected = x.double().var((0, 2, 3), correction=0)
    assert_close(conv.measure(x)[1], expected)
    assert_close(conv.convolve(x.shape, Parts(x), Activation(), identity, 0, moments=True)[1][1], expected)


@pytest.mark.parametrize("tolerance", [0.0, 1.5])
def test_pooling_follows_the_op_on_ties_edges_and_nan(isa, tolerance):
    x = random_map(2, 19, 7, 37).round()
    x[..., ::3, ::5] = torch.nan
    expected, argmax = ops.max_pool(x.relu(), 2, ceil_mode=True, tolerance=tolerance)
    found = conv.activate(x, Activation(relu=True), tolerance=tolerance)
    torch.testing.assert_close(found.pooled, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(found.argmax, argmax)


@pytest.mark.parametrize("kernel", [3, 7])
def test_flat_regions_and_straight_edges_tie_as_in_exact_arithmetic(isa, kernel):
    x = random_map(1, 3, 40, 40).fill_(0.7)
    x[..., 21:, :] = -1.3
    x = torch.cat([x, x.mT]).contiguous(memory_format=torch.channels_last)
    weight = torch.randn(16, 3, kernel, kernel) / kernel
    exact = F.conv2d(x.double(), weight.double()).float()
    found, _ = conv.convolve(x.shape, Parts(x), Activation(), weight, 0, tolerance=0.0)
    assert torch.equal(found.argmax, ops.max_pool(exact, 2, ceil_mode=True)[1])


def test_tensors_that_do_not_fit_are_refused():
    x, weight = random_map(1, 4, 6, 6), torch.randn(2, 4, 3, 3)
    argmax = torch.zeros(1, 4, 3, 3, dtype=torch.uint8).contiguous(memory_format=torch.channels_last)
    for source, before, filters, cause in [
        (Parts(x.contiguous()), Activation(), weight, "dense"),
        (Parts(x.double()), Activation(), weight, "float64"),
        (Parts(x), Activation(torch.ones(3), torch.ones(3)), weight, r"shape \(4,\)"),
        (Parts(None, x, argmax), Activation(), weight, r"shape \(1, 4, 3, 3\)"),
        (Parts(None, random_map(1, 4, 3, 3)), Activation(), weight, "needs its argmax"),
        (Parts(x), Activation(), weight[:, :3], "cannot convolve"),
        (Parts(x), Activation(), torch.randn(2, 1, 3, 3), "cannot convolve"),
        (Parts(x, random_map(1, 4, 3, 3), argmax), Activation(), torch.randn(2, 4, 5, 5), "a pooled map"),
        (Parts(x), Activation(), torch.randn(2, 4, 7, 7), "cannot convolve"),
    ]:
        with pytest.raises(ValueError, match=cause):
            conv.convolve(x.shape, source, before, filters, 0)


@pytest.mark.slow
def test_convolutions_are_clean_under_asan_and_ubsan():
    isas = library.usable_isas()
    assert build.build(["conv"], isas, sanitize=True) is None
    ask = [[*build.compiler(), f"-print-file-name=lib{name}.so"] for name in ("asan", "stdc++")]
    preload = " ".join(subprocess.check_output(command, text=True).strip() for command in ask)
    environment = dict(os.environ, LD_PRELOAD=preload, ASAN_OPTIONS="detect_leaks=0", SEGCLI_CPU_SANITIZE="1")
    script = Path(__file__).with_name("sanitized_run.py")
    result = subprocess.run(
        [sys.executable, script], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert [isa for isa in isas if f"conv-{isa}_sanitized-" in result.stdout] == isas
