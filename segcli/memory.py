"""Recognises memory that has run out, however a library reports it."""

import errno

import torch

# torch's CPU allocator and onnxruntime give it no type of its own.
_WORDS = ("allocate memory", "out of memory", "not enough memory", "bad_alloc")


def ran_out(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return any(words in str(error).lower() for words in _WORDS)
