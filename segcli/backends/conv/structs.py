"""The structures of kernels/cpu/conv, field for field."""

import ctypes
from ctypes import POINTER, Structure, c_float, c_int64, c_void_p


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Shape(Structure):
    _fields_ = _fields(c_int64, "images height width channels")


class Activation(Structure):
    _fields_ = (("scale", c_void_p), ("shift", c_void_p), ("relu", c_int64), ("inverse_deviation", c_void_p))


class Parts(Structure):
    _fields_ = _fields(c_void_p, "full pooled argmax")


class Filters(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int64, "depth columns depth_stride column_stride flip"),
    )


class Layer(Structure):
    _fields_ = (
        ("shape", Shape),
        ("input", Parts),
        ("activation", Activation),
        ("weights", Filters),
        *_fields(c_int64, "method kernel stride padding threads"),
    )


class Output(Structure):
    _fields_ = (("parts", Parts), ("activation", Activation), ("moments", c_void_p), ("tolerance", c_float))


class Gradients(Structure):
    _fields_ = (("output", c_void_p), ("input", Parts), ("weights", Filters))


class Norm(Structure):
    _fields_ = (("shape", Shape), ("input", c_void_p), ("activation", Activation), ("threads", c_int64))


class NormGradients(Structure):
    _fields_ = (
        ("output", Parts),
        *_fields(c_void_p, "input mean"),
        ("training", c_int64),
        ("parameters", c_void_p),
    )


class Block(Structure):
    _fields_ = (
        *_fields(c_int64, "sequences tokens width hidden heads threads vnni"),
        ("parameters", c_void_p * 14),
        ("epsilon", c_float),
    )


def declare(library: ctypes.CDLL) -> None:
    """Gives the library's functions their signatures."""
    for function, arguments in (
        (library.segcli_conv_forward, (POINTER(Layer), POINTER(Output))),
        (library.segcli_conv_backward, (POINTER(Layer), POINTER(Gradients))),
        (library.segcli_norm_measure, (POINTER(Norm), c_void_p)),
        (library.segcli_norm_backward, (POINTER(Norm), POINTER(NormGradients))),
    ):
        function.argtypes, function.restype = (*arguments, c_void_p), c_int64
    if block := getattr(library, "segcli_transformer_block", None):
        block.argtypes, block.restype = (POINTER(Block), c_void_p, c_void_p, c_void_p), c_int64
    library.segcli_norm_forward.argtypes = (POINTER(Norm), POINTER(Parts), c_float)
    library.segcli_norm_forward.restype = None
