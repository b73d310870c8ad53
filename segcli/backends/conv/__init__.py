"""The C++ convolution, batch-norm and transformer kernels for CPUs. Maps are channels-last float32."""

from segcli.backends.conv.launch import library

__all__ = ["library"]
