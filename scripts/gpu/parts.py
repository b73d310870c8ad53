"""The parts of the check on a GPU. `python -m scripts.gpu.parts NAME` runs one, and raises if it fails.

They take the device as an argument, so that the emulator can run most of them on the CPU.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from segcli import backends, models, ops
from segcli.prediction import Network

from . import timing, workflow
from .on_gpu import SKIPPED
from .parity import (
    DTYPES,
    LAYOUTS,
    Shape,
    assert_matches_reference,
    differences,
    forward_and_backward,
    make_input,
    make_ops,
    upstream_for,
)

PACKED_IMAGES = Path(__file__).parents[2] / "data"
SMALL: Shape = (2, 8, 9, 16)
ODD: Shape = (2, 11, 7, 13)
# The last two have too many channels to stage, and more pixels than a grid has threads.
SHAPES = (SMALL, ODD, (4, 64, 45, 64), (1, 3500, 3, 4), (3, 3, 900, 1001))


def first_use(device: torch.device) -> None:
    """Every part starts with this: after a fallback, it would compare the reference with itself."""
    route = backends.describe()[device.type]
    assert route.path == "native", f"the kernels are not in use: {route.reason}"
    print(route.reason)


def parity(device: torch.device, shapes: Sequence[Shape] = SHAPES) -> None:
    found = list(differences(shapes, device))
    assert not found, "\n".join(found)
    print(f"{len(shapes) * len(DTYPES) * len(LAYOUTS) * len(make_ops(SMALL, device))} cases match")


def large(device: torch.device, image: Shape = (1, 16, 2048, 2048), images: int = 33) -> None:
    """More than 2³¹ elements. The images are alike, so the last must give what the first does."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] < 20 << 30:
        _skip("it needs 20 GiB of free GPU memory")
    target = torch.randint(image[1], image[2:], device=device, dtype=torch.int16).repeat(images, 1, 1)
    cases = {
        "pooling": lambda x: ops.unpool(*ops.max_pool(x, 2), x.shape),
        "avg_pool": lambda x: ops.avg_pool(x, 3),
        "lrn": lambda x: ops.lrn(x, 5, alpha=1.0),
        "loss": lambda x: ops.cross_entropy(x, target, return_map=True)[1],
    }
    for layout in (torch.contiguous_format, torch.channels_last):
        one = make_input(image, torch.bfloat16, "nchw", device)
        x = one.expand(images, -1, -1, -1).contiguous(memory_format=layout).requires_grad_()
        for name, op in cases.items():
            result = op(x)
            (gradient,) = torch.autograd.grad(result, x, result.detach())
            for found in (result, gradient):
                assert found[0].any(), f"{name}, {layout}: all zeros"
                assert torch.equal(found[0], found[-1]), f"{name}, {layout}: the last image differs"
            del result, gradient, found
        del x


def side_stream(device: torch.device) -> None:
    """The input arrives late on a side stream, so a kernel on any other stream would read zeros."""
    runtime = torch.get_device_module(device)
    x, stream = make_input(SMALL, torch.float32, "nchw", device), runtime.Stream()
    for op in make_ops(SMALL, device).values():
        late = torch.zeros_like(x)
        runtime.synchronize()
        with runtime.stream(stream):  # A first call imports, loads and allocates, which outlasts the delay.
            forward_and_backward(op, late)
        runtime.synchronize()
        with runtime.stream(stream):
            if device.type == "cuda":
                torch.cuda._sleep(200_000_000)  # cycles: about a tenth of a second
            found = forward_and_backward(op, late.copy_(x))
        runtime.synchronize()
        assert_matches_reference(op, x, found)


def other_thread(device: torch.device) -> None:
    """Forward and backward each run on a new thread, which has no CUDA context. On every GPU."""
    count = torch.cuda.device_count() if device.type == "cuda" else 0
    for place in [torch.device("cuda", index) for index in range(count)] or [device]:
        x = make_input(SMALL, torch.float32, "channels_last", place).requires_grad_()
        for op in make_ops(SMALL, place).values():
            with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
                result = first.submit(op, x).result()
                (gradient,) = second.submit(torch.autograd.grad, result, x, upstream_for(result)).result()
            assert_matches_reference(op, x, (result.detach(), gradient))
        assert backends.select(x).name.startswith("CUDA"), f"the kernels are not in use on {place}"


def graph_capture(device: torch.device) -> None:
    """A capture fails if anything waits for the GPU, so this also shows that no op does."""
    for layout in ("nchw", "channels_last"):
        for op in make_ops(SMALL, device).values():
            x = make_input(SMALL, torch.float32, layout, device)
            forward_and_backward(op, x)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                found = forward_and_backward(op, x)
            x.neg_()  # the replay must compute from the new values
            graph.replay()
            torch.cuda.synchronize()
            assert_matches_reference(op, x, found)

    x = make_input(SMALL, torch.float32, "nchw", device)
    bad = torch.full((SMALL[0], *SMALL[2:]), SMALL[1], device=device)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = ops.focal_loss(x, bad)
    graph.replay()
    assert loss.isnan(), "a bad label did not make the loss NaN"
    try:
        ops.check_labels()
    except ValueError:
        return
    raise AssertionError("a bad label was not reported")


def compiled(device: torch.device, **options: Any) -> None:
    """Under torch.compile with its own CUDA graphs, which see the first loss of this process."""
    x, layers = make_input(SMALL, torch.float32, "channels_last", device), make_ops(SMALL, device)

    def network(x: torch.Tensor) -> torch.Tensor:
        for name in ("unpool", "lrn", "focal_loss"):
            x = layers[name](x)
        return x

    traced = torch.compile(network, fullgraph=True, **(options or {"mode": "reduce-overhead"}))
    for _ in range(3):  # warm-up, recording and replay
        torch.compiler.cudagraph_mark_step_begin()
        assert_matches_reference(network, x.neg_(), forward_and_backward(traced, x))


@torch.no_grad()
def prediction(device: torch.device) -> None:
    """A model gives the CPU's logits. With TF32 they would differ by about a thousandth."""
    torch.manual_seed(0)
    model, image = models.build("mini", 4, widths=[32, 64]).eval(), torch.rand(1, 3, 64, 64) * 255
    expected = model(image)
    found = Network.from_model(model.to(device), device).run(image.to(device)).cpu()
    # The median, since a near tie may flip an argmax.
    error = float((found - expected).abs().median() / expected.std())
    print(f"The logits differ from the CPU's by {error:.1e} of their spread.")
    assert error < 2e-5, "that is more than float32 explains"


def training(device: torch.device) -> None:
    workflow.train_mini(device.type)


def default_model(device: torch.device) -> None:
    workflow.segment_shapes(device.type)


def touching_objects(device: torch.device) -> None:
    workflow.count_discs(device.type)


def paper_basic(device: torch.device) -> None:
    workflow.converge(device.type, _packed_images())


def same_steps(device: torch.device) -> None:
    workflow.train_as_on_cpu(device.type, _packed_images())


def sanitizer(device: torch.device) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        _skip(f"compute-sanitizer is neither on the PATH nor in {toolkit}")
    # Torch's cache of GPU memory would hide an overrun inside one of its own large blocks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    # This launches none of our kernels, so a failure is the machine's.
    probe = sys.executable, "-c", "import torch; torch.ones(1, device='cuda').sum().item()"
    if subprocess.call([str(program), "--error-exitcode=1", "--report-api-errors=no", *probe]):
        _skip("compute-sanitizer cannot attach even to plain torch here, as in many sandboxes")
    # The first-use check launches every kernel.
    workload = sys.executable, "-P", "-m", "scripts.gpu.parts", "first_use"
    failed = []
    for tool in ("memcheck", "racecheck", "synccheck"):
        options = f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"
        if subprocess.call([str(program), *options, *workload], env=environment):
            failed.append(tool)
    assert not failed, f"compute-sanitizer objects: {', '.join(failed)}"


def benchmarks(device: torch.device) -> None:
    timing.report(device)


def _packed_images() -> Path:
    if not PACKED_IMAGES.is_dir():
        _skip(f"it needs a data set in {PACKED_IMAGES}, as scripts/gpu-pack --data packs it")
    return PACKED_IMAGES


def _skip(reason: str) -> None:
    print(f"Skipped: {reason}.")
    sys.exit(SKIPPED)


def run(name: str, device: torch.device) -> None:
    first_use(device)
    if name != "first_use":
        globals()[name](device)


if __name__ == "__main__":
    run(sys.argv[1], torch.device("cuda", 0))
