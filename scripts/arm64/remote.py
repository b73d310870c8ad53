"""A stand-in for `ctypes.CDLL` whose functions run in another process, which is server.cpp.

It knows no function by name. Whatever a call points to is copied to shared memory and back:
structures, arrays, and the storage of each tensor whose address is an argument or a field of one.
"""

import ctypes
import mmap
import os
import struct
import subprocess
import weakref
from collections.abc import Sequence
from ctypes import Array, Structure, c_double, c_float, c_int, c_int64, c_void_p
from typing import Any

import torch

_SHARED_BYTES = 1 << 30  # Untouched pages cost nothing.
_REQUEST = struct.Struct("64s16q64s")  # The server's Call.
_LINE = 64
# Around each copy. As floats it is NaN, which spoils any result that reads it.
_GUARD = b"\xff" * 4 * _LINE

_storages: weakref.WeakValueDictionary[int, torch.UntypedStorage] = weakref.WeakValueDictionary()


def data_ptr(tensor: torch.Tensor) -> int:
    """Replaces `Tensor.data_ptr`, to learn how much memory lies behind an address."""
    address = torch._C.TensorBase.data_ptr(tensor)
    _storages[address] = tensor.untyped_storage()
    return address


class Library:
    def __init__(self, server: Sequence[str], path: str) -> None:
        self._path = path
        descriptor = os.memfd_create("arguments")
        os.ftruncate(descriptor, _SHARED_BYTES)
        self._shared = mmap.mmap(descriptor, _SHARED_BYTES)
        self._server = subprocess.Popen(
            [*server, path, str(descriptor), str(_SHARED_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[descriptor],
        )
        os.close(descriptor)
        self._base = self._ask(b"", "loading")

    def __repr__(self) -> str:
        return f"<{self._path} under qemu>"

    def __getattr__(self, name: str) -> "_Function":
        if name.startswith("_") or not self._ask(_REQUEST.pack(b"?" + name.encode(), *[0] * 16, b""), name):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Function(self, name))

    def _call(self, name: str, arguments: Sequence[Any]) -> int:
        copies = _Copies(self._shared, self._base)
        floats = [
            bytes(value).ljust(8, b"\0") for value in arguments if isinstance(value, c_float | c_double)
        ]
        integers = [copies.word(value) for value in arguments if not isinstance(value, c_float | c_double)]
        if len(integers) > 16 or len(floats) > 8:
            raise TypeError(f"{name} has more arguments than server.cpp passes")
        integers += [0] * (16 - len(integers))
        result = self._ask(_REQUEST.pack(name.encode(), *integers, b"".join(floats)), name)
        copies.bring_back(name)
        return result

    def _ask(self, request: bytes, what: str) -> int:
        assert self._server.stdin and self._server.stdout
        os.write(self._server.stdin.fileno(), request)
        if not (answer := self._server.stdout.read(8)):
            raise RuntimeError(f"{self._path} ended with status {self._server.wait()} in {what}")
        return int.from_bytes(answer, "little", signed=True)


class _Function:
    argtypes: Sequence[Any] = ()
    restype: Any = c_int

    def __init__(self, library: Library, name: str) -> None:
        self._library, self._name = library, name

    def __call__(self, *arguments: Any) -> int | None:
        kinds = self.argtypes or [c_int] * len(arguments)
        if self.restype not in (None, c_int, c_int64) or any(issubclass(kind, Structure) for kind in kinds):
            raise TypeError(f"{self._name} must take structures by pointer, and return an integer or nothing")
        typed = [
            kind(value) if isinstance(value, int | float) else value
            for kind, value in zip(kinds, arguments, strict=True)
        ]
        result = self._library._call(self._name, typed)
        return self.restype and self.restype(result).value


class _Copies:
    """What one call points to, laid out in the shared memory, which the server sees at `base`."""

    def __init__(self, shared: mmap.mmap, base: int) -> None:
        self._shared, self._base, self._end = shared, base, 0
        self._here = ctypes.addressof(ctypes.c_char.from_buffer(shared))
        self._offsets: dict[tuple[int, int], int] = {}  # By the address and size of a storage.

    def word(self, value: Any) -> int:
        """An argument as the server must pass it."""
        value = getattr(value, "_obj", value)  # What `byref` wraps.
        if isinstance(value, Structure | Array):
            offset = self._add(ctypes.addressof(value), ctypes.sizeof(value))
            self._redirect(type(value), offset)
            return self._base + offset
        if isinstance(value, c_void_p):
            return self._pointer(value.value)
        return 0 if value is None else value.value

    def bring_back(self, name: str) -> None:
        for (address, size), offset in self._offsets.items():
            for start in (offset - len(_GUARD), offset + size):
                if self._shared[start : start + len(_GUARD)] != _GUARD:
                    raise RuntimeError(f"{name} wrote outside a tensor of {size} bytes")
            ctypes.memmove(address, self._here + offset, size)

    def _add(self, address: int, size: int) -> int:
        offset = self._end + len(_GUARD)
        offset += (address - offset) % _LINE  # Kernels choose their path by alignment.
        self._end = offset + size + len(_GUARD)
        self._shared[offset - len(_GUARD) : offset] = self._shared[offset + size : self._end] = _GUARD
        ctypes.memmove(self._here + offset, address, size)
        return offset

    def _pointer(self, address: int | None) -> int:
        if not address:
            return 0
        storage = _storages[address]
        span = storage.data_ptr(), storage.nbytes()
        if span not in self._offsets:
            self._offsets[span] = self._add(*span)
        return self._base + self._offsets[span] + address - span[0]

    def _redirect(self, kind: Any, offset: int) -> None:
        """Points the pointers in the copy of a structure or array at copies too."""
        if kind is c_void_p:
            field = c_void_p.from_address(self._here + offset)
            field.value = self._pointer(field.value)
        elif issubclass(kind, Structure):
            for name, member, *_ in kind._fields_:
                self._redirect(member, offset + getattr(kind, name).offset)
        elif issubclass(kind, Array):
            for index in range(kind._length_):
                self._redirect(kind._type_, offset + index * ctypes.sizeof(kind._type_))
