"""The C++ convolution and batch-norm kernels for CPUs. They work on channels-last float32 maps."""

from segcli.backends.conv.launch import (
    Activation,
    Method,
    Parts,
    activate,
    convolve,
    convolve_backward,
    library,
    measure,
    norm_backward,
    output_shape,
)

__all__ = [
    "Activation",
    "Method",
    "Parts",
    "activate",
    "convolve",
    "convolve_backward",
    "library",
    "measure",
    "norm_backward",
    "output_shape",
]
