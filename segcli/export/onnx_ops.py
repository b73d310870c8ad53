"""segcli's ops in ONNX operators that every runtime has: no pooling indices, MaxUnpool or Scatter.

The exporter tells tensor inputs from attributes by the annotations.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import FLOAT, INT64, UINT8, ir, opset18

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
        cells = _window_cells(x, kernel, stride, padding, ceil_mode)
        y = op.Max(*cells)
        lowest_winner = op.Sub(y, _float(tolerance)) if tolerance else y
        # The argmax is the length of the first run of losers. Where would be slower in onnxruntime.
        losers = (op.Cast(op.Less(cell, lowest_winner), to=FLOAT.dtype) for cell in cells[:-1])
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


def _window_cells(
    x: FLOAT, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil_mode: bool
) -> list[FLOAT]:
    """For each place in the window, in row-major order, that cell of every window."""
    x = _pad(x, padding, end_padding(kernel, stride, padding, ceil_mode), -np.inf)
    cells = []
    for place in itertools.product(*map(range, kernel)):
        ends = [offset + 1 - length or END for offset, length in zip(place, kernel, strict=True)]
        cells.append(op.Slice(x, _ints(place), _ints(ends), _ints([2, 3]), _ints(stride)))
    return cells


def _unpool(
    y: FLOAT, argmax: UINT8, size: INT64, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> FLOAT:
    """Interleaves stride² maps. This needs a square stride and ceil-mode pooling, as all models have."""
    step = stride[0]
    spill = [(length - 1) // step for length in kernel]  # how many later windows one window reaches into
    codes = _as_float(argmax)
    phases: dict[tuple[int, ...], list[FLOAT]] = {
        phase: [] for phase in itertools.product(range(step), repeat=2)
    }
    for code, (row, column) in enumerate(itertools.product(*map(range, kernel))):
        values = op.Mul(y, op.Cast(op.Equal(codes, _float(code)), to=FLOAT.dtype))
        down, right = row // step, column // step
        phases[row % step, column % step].append(
            _pad(values, [down, right], [spill[0] - down, spill[1] - right])
        )
    gap = _pad(op.Sub(y, y), [0, 0], spill)  # for the cells between windows, where the stride is the larger
    maps = [op.Sum(*parts) if len(parts) > 1 else (parts or [gap])[0] for parts in phases.values()]
    x = op.DepthToSpace(op.Concat(*maps, axis=1), blocksize=step) if step > 1 else maps[0]
    return op.Slice(x, _ints(padding), op.Add(size, _ints(padding)) if any(padding) else size, _ints([2, 3]))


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


def _pad(x: FLOAT, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> FLOAT:
    if not any((*before, *after)):
        return x
    return op.Pad(x, _ints([0, 0, *before, 0, 0, *after]), _float(value))


def _ints(values: Sequence[int]) -> INT64:
    return op.Constant(value=ir.tensor(np.array(values, np.int64)))


def _float(value: float | np.ndarray) -> FLOAT:
    return op.Constant(value=ir.tensor(np.array(value, np.float32)))
