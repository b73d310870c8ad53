"""Drives every convolution kernel over awkward shapes. `test_kernels.py` runs it under ASan and UBSan."""

import os

import torch

from segcli.backends import memory
from segcli.backends.conv import launch as conv
from segcli.backends.conv.launch import Activation, Parts
from segcli.backends.cpu import library

# Kernel size, padding, input shape, output channels (None for depthwise) and stride.
# In the last two, threads share the batches.
LAYERS = [
    (1, 0, (2, 19, 5, 7), 11),
    (3, 1, (1, 1, 1, 1), 1),
    (3, 1, (2, 3, 45, 43), 17),
    (3, 0, (1, 33, 7, 10), 70),
    (3, 2, (1, 16, 8, 8), 48),
    (7, 3, (1, 3, 31, 23), 9),
    (7, 0, (2, 17, 7, 18), 5),
    (7, 3, (2, 3, 21, 18), 9, 2),
    (3, 1, (2, 35, 8, 9), 500, 2),
    (1, 0, (2, 16, 6, 7), 16, 2),
    (5, 2, (2, 19, 7, 9), None),
    (3, 0, (1, 32, 8, 10), None, 2),
    (3, 1, (1, 161, 5, 9), 145),
    (7, 3, (1, 47, 11, 13), 49),
]


def empty(shape, dtype, device, channels_last=False):
    """ASan cannot see the ends of pooled memory."""
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(shape, dtype=dtype, memory_format=layout)


def run_layer(kernel, padding, shape, outputs, stride=1):
    x = empty(shape, torch.float32, "cpu", channels_last=True).normal_()
    x[0, 0, 0, 0], x[0, -1, -1, -1] = torch.nan, torch.inf
    before, after = (
        Activation(torch.randn(width), torch.randn(width), True, torch.rand(width), torch.randn(width))
        for width in (shape[1], outputs or shape[1])
    )
    weight = torch.randn(outputs or shape[1], shape[1] if outputs else 1, kernel, kernel)
    conv.fold(torch.nn.BatchNorm2d(shape[1]), True, conv.measure(x), 2)
    both = conv.activate(x, before, full=True, tolerance=0.0)
    both.argmax.random_()
    conv.enlarge_backward(conv.add_enlarged(x, both.pooled), both.pooled.shape)
    for source in (both, both._replace(full=None), Parts(x)):
        conv.norm_backward(x, before, source, training=True, in_place=False)
        if source.pooled is not None and not conv.Method.of(weight, shape[1], stride).tiled:
            continue
        layer = shape, source, before, weight, padding
        y, _ = conv.convolve(*layer, after, stride=stride, moments=True)
        conv.convolve(*layer, after, stride=stride, tolerance=0.0)
        wanted = [part is not None for part in (source.full, source.pooled, source.full)]
        conv.convolve_backward(*layer, y.full, wanted, stride=stride)


def run_block(sequences, tokens, width, hidden, heads):
    shapes = (width,), (3 * width, width), (width, width), (width,), (hidden, width), (width, hidden)
    affines = [(torch.randn(shape), torch.randn(shape[0])) for shape in shapes]
    x = torch.randn(sequences, tokens, width)
    x[0, 0, 0] = torch.nan
    conv.transformer_block(x, affines, (torch.rand(width), torch.rand(width)), heads, 1e-6)


memory.empty, memory.workspace = empty, torch.empty
torch.manual_seed(0)
torch.set_num_threads(3)
for isa in library.usable_isas():
    os.environ["SEGCLI_CPU_ISA"] = isa
    library.load_library.cache_clear()
    conv.library.cache_clear()
    for layer in LAYERS:
        run_layer(*layer)
    if conv.has_transformer():
        for block in ((1, 1, 32, 32, 8), (2, 35, 96, 64, 2), (1, 200, 32, 160, 1)):
            run_block(*block)
    print(conv.library())
