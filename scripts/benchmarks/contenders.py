"""The ways to run a step. Each lives in a process of its own, so that their memory does not mix."""

import ctypes
import gc
import multiprocessing
import os
import re
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scripts.benchmarks.stock import Features, stock_model
from segcli import models, ops
from segcli.backends import conv, memory
from segcli.config.model import DEFAULT_PATCH
from segcli.models.base import SegNet

CLASSES = 11
OURS = "segcli"
TORCH = ("eager NCHW", "eager channels-last", "compiled NCHW", "compiled channels-last")
ONNX = "onnxruntime"
# What GNU OpenMP takes when nothing is set. Importing segcli shortens it.
STOCK_WAITING = {"GOMP_SPINCOUNT": "300000"}


class Case(NamedTuple):
    model: str
    training: bool
    batch: int
    height: int
    width: int

    def __str__(self) -> str:
        kind = "step" if self.training else "features" if self.model == "dinov2" else "inference"
        return f"`{self.model}` {kind}, {self.height}×{self.width}, batch {self.batch}"

    def suits(self, contender: str) -> bool:
        """An export cannot train, and does not give the features."""
        return contender != ONNX or not (self.training or self.model == "dinov2")


def build_model(case: Case) -> SegNet:
    torch.manual_seed(0)
    # Large values keep the untrained maps clear of the tolerance for ties, which the baselines lack.
    model = models.build(case.model, CLASSES, mean=[128.0] * 3, std=[0.1] * 3, pretrained=False)
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # An untrained transformer's blocks add next to nothing, right or wrong.
            nn.init.ones_(parameter)
    return model.train(case.training)


def _onnx_runner(model: SegNet, case: Case) -> Callable[[Tensor], Any]:
    """segcli's own export at a fixed size, which onnxruntime runs faster than torch's default graph."""
    from segcli import onnx_file
    from segcli.export import onnx_ops, tracing

    with tracing.tracing():
        traced = tracing.trace(model, model.in_channels, (case.height, case.width))
        program = torch.onnx.export(
            traced,
            opset_version=onnx_ops.OPSET,
            custom_translation_table=onnx_ops.translations(),
            verbose=False,
        )
    assert program is not None
    session = onnx_file.open_session(program.model_proto.SerializeToString())
    return lambda image: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: image.numpy()})[0])


def _prepare(case: Case, contender: str) -> tuple[nn.Module, Callable[[], Tensor]]:
    """The model and its step, which returns the loss or the logits."""
    ours = build_model(case)
    image = torch.rand(case.batch, 3, case.height, case.width) * 255
    target = torch.randint(CLASSES, (case.batch, case.height, case.width))
    target = target[:, :: ours.geometry.stride, :: ours.geometry.stride].contiguous()
    model: nn.Module = Features(ours).eval() if case.model == "dinov2" and not case.training else ours
    inputs = [image]
    if case.model == "dinov2" and case.training:  # Its encoder is frozen, and the features are cached.
        cells = (side // DEFAULT_PATCH for side in (case.height, case.width))
        layout = torch.contiguous_format if contender.endswith("NCHW") else torch.channels_last
        features = torch.randn(case.batch, Features(ours).encoder.out_channels, *cells)
        inputs.append(features.contiguous(memory_format=layout))
    loss: Callable[..., Any] = ops.cross_entropy
    if contender == OURS and conv.library() is None:
        raise SystemExit("The C++ kernels are needed for this benchmark.")
    if contender == OURS:
        ours.prefer_16_bits()
    if contender in TORCH:
        layout = torch.contiguous_format if contender.endswith("NCHW") else torch.channels_last
        model, loss = stock_model(model, layout).train(case.training), F.cross_entropy
    network = _onnx_runner(ours, case) if contender == ONNX else model
    if contender == OURS and len(inputs) > 1:
        network = lambda *given: ours.outputs(*given).logits  # noqa: E731

    def forward() -> Tensor:
        return loss(network(*inputs), target) if case.training else network(*inputs)

    if contender.startswith("compiled"):
        # Freezing folds batch norm and packs the weights once.
        options: dict[str, Any] = {"freezing": not case.training, "fallback_random": True}
        forward = torch.compile(forward, dynamic=False, options=options)

    parameters = list(model.parameters())

    def step() -> Tensor:
        for parameter in parameters:  # as an optimiser does it, without walking the modules
            parameter.grad = None
        torch.default_generator.manual_seed(0)  # All drop the same channels.
        with nullcontext() if case.training else torch.no_grad():
            result = forward()
        if case.training:
            result.backward()
        return result.detach()

    return model, step


def _evidence(model: nn.Module, result: Tensor) -> list[float]:
    """What all contenders must agree on: the size of each filter's gradient, or a sample of the logits."""
    if result.dim():
        return result.flatten()[::997].tolist()
    sizes = (float(p.grad.norm()) for p in model.parameters() if p.grad is not None and p.dim() == 4)
    return sorted(filter(None, sizes))  # untrained residual branches get none


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def _go_idle(model: nn.Module) -> int:
    """Gives back the gradients and all kept buffers, and restarts the kernel's peak counter."""
    model.zero_grad()
    gc.collect()
    memory.release()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")


def _serve(case: Case, contender: str, pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    if os.environ.get("SEGCLI_CPU_ISA") == "avx2":  # as on a processor that has nothing newer
        newer = re.compile("avx512|amx|vnni")
        found = {name: has for name, has in torch.cpu.get_capabilities().items() if not newer.search(name)}
        mock.patch.object(torch.cpu, "get_capabilities", return_value=found).start()
    model, step = _prepare(case, contender)
    evidence = _evidence(model, step())
    idle = _go_idle(model)
    pipe.send(evidence)
    while duration := pipe.recv():
        seconds: list[float] = []
        while sum(seconds) < duration:
            start = time.perf_counter()
            step()
            seconds.append(time.perf_counter() - start)
        pipe.send((seconds, _status_bytes("VmHWM") - idle))


class Worker:
    """A fresh process that takes one step to warm up, and then steps on request."""

    def __init__(self, case: Case, contender: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(case, contender, theirs))
        with mock.patch.dict(os.environ, {} if contender == OURS else STOCK_WAITING):
            self._process.start()
        theirs.close()
        self.seconds: list[float] = []
        self.peak_bytes = 0

    def evidence(self) -> Tensor:
        return torch.tensor(self._pipe.recv())

    def run(self, duration: float) -> None:
        """Takes steps for at least that many seconds."""
        self._pipe.send(duration)
        seconds, self.peak_bytes = self._pipe.recv()
        self.seconds += seconds

    def stop(self) -> None:
        if self._process.is_alive():
            self._pipe.send(0)
        self._process.join()
