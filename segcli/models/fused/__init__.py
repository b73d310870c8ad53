"""The CPU fast path of the convolution blocks: the same functions, on the kernels of `backends.conv`."""

from segcli.models.fused.functions import Source, computed
from segcli.models.fused.layers import Result, convolve, normalize, run_layer
from segcli.models.fused.maps import Deferred
from segcli.models.fused.rules import fits_kernels, handles, observed

__all__ = [
    "Deferred",
    "Result",
    "Source",
    "computed",
    "convolve",
    "fits_kernels",
    "handles",
    "normalize",
    "observed",
    "run_layer",
]
