"""Compares the public ops with the reference, forward and backward, on whatever device is given."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from segcli import backends, ops

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
LAYOUTS = ("nchw", "channels_last", "nchw_unaligned", "channels_last_unaligned")

Shape = tuple[int, int, int, int]
Op = Callable[[Tensor], Tensor]


def make_input(shape: Shape, dtype: torch.dtype, layout: str, device: torch.device) -> Tensor:
    images, channels, height, width = shape
    skip = int(layout.endswith("unaligned"))
    generator = torch.Generator(device).manual_seed(0)
    flat = torch.randn(skip + images * channels * height * width, generator=generator, device=device)
    flat = flat.to(dtype)[skip:]
    if layout.startswith("channels_last"):
        return flat.view(images, height, width, channels).permute(0, 3, 1, 2)
    return flat.view(shape)


def make_ops(shape: Shape, device: torch.device) -> dict[str, Op]:
    """None of these waits for the device, so they also serve the stream and graph checks."""
    images, classes, height, width = shape
    generator = torch.Generator().manual_seed(1)
    size = images, 2 * height + 3, 2 * width + 1
    large = torch.randint(-1, classes, size, generator=generator).to(device)
    target = large[:, :height, :width].short()
    weight = (torch.rand(classes, generator=generator) + 0.5).to(device)

    def pool_and_unpool(x: Tensor, kernel: int, padding: int, ceil_mode: bool) -> Tensor:
        y, argmax = ops.max_pool(x, kernel, 2, padding, ceil_mode)
        return ops.unpool(y, argmax, x.shape, kernel, 2, padding)

    # Losses are summed: a mean's gradients would be so small that any would pass as close.
    return {
        "max_pool": lambda x: ops.max_pool(x, 2, tolerance=0.25)[0],
        "unpool": lambda x: pool_and_unpool(x, 2, 0, True),
        "unpool_overlapping": lambda x: pool_and_unpool(x, 3, 1, False),
        "avg_pool": lambda x: ops.avg_pool(x, 2, ceil_mode=True),
        "avg_pool_overlapping": lambda x: ops.avg_pool(x, (3, 2), (2, 1), (1, 0), ceil_mode=True),
        "lrn": lambda x: ops.lrn(x, 4, alpha=1.0, k=1.5),
        "focal_loss": lambda x: ops.focal_loss(
            x, large, gamma=1.5, weight=weight, ignore_index=-1, normalization="none", resample_target=0.5
        ),
        "cross_entropy": lambda x: ops.cross_entropy(x, target, ignore_index=-1, return_map=True)[1],
        "cross_entropy_mean": lambda x: ops.cross_entropy(x, large, ignore_index=-1) * target.numel(),
        "spatial_nll": lambda x: ops.spatial_nll(-x.abs(), target, ignore_index=-1, size_average=False),
    }


def upstream_for(result: Tensor) -> Tensor:
    """A gradient that differs from place to place, is nowhere 1, and is the same every time."""
    ramp = torch.arange(result.numel(), device=result.device) % 13
    return (0.3 + ramp / 8).to(result.dtype).view(result.shape)


def forward_and_backward(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    result = op(x)
    (gradient,) = torch.autograd.grad(result, x, upstream_for(result))
    return result.detach(), gradient


def assert_matches_reference(op: Op, x: Tensor, found: Sequence[Tensor]) -> None:
    with backends.use("reference"):
        expected = forward_and_backward(op, x)
    for part, ours, theirs in zip(("result", "gradient"), found, expected, strict=True):
        rtol = max(1e-5, 2 * torch.finfo(ours.dtype).eps)
        try:
            torch.testing.assert_close(ours, theirs, rtol=rtol, atol=1e-5)
        except AssertionError as error:
            raise AssertionError(f"{part}: {' '.join(str(error).split())}") from None


def differences(
    shapes: Sequence[Shape],
    device: torch.device,
    dtypes: Sequence[torch.dtype] = DTYPES,
    layouts: Sequence[str] = LAYOUTS,
) -> Iterator[str]:
    """A line for each case that is wrong, or that does not repeat exactly."""
    for shape, dtype, layout in itertools.product(shapes, dtypes, layouts):
        x = make_input(shape, dtype, layout, device)
        for name, op in make_ops(shape, device).items():
            try:
                found = forward_and_backward(op, x)
                assert_matches_reference(op, x, found)
                if device.type == "cuda":  # the emulator has one order of threads anyway
                    assert all(map(torch.equal, found, forward_and_backward(op, x))), "a rerun differs"
            except AssertionError as error:
                yield f"{name}, {dtype}, {layout} {shape}: {error}"
