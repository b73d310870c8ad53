"""The structures of kernels/cpu/conv, field for field."""

import ctypes
from ctypes import POINTER, Structure, c_double, c_float, c_int64, c_void_p


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Shape(Structure):
    _fields_ = _fields(c_int64, "images height width channels")


class Activation(Structure):
    _fields_ = (
        *_fields(c_void_p, "scale shift"),
        ("relu", c_int64),
        *_fields(c_void_p, "inverse_deviation mean"),
    )


class Parts(Structure):
    _fields_ = _fields(c_void_p, "full pooled argmax")


class Filters(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "depth columns depth_stride column_stride flip"))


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
        ("input", c_void_p),
        ("training", c_int64),
        *_fields(c_void_p, "shift gain"),
    )


class Folding(Structure):
    _fields_ = (
        *_fields(c_void_p, "gain bias running_mean running_variance batches moments"),
        *_fields(c_void_p, "scale shift inverse_deviation mean"),
        *_fields(c_int64, "channels count"),
        *_fields(c_double, "momentum epsilon"),
    )


class Enlargement(Structure):
    _fields_ = (("fine", Shape), ("coarse", Shape), ("threads", c_int64))


class Block(Structure):
    _fields_ = (
        *_fields(c_int64, "sequences tokens width hidden heads threads vnni"),
        ("parameters", c_void_p * 14),
        ("epsilon", c_float),
    )


def declare(library: ctypes.CDLL) -> None:
    """Gives the library's functions their signatures. Those that take a workspace return its size."""
    for name, (result, *arguments) in {
        "conv_forward": (c_int64, POINTER(Layer), POINTER(Output), c_void_p),
        "conv_backward": (c_int64, POINTER(Layer), POINTER(Gradients), c_void_p),
        "norm_measure": (c_int64, POINTER(Norm), c_void_p, c_void_p),
        "norm_fold": (None, POINTER(Folding)),
        "norm_forward": (None, POINTER(Norm), POINTER(Parts), c_float),
        "norm_backward": (c_int64, POINTER(Norm), POINTER(NormGradients), c_void_p),
        "enlarge_forward": (None, POINTER(Enlargement), c_void_p, c_void_p, c_void_p),
        "enlarge_backward": (None, POINTER(Enlargement), c_void_p, c_void_p),
        "transformer_block": (c_int64, POINTER(Block), c_void_p, c_void_p, c_void_p),
    }.items():
        if function := getattr(library, f"segcli_{name}", None):
            function.argtypes, function.restype = arguments, result
