"""The C++ convolution, batch-norm and transformer kernels for CPUs. Maps are channels-last float32."""

from segcli.backends.conv.launch import (
    Activation,
    Method,
    Parts,
    activate,
    convolve,
    convolve_backward,
    has_transformer,
    library,
    measure,
    norm_backward,
    output_shape,
    transformer_block,
)

__all__ = [
    "Activation",
    "Method",
    "Parts",
    "activate",
    "convolve",
    "convolve_backward",
    "has_transformer",
    "library",
    "measure",
    "norm_backward",
    "output_shape",
    "transformer_block",
]
