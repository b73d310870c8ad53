"""The geometry of pooling windows."""

from collections.abc import Sequence

from torch import Tensor

from segcli.backends.interface import Pair, Pooling
from segcli.ops._tensors import is_channels_last, known

Size = int | Sequence[int]
Padding = Size | str

MAX_WINDOW_CELLS = 256


def resolve(kernel_size: Size, stride: Size | None, padding: Padding) -> tuple[Pair, Pair, Pair]:
    """Kernel, stride and padding as pairs, with the defaults and "auto" filled in."""
    kernel = _pair("kernel_size", kernel_size)
    step = kernel if stride is None else _pair("stride", stride)
    if not isinstance(padding, str):
        return kernel, step, _pair("padding", padding)
    if padding != "auto":
        raise ValueError(f"padding must be an int, a pair or 'auto', not {padding!r}")
    rows, columns = (0 if s == k else k // 2 for k, s in zip(kernel, step, strict=True))
    return kernel, step, (rows, columns)


def describe(like: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> Pooling:
    """The checked window, in the layout of `like`."""
    (kh, kw), (sh, sw), (ph, pw) = kernel, stride, padding
    if min(kh, kw, sh, sw) < 1:
        raise ValueError(f"kernel_size {(kh, kw)} and stride {(sh, sw)} must be at least 1")
    if not (0 <= ph <= kh // 2 and 0 <= pw <= kw // 2):
        raise ValueError(f"padding {(ph, pw)} must be from 0 to half of kernel_size {(kh, kw)}")
    return Pooling((kh, kw), (sh, sw), (ph, pw), is_channels_last(like))


def check_fits_byte(pooling: Pooling) -> None:
    if pooling.kernel[0] * pooling.kernel[1] > MAX_WINDOW_CELLS:
        raise ValueError(
            f"kernel_size {pooling.kernel} has more than {MAX_WINDOW_CELLS} cells, "
            "so its argmax does not fit in a byte; pool in two steps"
        )


def pooled_length(length: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    """torch's rule, with no branch on `length`, which may be symbolic."""
    slack = 2 * padding - kernel
    if ceil_mode:  # Round up, but start no window beyond the last real cell.
        slack = min(slack + stride - 1, padding - 1)
    return (length + slack + stride) // stride


def pooled_shape(x: Tensor, pooling: Pooling, ceil_mode: bool) -> tuple[int, ...]:
    size = [_along(axis, x.shape[2 + axis], pooling, ceil_mode) for axis in (0, 1)]
    if any(known(length < 1) for length in (*size, *x.shape[2:])):
        raise ValueError(
            f"a {x.shape[2]}×{x.shape[3]} map is too small for kernel_size {pooling.kernel} "
            f"with padding {pooling.padding}"
        )
    return (*x.shape[:2], *size)


def check_pools_to(size: Sequence[int], pooled: Sequence[int], pooling: Pooling) -> None:
    """`size` must pool to `pooled` in floor or ceil mode."""
    for axis, (length, found) in enumerate(zip(size, pooled, strict=True)):
        floor, ceil = (_along(axis, length, pooling, mode) for mode in (False, True))
        if known(length < 1) or known(found < floor) or known(found > ceil):
            raise ValueError(
                f"a {size[0]}×{size[1]} map does not pool to {pooled[0]}×{pooled[1]} with "
                f"kernel_size {pooling.kernel}, stride {pooling.stride} and padding "
                f"{pooling.padding}; give the size and the window that the pooling had"
            )


def _along(axis: int, length: int, pooling: Pooling, ceil_mode: bool) -> int:
    kernel, stride, padding, _ = pooling
    return pooled_length(length, kernel[axis], stride[axis], padding[axis], ceil_mode)


def _pair(name: str, value: Size) -> Pair:
    if not isinstance(value, Sequence):
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be an int or a pair, not {value!r}")
    return value[0], value[1]
