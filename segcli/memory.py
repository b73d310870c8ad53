"""Recognises memory that has run out, however a library reports it."""

import errno

# torch's CPU allocator and onnxruntime give it no type of its own.
_WORDS = ("allocate memory", "out of memory", "not enough memory", "bad_alloc")


def ran_out(error: BaseException) -> bool:
    # Torch's error goes by its name, since ONNX files run without torch.
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return any(words in str(error).lower() for words in _WORDS)
