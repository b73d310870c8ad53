"""segcli's ops in ONNX operators that every runtime has: no pooling indices, MaxUnpool or Scatter.

The exporter tells tensor inputs from attributes by the annotations.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import FLOAT, INT64, UINT8, ir, opset18
from onnxscript.onnx_types import TensorType
from torch import Tensor

from segcli.export.tracing import ARGMAX, end_padding

OPSET = 18
END = np.iinfo(np.int64).max

# While exporting, these calls take and give graph values, whatever their annotations say.
op: Any = opset18


def translations() -> dict[Any, Callable[..., Any]]:
    """The table for one export."""
    numbers = itertools.count()

    def max_pool(
        x: FLOAT,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        tolerance: float = 0.0,
    ) -> tuple[FLOAT, UINT8]:
        *corners, y = _corner_maxima(x, kernel, stride, padding, ceil_mode, tolerance)
        lowest_winner = op.Sub(y, _float(tolerance)) if tolerance else y
        # The argmax is the length of the first run of losers. Where would be slower in onnxruntime.
        losers = (op.Cast(op.Less(corner, lowest_winner), to=FLOAT.dtype) for corner in corners)
        runs = list(itertools.accumulate(losers, op.Mul)) or [op.Sub(y, y)]
        argmax = runs[0] if len(runs) == 1 else op.Sum(*runs)
        argmax.name = f"{ARGMAX}{next(numbers)}"
        return y, op.Cast(argmax, to=UINT8.dtype)

    ops = torch.ops.segcli
    return {
        ops.max_pool.default: max_pool,
        ops.unpool.default: _unpool,
        ops.avg_pool.default: _avg_pool,
        ops.lrn.default: _lrn,
    }


def traced_translations() -> dict[Any, Callable[..., Any]]:
    """For the few ops of our models that torch's exporter knows only once it has decomposed them."""

    def same(x: FLOAT) -> FLOAT:
        return op.Identity(x)

    def relu(x: FLOAT) -> FLOAT:
        return op.Relu(x)

    def add(x: FLOAT, other: FLOAT) -> FLOAT:
        return op.Add(x, other)

    def cast(x: TensorType, dtype: int) -> TensorType:
        return op.Cast(x, to=dtype)

    def batch_norm(
        x: FLOAT,
        weight: FLOAT,
        bias: FLOAT,
        mean: FLOAT,
        var: FLOAT,
        training: bool,
        momentum: float,
        eps: float,
        cudnn: bool,
    ) -> FLOAT:
        return op.BatchNormalization(x, weight, bias, mean, var, epsilon=eps)

    aten = torch.ops.aten
    return {
        aten.detach_.default: same,
        aten.item.default: same,
        aten.relu_.default: relu,
        aten.add_.Tensor: add,
        aten.to.dtype: cast,
        aten.batch_norm.default: batch_norm,
    }


def enlarge(logits: Tensor, stride: int) -> Tensor:
    """`dense.enlarge` as one Resize, to trace in its place. Torch has no name for this alignment."""
    batch, classes, rows, columns = logits.shape
    return torch.onnx.ops.symbolic(
        "Resize",
        (logits, None, torch.tensor([1.0, 1.0, stride, stride])),
        {"mode": "linear", "coordinate_transformation_mode": "asymmetric"},
        dtype=logits.dtype,
        shape=(batch, classes, rows * stride, columns * stride),
        version=OPSET,
    )


def _corner_maxima(
    x: FLOAT,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    tolerance: float,
) -> list[FLOAT]:
    """For each cell of the window, in row-major order, the maximum from the window's corner to that cell.

    The first of them to win is that of the first cell to win. MaxPool is far quicker than a strided Slice.
    """
    if any(padding):
        # A value that always loses. An infinite one would ruin the scales of any quantisation.
        lowest = op.Sub(_float(-1 - tolerance), op.Mul(op.ReduceMax(op.Abs(x), keepdims=0), _float(2)))
        x = op.Pad(x, _ints([0, 0, *padding, 0, 0, 0, 0]), lowest)
    ends, maxima = end_padding(kernel, stride, padding, ceil_mode), []
    for corner in itertools.product(*(range(1, length + 1) for length in kernel)):
        # A smaller window must overhang the edge by less, or there would be more of them.
        overhang = [end - length + part for end, length, part in zip(ends, kernel, corner, strict=True)]
        cuts = [cells if cells < 0 else END for cells in overhang]
        inside = op.Slice(x, _ints([0, 0]), _ints(cuts), _ints([2, 3])) if min(overhang) < 0 else x
        pads = [0, 0, *(max(cells, 0) for cells in overhang)]
        maximum, _ = op.MaxPool(inside, kernel_shape=corner, strides=stride, pads=pads)
        maxima.append(maximum)
    return maxima


def _unpool(
    y: FLOAT, argmax: UINT8, size: INT64, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> FLOAT:
    """Repeats each value over its window, and keeps it where the argmax names the cell.

    This needs ceil-mode pooling, as all models have.
    """
    spill = (np.array(kernel) - 1) // stride  # how many later windows one window reaches into
    codes, parts = _as_float(argmax), []
    for shift in np.ndindex(*spill + 1):
        rows, columns = np.indices(stride) + np.multiply(shift, stride)[:, None, None]
        cells = np.where((rows < kernel[0]) & (columns < kernel[1]), rows * kernel[1] + columns, -1)
        values, named = (_pad(each, shift, spill - shift) for each in (y, codes))
        every_cell = op.Tile(_float(cells), op.Shape(named, start=2))
        kept = op.Cast(op.Equal(_repeat(named, stride), every_cell), to=FLOAT.dtype)
        parts.append(op.Mul(_repeat(values, stride), kept))
    x = op.Sum(*parts) if len(parts) > 1 else parts[0]
    return op.Slice(x, _ints(padding), op.Add(size, _ints(padding)) if any(padding) else size, _ints([2, 3]))


def _repeat(x: FLOAT, times: Sequence[int]) -> FLOAT:
    # Counting from the middle of a cell would be the same, but is not onnxruntime's fast path.
    alignment = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return op.Resize(x, None, _float(np.array([1, 1, *times])), mode="nearest", **alignment)


def _as_float(argmax: Any) -> FLOAT:
    """Bypasses the cast to bytes, which TensorRT and Core ML cannot compute with."""
    source, *rest = argmax.producer().inputs
    kind = argmax.producer().op_type
    if kind == "Cast":
        return source
    # Unpadded models trim the argmax on its way.
    return op.Slice(_as_float(source), *rest) if kind == "Slice" else op.Cast(argmax, to=FLOAT.dtype)


def _avg_pool(
    x: FLOAT, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> FLOAT:
    """Padding counts as zeros and an overhang does not count. Runtimes differ on that in ceil mode."""
    ends = end_padding(kernel, stride, padding, ceil_mode)
    overhang = [end - pad for end, pad in zip(ends, padding, strict=True)]
    return op.AveragePool(
        _pad(x, padding, padding),
        kernel_shape=kernel,
        strides=stride,
        pads=[0, 0, *overhang],
        count_include_pad=0,
    )


def _lrn(x: FLOAT, size: int, alpha: float, beta: float, k: float) -> FLOAT:
    """Window sums as a 1×1 convolution, since onnxruntime's own LRN refuses even sizes."""
    channels = np.arange(x.shape[1])  # type: ignore[index]
    offsets = channels[None, :] - channels[:, None]
    window = (-(size // 2) <= offsets) & (offsets <= (size - 1) // 2)
    # Scaling before squaring keeps 16-bit pixels within range for runtimes that compute in float16.
    scaled = op.Mul(x, _float((alpha / size) ** 0.5))
    sums = op.Conv(op.Mul(scaled, scaled), _float(window[:, :, None, None]))
    return op.Mul(x, op.Pow(op.Add(sums, _float(k)), _float(-beta)))


def _pad(x: FLOAT, before: Sequence[int], after: Sequence[int]) -> FLOAT:
    return op.Pad(x, _ints([0, 0, *before, 0, 0, *after])) if any((*before, *after)) else x


def _ints(values: Sequence[int]) -> INT64:
    return op.Constant(value=ir.tensor(np.array(values, np.int64)))


def _float(value: float | np.ndarray) -> FLOAT:
    return op.Constant(value=ir.tensor(np.array(value, np.float32)))
