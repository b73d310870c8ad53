"""Output tensors for memory-bound kernels.

The C library hands large blocks back to the system, and touching fresh pages costs several times
more than these kernels do. So large CPU outputs are cut from huge-page chunks that are kept.
"""

import contextlib
import math
import mmap
import os
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

_SMALLEST = 1 << 20
_PAGE = 1 << 12
_HUGE_PAGE = 1 << 21
# Untouched pages cost nothing, and within one large chunk freed neighbours join, so fewer gaps stay unused.
_CHUNK = 1 << 30
_KEPT_FLOATS = 1 << 20
_kept = threading.local()


class _Span(NamedTuple):
    chunk: mmap.mmap
    start: int
    size: int


class _Pool:
    """Best fit with splitting. Unused memory is given back before a new chunk is mapped."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free: list[_Span] = []
        # Finalizers can run inside `take`, so they only append here and never lock.
        self.returned: deque[_Span] = deque()

    def take(self, size: int) -> memoryview:
        size += -size % _PAGE
        with self.lock:
            self._merge_returned()
            fitting = [span for span in self.free if span.size >= size]
            if fitting:
                span = min(fitting, key=lambda span: span.size)
                self.free.remove(span)
            else:
                self.drop_unused()
                span = _map_chunk(size + -size % _HUGE_PAGE)
            if span.size > size:
                self.free.append(_Span(span.chunk, span.start + size, span.size - size))
        view = memoryview(span.chunk)[span.start : span.start + size]
        weakref.finalize(view, self.returned.append, span._replace(size=size))
        return view

    def drop_unused(self) -> None:
        self._merge_returned()
        self.free = [span for span in self.free if span.size < len(span.chunk)]
        for chunk, start, size in self.free:
            first, end = start + -start % mmap.PAGESIZE, (start + size) // mmap.PAGESIZE * mmap.PAGESIZE
            if first < end:
                chunk.madvise(mmap.MADV_DONTNEED, first, end - first)

    def _merge_returned(self) -> None:
        while self.returned:
            chunk, start, size = self.returned.popleft()
            for span in [span for span in self.free if span.chunk is chunk]:
                if span.start + span.size == start or start + size == span.start:
                    self.free.remove(span)
                    start, size = min(start, span.start), size + span.size
            self.free.append(_Span(chunk, start, size))


def _map_chunk(size: int) -> _Span:
    try:
        chunk = mmap.mmap(-1, max(size, _CHUNK), flags=mmap.MAP_PRIVATE)
    except OSError:  # Address space is limited.
        chunk = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # A kernel built without huge pages.
        chunk.madvise(mmap.MADV_HUGEPAGE)
    return _Span(chunk, 0, len(chunk))


_pool = _Pool()
_POOLED = hasattr(mmap, "MADV_HUGEPAGE")
if _POOLED:
    os.register_at_fork(after_in_child=lambda: setattr(_pool, "lock", threading.Lock()))


def empty(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, channels_last: bool = False
) -> torch.Tensor:
    """Like `torch.empty`, but the storage of a large CPU tensor cannot be resized."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or device.type != "cpu" or not _POOLED:
        return torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
    flat = torch.frombuffer(_pool.take(size), dtype=dtype, count=math.prod(shape))
    # Autograd would refuse in-place changes to a view of `flat`, so reshape the tensor itself.
    return flat.resize_(shape, memory_format=layout)


def workspace(floats: int) -> torch.Tensor:
    """Room for one kernel call on the CPU. Small ones share the same, which is likely to be in the cache."""
    if floats > _KEPT_FLOATS:
        return empty((floats,), torch.float32, torch.device("cpu"))
    if not hasattr(_kept, "workspace"):
        _kept.workspace = torch.empty(_KEPT_FLOATS, dtype=torch.float32, device="cpu")
    return _kept.workspace


def release() -> None:
    """Gives the memory that no tensor uses back to the system."""
    vars(_kept).clear()
    with _pool.lock:
        _pool.drop_unused()
