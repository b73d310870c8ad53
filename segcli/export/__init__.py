"""Writes a checkpoint's model for use elsewhere, and keeps the file only if it gives the same answers."""

import importlib
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segcli import console, onnx_file
from segcli.checkpoint import Checkpoint
from segcli.errors import JobError, UserError, first_line
from segcli.export import destination, samples
from segcli.export.comparison import Comparison, Mismatch, compare
from segcli.export.tracing import Size
from segcli.files import atomic_write

__all__ = ["Exported", "export"]

# Each has `write` and a `Runner`. They load on demand, as the ONNX packages take seconds to import.
_MODULES = {"onnx": "onnx_format", "pt2": "pt2_format", "safetensors": "weights_format"}


@dataclass(frozen=True)
class Exported:
    path: Path
    format: str
    runtime: str
    samples: samples.Samples
    comparison: Comparison


def export(
    checkpoint: Checkpoint, out: Path | None = None, format: str | None = None, size: Size | None = None
) -> Exported:
    """With `size`, the file takes one image of that height and width; otherwise any batch of any size."""
    if size is not None and (
        np.shape(size) != (2,) or not all(isinstance(side, int) and side > 0 for side in size)
    ):
        raise UserError(f"The size is {size}. Give a height and a width in pixels, such as (360, 480).")
    path, format = destination.resolve(checkpoint.path, out, format)
    if size is not None and format == "safetensors":
        raise UserError("Weights have no image size. Leave out --size, or use --format onnx or pt2.")
    model = checkpoint.model
    metadata = onnx_file.describe(checkpoint.config.model.name, checkpoint.spec, model)
    if checkpoint.thresholds:
        metadata["thresholds"] = json.dumps(checkpoint.thresholds)
    with atomic_write(path) as temporary:
        console.note(f"Exporting {checkpoint.path} as {format}")
        module = importlib.import_module(f"{__name__}.{_MODULES[format]}")
        try:
            module.write(checkpoint, temporary, metadata, size)
        except RuntimeError as error:  # torch's exporters, on a layer of some other timm encoder
            raise JobError(
                f"torch cannot write {checkpoint.path} as {format} ({_root_cause(error)}). "
                f"Nothing was written to {path}. Try a fixed --size, or another --format."
            ) from error
        chosen = samples.choose(checkpoint, size)
        console.note("Running the file and comparing it with the checkpoint")
        try:
            comparison = compare(model, checkpoint.spec, module.Runner(temporary), chosen)
        except Exception as error:  # the runtimes' exceptions share no base class
            cause = str(error) if isinstance(error, Mismatch) else f"it does not run ({_root_cause(error)})"
            raise JobError(
                f"The {format} export of {checkpoint.path} failed its check: {cause}. "
                f"Nothing was written to {path}. Try another --format, or the run's other checkpoint."
            ) from error
    return Exported(path, format, module.Runner.name, chosen, comparison)


def _root_cause(error: Exception) -> str:
    # The ONNX exporter wraps the cause in a page of advice for its own developers.
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return first_line(error, 300)
