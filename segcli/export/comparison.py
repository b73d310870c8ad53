"""Whether a written file computes what the model does.

Where a pooling window holds nearly equal values, rounding decides the argmax, and another argmax gives
quite different logits. A loose limit would let real faults through. So the model runs with the file's
argmaxes, each of which must name a maximum, and then every logit must match.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from segcli import backends
from segcli.checkpoint import Checkpoint
from segcli.export.samples import Samples
from segcli.export.tracing import ARGMAX, Substitute
from segcli.export.whole_image import WholeImage
from segcli.models.block import TIE_TOLERANCE
from segcli.prediction import Options
from segcli.prediction.arrays import Array, argmax, like
from segcli.prediction.predictor import from_checkpoint

# As a share of a map's largest value. Rounding stays a hundred times below it.
LIMIT = 1e-3

Run = Callable[[Tensor], Array]


class Runner(Protocol):
    """A written file, opened in its runtime."""

    name: str

    def run(self, image: Tensor) -> Tensor:
        """The logits."""

    def probe(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and the argmaxes that led to them, by their names in the graph."""


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Comparison:
    logit_error: float  # the largest difference with the argmaxes shared, as a share of the largest logit
    equal_pixels: float  # the share of pixels whose class is the one that `predict` gives


def compare(checkpoint: Checkpoint, runner: Runner, samples: Samples) -> Comparison:
    """Raises Mismatch unless the file gives the model's logits for all the samples."""
    whole = WholeImage(checkpoint.model, checkpoint.spec)
    error = max(logit_error(whole, runner, batch) for batch in samples.batches)
    return Comparison(error, equal_pixels(checkpoint, runner.run, samples.images))


@torch.no_grad()
def equal_pixels(checkpoint: Checkpoint, run: Run, images: Sequence[Tensor]) -> float:
    """The share of pixels to which `run` gives the class that `predict` gives."""
    predict, spec = from_checkpoint(checkpoint, "cpu", Options()).mask, checkpoint.spec
    stored = torch.uint8 if spec.eight_bit else torch.float32
    equal = [
        argmax(like(run(image)[0, : len(spec.classes)], image)) == predict(image[0].to(stored))
        for image in images
    ]
    return sum(int(same.sum()) for same in equal) / sum(same.numel() for same in equal)


def require_same_classes(masks: Run, logits: Run, samples: Samples) -> None:
    """Raises Mismatch unless each index in the masks names a largest logit."""
    for batch in samples.batches:
        found, expected = like(masks(batch), batch), like(logits(batch), batch)
        if found.shape != expected[:, 0].shape:
            raise Mismatch(f"its mask has shape {tuple(found.shape)}, not {tuple(expected[:, 0].shape)}")
        if (
            _share(expected.amax(1, keepdim=True) - expected.gather(1, found[:, None].long()), expected)
            > LIMIT
        ):
            raise Mismatch("its mask does not hold the classes with the largest logits")


@torch.no_grad()
def logit_error(model: nn.Module, runner: Runner, batch: Tensor) -> float:
    """The difference between the file's logits and the model's. Raises Mismatch if it is not rounding."""
    found, argmaxes = runner.probe(batch)
    with backends.use("reference"), _sharing(argmaxes):
        expected = model(batch)
    if not expected.isfinite().all():
        raise Mismatch("the checkpoint itself gives logits that are not finite")
    if found.shape != expected.shape:
        raise Mismatch(f"its logits have shape {tuple(found.shape)}, not {tuple(expected.shape)}")
    error = _share(found - expected, expected)
    if not error <= LIMIT:
        raise Mismatch(f"its logits differ by {error:.2g} of their range, and the limit is {LIMIT:g}")
    return error


def _sharing(argmaxes: Mapping[str, Tensor]) -> Substitute:
    """Makes the model's poolings give these argmaxes, once each is shown to name a maximum."""
    ops, numbers = torch.ops.segcli, itertools.count()

    def max_pool(x: Tensor, *options: Any, **named: Any) -> tuple[Tensor, Tensor]:
        y, own = ops.max_pool.default(x, *options, **named)
        number = next(numbers)
        # A file leaves out the argmaxes that its decoder does not use.
        shared = argmaxes.get(f"{ARGMAX}{number}", own).to(torch.uint8)
        if shared.shape != own.shape:
            raise Mismatch(f"pooling {number + 1} gives shape {tuple(shared.shape)}, not {tuple(own.shape)}")
        shortfall = y - ops.gather(x, shared, *options[:3]) - TIE_TOLERANCE
        if _share(shortfall.clamp(min=0), x) > LIMIT:
            raise Mismatch(f"pooling {number + 1} picks cells that do not hold the maximum")
        return y, shared

    return Substitute({ops.max_pool.default: max_pool})


def _share(difference: Tensor, values: Tensor) -> float:
    return float(difference.abs().max() / values.abs().max().clamp(min=torch.finfo(values.dtype).tiny))
