"""The launchers of kernels/cuda: each picks the widest kernel that its tensors allow."""

import torch
from torch import Tensor

from segcli.backends.cuda.catalog import ELEMENTS, PACK_BYTES, full_lanes, instance
from segcli.backends.cuda.launcher import THREADS, Argument, Gpu, blocks_for
from segcli.backends.interface import Loss, Lrn, Pooling

_SHARED_BYTES = 48 << 10  # what every GPU grants a block without being asked
_SCRATCH_BYTES = 128  # kScratchBytes in loss.cu
_HALVING_BYTES = PACK_BYTES << 31  # pool_2x2.cu counts packs in 32 bits
_LRN_TILE = 2048  # elements: a full pack for each thread, in half precision


class CudaBackend:
    """Implements `segcli.backends.interface.Backend` on one GPU."""

    dtypes = tuple(ELEMENTS)

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self.name = f"CUDA kernels, sm_{gpu.arch}"

    def max_pool(self, x: Tensor, y: Tensor, argmax: Tensor, pooling: Pooling, tolerance: float) -> None:
        self._pool("max_pool", (x, y, argmax), x, y, pooling, tolerance)

    def unpool(self, y: Tensor, argmax: Tensor, x: Tensor, pooling: Pooling) -> None:
        self._pool("unpool", (y, argmax, x), x, y, pooling)

    def gather(self, x: Tensor, argmax: Tensor, y: Tensor, pooling: Pooling) -> None:
        self._pool("gather", (x, argmax, y), x, y, pooling)

    def avg_pool(self, x: Tensor, y: Tensor, pooling: Pooling) -> None:
        self._pool("avg_pool", (x, y), x, y, pooling)

    def avg_pool_backward(self, grad_y: Tensor, grad_x: Tensor, pooling: Pooling) -> None:
        self._pool("avg_pool_backward", (grad_y, grad_x), grad_x, grad_y, pooling)

    def lrn(self, x: Tensor, y: Tensor, lrn: Lrn) -> None:
        self._lrn("lrn", (x, y), lrn, staged_bytes=2 * x.element_size())

    def lrn_backward(self, grad_y: Tensor, x: Tensor, grad_x: Tensor, lrn: Lrn) -> None:
        self._lrn("lrn_backward", (grad_y, x, grad_x), lrn, staged_bytes=2 * x.element_size() + 8)

    def loss(
        self,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        bad_label: Tensor,
        pixel_losses: Tensor | None,
        loss: Loss,
    ) -> tuple[Tensor, Tensor]:
        # Plain NLL reads one score of each pixel, so staging all of them would be a waste.
        kernel, blocks, tile, staged = _plan_loss("loss", (scores,), loss.channels_last, loss.softmax)
        block_totals = scores.new_empty((blocks, 2), dtype=torch.int64)
        tensors = scores, target, weight, bad_label, pixel_losses, block_totals
        options = _loss_options(scores, target, loss, False)
        self.gpu.launch(kernel, blocks, [*tensors, *options, *tile], _SCRATCH_BYTES + staged)
        total, count = scores.new_empty((), dtype=torch.float32), scores.new_empty((), dtype=torch.int64)
        self.gpu.launch("loss_total", 1, (block_totals, blocks, total, count), _SCRATCH_BYTES)
        return total, count

    def loss_backward(
        self,
        upstream: Tensor,
        scores: Tensor,
        target: Tensor,
        weight: Tensor | None,
        grad_scores: Tensor,
        loss: Loss,
    ) -> None:
        kernel, blocks, tile, staged = _plan_loss("loss_backward", (scores, grad_scores), loss.channels_last)
        options = _loss_options(scores, target, loss, upstream.dim() > 0)
        self.gpu.launch(
            kernel, blocks, [upstream, scores, target, weight, grad_scores, *options, *tile], staged
        )

    def _pool(
        self, name: str, tensors: tuple[Tensor, ...], x: Tensor, y: Tensor, pooling: Pooling, *more: float
    ) -> None:
        images, channels, height, width = x.shape
        depth = channels if pooling.channels_last else 1
        planes = images * channels // depth
        halving = (*pooling.kernel, *pooling.stride, *pooling.padding) == (2, 2, 2, 2, 0, 0)
        lanes = _lanes(depth if depth > 1 else width, tensors)
        if halving and lanes > 1 and x.nbytes < _HALVING_BYTES:
            shape: Argument = planes, depth, height, width, *y.shape[2:]
            kernel = instance(f"{name}_2x2", x.dtype, depth > 1)
            windows = images * channels * -(-height // 2) * -(-width // 2)
            items = windows // (lanes if depth > 1 else lanes // 2)  # `Patch::count` in pool_2x2.cu
        else:
            window = pooling.kernel, pooling.stride, pooling.padding
            rows, columns = zip(x.shape[2:], y.shape[2:], *window, strict=True)
            shape = planes, depth, *rows, *columns
            lanes = _lanes(depth, tensors)
            kernel, items = instance(name, x.dtype, lanes), tensors[-1].numel() // lanes
        self.gpu.launch(kernel, blocks_for(items), (*tensors, shape, *more))

    def _lrn(self, name: str, tensors: tuple[Tensor, ...], lrn: Lrn, staged_bytes: int) -> None:
        x = tensors[0]
        channels, stride = x.shape[1], _channel_stride(x, lrn.channels_last)
        shape = x.numel(), channels, stride, lrn.size
        arguments: list[Argument] = [*tensors, shape, lrn.alpha, lrn.beta, lrn.k]
        most = max(_LRN_TILE // channels, PACK_BYTES)
        if stride == 1 and (tile := channels * _tile_pixels(most, channels * staged_bytes)):
            blocks = blocks_for(x.numel(), tile)
            self.gpu.launch(
                instance(f"{name}_tiled", x.dtype), blocks, [*arguments, tile], tile * staged_bytes
            )
        else:
            lanes = _lanes(stride, tensors)
            self.gpu.launch(instance(name, x.dtype, lanes), blocks_for(x.numel() // lanes), arguments)


def _lanes(run: int, tensors: tuple[Tensor, ...]) -> int:
    """A full pack if `run` neighbours split into packs that are aligned in every tensor, else 1."""
    lanes = full_lanes(tensors[0].dtype)
    aligned = all(tensor.data_ptr() % (lanes * tensor.element_size()) == 0 for tensor in tensors)
    return lanes if aligned and run % lanes == 0 else 1


def _channel_stride(x: Tensor, channels_last: bool) -> int:
    # Not x.stride(1), which is arbitrary when there is one channel.
    return 1 if channels_last else x.shape[2] * x.shape[3]


def _tile_pixels(most: int, bytes_per_pixel: int) -> int:
    """Pixels to stage at a time, or 0 if too few fit. Eights keep every tile on a 16-byte boundary."""
    return min(most, (_SHARED_BYTES - _SCRATCH_BYTES) // bytes_per_pixel) // 8 * 8


def _plan_loss(
    name: str, maps: tuple[Tensor, ...], channels_last: bool, may_stage: bool = True
) -> tuple[str, int, tuple[int, ...], int]:
    """The kernel, its blocks, its tile argument if it has one, and the bytes that it stages."""
    scores = maps[0]
    pixels, bytes_per_pixel = scores.numel() // scores.shape[1], scores.shape[1] * scores.element_size()
    stride = _channel_stride(scores, channels_last)
    if stride == 1 and may_stage and (tile := _tile_pixels(THREADS, bytes_per_pixel)):
        kernel = instance(f"{name}_tiled", scores.dtype)
        return kernel, blocks_for(pixels, tile), (tile,), tile * bytes_per_pixel
    lanes = _lanes(stride, maps)
    return instance(name, scores.dtype, lanes), blocks_for(pixels // lanes), (), 0


def _loss_options(scores: Tensor, target: Tensor, loss: Loss, upstream_per_pixel: bool) -> list[Argument]:
    problem = (  # `Problem` in loss.cu
        *scores.shape,
        _channel_stride(scores, loss.channels_last),
        *target.shape[1:],
        target.element_size(),
        *loss.sampling,
        loss.ignore_index,
        loss.softmax,
        upstream_per_pixel,
    )
    return [problem, loss.alpha, loss.gamma]
