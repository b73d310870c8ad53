"""The paths that only the CUDA kernels have. What every back end shares is in tests/ops."""

import mmap
from unittest import mock

import pytest
import torch

from scripts.gpu import parity, parts
from segcli import ops
from segcli.backends.cuda import launcher, trial
from segcli.backends.cuda.catalog import instance
from segcli.backends.interface import Pooling
from segcli.backends.reference import REFERENCE

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("layout", parity.LAYOUTS)
@pytest.mark.parametrize("dtype", parity.DTYPES, ids=str)
def test_packed_and_unaligned_tensors_match_the_reference(dtype, layout):
    assert not list(parity.differences([(2, 8, 5, 8)], CPU, [dtype], [layout]))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((2, 3, 35, 32), "nchw"),  # packs of pixels, and 2×2 patches
        ((1, 3, 17, 35), "nchw"),  # one element at a time
        ((1, 3, 37, 41), "channels_last"),  # tiles, the last of them cut short
        ((1, 16, 23, 24), "channels_last"),  # packs of channels
    ],
)
def test_blocks_stride_over_more_work_than_the_grid_holds(monkeypatch, shape, layout):
    monkeypatch.setattr(launcher, "MAX_BLOCKS", 2)
    assert not list(parity.differences([shape], CPU, [torch.float32], [layout]))


@pytest.mark.parametrize("channels", [200, 1600], ids=["short tiles", "too many to stage"])
def test_channels_that_fill_shared_memory(channels):
    assert not list(parity.differences([(1, channels, 3, 3)], CPU, [torch.float32], ["channels_last"]))


@pytest.mark.parametrize("dtype", parity.DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "pooled"),
    [((4, 6), (2, 3)), ((5, 7), (3, 4)), ((5, 7), (2, 3)), ((5, 7), (2, 4)), ((1, 1), (1, 1))],
    ids=["even", "ceil", "floor", "floor and ceil", "one pixel"],
)
def test_channels_last_halving_has_its_own_kernels_and_is_exact(kernels, monkeypatch, size, pooled, dtype):
    """With ties, infinities, NaN, codes that name no cell, and three packs or more to a pixel."""
    generator, launch = torch.Generator().manual_seed(0), mock.Mock(wraps=kernels.gpu.launch)
    monkeypatch.setattr(kernels.gpu, "launch", launch)

    def drawn(values, size):
        return values[torch.randint(len(values), (2, *size, 24), generator=generator)].permute(0, 3, 1, 2)

    values = torch.tensor([-torch.inf] * 4 + [-2, 0, 1, 1.25, 3] * 4 + [torch.inf, torch.nan], dtype=dtype)
    x, y = drawn(values, size), drawn(values, pooled)
    argmax = drawn(torch.tensor([0, 1, 2, 3, 4, 255], dtype=torch.uint8), pooled)
    pooling = Pooling((2, 2), (2, 2), (0, 0), True)
    for method, arguments in trial.pooling_calls(x, y, argmax, pooling, tolerance=0.5):
        found, expected = (trial.run(backend, CPU, method, arguments) for backend in (kernels, REFERENCE))
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert launch.call_args.args[0] == instance(f"{method}_2x2", dtype, True)


def as_last_image(image, images):
    """A batch that ends with `image`. The rest is address space that nothing touches."""
    no_reserve = 0x4000
    memory = mmap.mmap(-1, images * image.nbytes, flags=mmap.MAP_PRIVATE | no_reserve)
    batch = torch.frombuffer(memory, dtype=image.dtype)
    batch = batch.as_strided((images, *image.shape[1:]), (image.numel(), *image.stride()[1:]))
    batch[-1:] = image
    return batch


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(1, 32, 3, 8), (1, 33, 3, 5)], ids=["packs", "single elements"])
def test_offsets_beyond_32_bits(kernels, monkeypatch, set_variable, shape, channels_last):
    monkeypatch.setattr(launcher, "MAX_BLOCKS", 2**31 - 1)
    set_variable("only_last_blocks", 4)
    images = 2**32 // torch.Size(shape).numel() + 2
    for method, small in trial.calls(shape, torch.float16, channels_last, torch.Generator().manual_seed(0)):
        if method == "loss":  # its total would hold the blocks that did not run, so compare the map
            small = (*small[:4], torch.zeros(1, *shape[2:]), small[5])
        small = [a.clone() if torch.is_tensor(a) else a for a in small]
        maps = [i for i, a in enumerate(small) if torch.is_tensor(a) and a.dim() >= 3]
        huge = [as_last_image(a, images) if i in maps else a for i, a in enumerate(small)]
        getattr(kernels, method)(*huge)
        getattr(REFERENCE, method)(*small)
        for i in maps:
            torch.testing.assert_close(huge[i][-1:], small[i])


def test_one_block_adds_more_totals_than_it_has_threads(kernels):
    totals = torch.arange(700, dtype=torch.float64).repeat_interleave(2).view(700, 2)
    totals.view(torch.int64)[:, 1] = 2**32
    total, count = torch.empty(()), torch.empty((), dtype=torch.int64)
    kernels.gpu.launch("loss_total", 1, (totals, 700, total, count), 128)
    assert (total.item(), count.item()) == (699 * 350, 700 * 2**32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_types_round_as_torch_does(dtype):
    every_seventh = torch.arange(-(2**15), 2**15, 7, dtype=torch.int16)[:9344].view(dtype).view(1, 1, -1, 8)
    x = torch.cat([every_seventh, every_seventh.flip(3)], 3).contiguous()
    expected = torch.nn.functional.avg_pool2d(x.float(), 2).to(dtype)
    torch.testing.assert_close(ops.avg_pool(x, 2), expected, rtol=0, atol=0, equal_nan=True)


def test_the_gpu_checks_run():
    """As far as they can here: this keeps their Python alive, and says nothing of streams or speed."""
    parts.first_use(CPU)
    parts.large(CPU, (1, 8, 4, 8), images=3)
    parts.side_stream(CPU)
    parts.other_thread(CPU)
