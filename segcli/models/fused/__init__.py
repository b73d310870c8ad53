"""The CPU fast path of the convolution blocks: the same functions, on the kernels of `backends.conv`."""

from segcli.models.fused.functions import computed
from segcli.models.fused.layers import Result, Wanted, convolve, run_layer
from segcli.models.fused.maps import FEW_CHANNELS, Deferred, Source
from segcli.models.fused.rules import handles, observed

__all__ = [
    "FEW_CHANNELS",
    "Deferred",
    "Result",
    "Source",
    "Wanted",
    "computed",
    "convolve",
    "handles",
    "observed",
    "run_layer",
]
