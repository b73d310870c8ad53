"""The C++ convolution and batch-norm kernels for CPUs. They work on channels-last float32 maps."""

from segcli.backends.conv.launch import (
    KERNEL_SIZES,
    Activation,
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
    "KERNEL_SIZES",
    "Activation",
    "Parts",
    "activate",
    "convolve",
    "convolve_backward",
    "library",
    "measure",
    "norm_backward",
    "output_shape",
]
