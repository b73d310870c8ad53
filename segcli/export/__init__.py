"""Writes a checkpoint's model for use elsewhere, and keeps the file only if it gives the same answers."""

import importlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from segcli import console, onnx_file
from segcli.checkpoint import Checkpoint
from segcli.errors import JobError, UserError, first_line
from segcli.export import destination, samples
from segcli.export.comparison import Comparison, Mismatch, compare, equal_pixels, require_same_classes
from segcli.export.timing import median_seconds
from segcli.export.tracing import Size
from segcli.files import atomic_write
from segcli.onnx_file import LOGITS, MASK, OUTPUTS

if TYPE_CHECKING:
    from segcli.export.int8 import Report

__all__ = ["Exported", "export"]

# Each has `write` and a `Runner`. They load on demand, as the ONNX packages take seconds to import.
_MODULES = {"onnx": "onnx_format", "pt2": "pt2_format", "safetensors": "weights_format"}
LOW_AGREEMENT = 0.99


@dataclass(frozen=True)
class Exported:
    path: Path
    format: str
    output: str
    runtime: str
    samples: samples.Samples
    comparison: Comparison
    seconds: float  # for the first sample
    int8: "Report | None"
    warnings: list[str]

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "format": self.format,
            "output": self.output,
            "precision": "int8" if self.int8 else "float32",
            "bytes": self.path.stat().st_size,
            "milliseconds": self.seconds * 1000,
            "timed_shape": list(self.samples.images[0].shape),
            "runtime": self.runtime,
            "threads": torch.get_num_threads(),
            "agreement": self.comparison.equal_pixels,
            "checked_on": self.samples.kind,
            "int8": self.int8 and self.int8.to_json(),
            "warnings": self.warnings,
        }


def export(
    checkpoint: Checkpoint,
    out: Path | None = None,
    format: str | None = None,
    size: Size | None = None,
    *,
    output: str = LOGITS,
    int8: bool = False,
    data: Path | None = None,
) -> Exported:
    """With `size`, the file takes one image of that height and width; otherwise any batch of any size."""
    path, format = destination.resolve(
        checkpoint.path, out, format, "-int8" * int8 + "-mask" * (output == MASK)
    )
    _check_options(format, size, output, int8)
    if data is not None:
        checkpoint = samples.with_data_at(checkpoint, data)
    splits = samples.for_int8(checkpoint) if int8 else None
    metadata = onnx_file.describe(checkpoint.config.model.name, checkpoint.listed_spec, checkpoint.model)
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
        with _checking(checkpoint, path, format, "Try another --format, or the run's other checkpoint."):
            runner = module.Runner(temporary)
            comparison = compare(checkpoint, runner, chosen)
            if output == MASK:
                _end_in_mask(temporary, chosen)
                runner = onnx_file.load(temporary)
        report = None
        if splits is None:
            (seconds,) = median_seconds([runner.run], chosen.images[0])
        else:
            with _checking(checkpoint, path, "int8", "Export it without --int8."):
                seconds, report = _quantise(temporary, splits, size, chosen)
                share = equal_pixels(checkpoint, onnx_file.load(temporary).logits, chosen.images)
            comparison = replace(comparison, equal_pixels=share)
        destination.require_replaceable(path, format)  # One may have arrived since.
    warnings = report.warnings(seconds) if report else list(_doubts(checkpoint, format, comparison))
    return Exported(path, format, output, module.Runner.name, chosen, comparison, seconds, report, warnings)


def _doubts(checkpoint: Checkpoint, format: str, comparison: Comparison) -> Iterator[str]:
    if checkpoint.spec.scale != 1 and format == "safetensors":
        yield (
            f"This model was trained with data.scale={checkpoint.spec.scale:g}, which weights alone cannot "
            "apply. Resize each image by that factor before you pass it in."
        )
    if comparison.equal_pixels < LOW_AGREEMENT:
        yield (
            "The file computes the same model, but rounding decides near-ties differently in each runtime. "
            "Training with model.encoder_addition=true makes a model less sensitive to them."
        )


def _check_options(format: str, size: Size | None, output: str, int8: bool) -> None:
    if size is not None and (
        np.shape(size) != (2,) or not all(isinstance(side, int) and side > 0 for side in size)
    ):
        raise UserError(f"The size is {size}. Give a height and a width in pixels, such as (360, 480).")
    if size is not None and format == "safetensors":
        raise UserError("Weights have no image size. Leave out --size, or use --format onnx or pt2.")
    if output not in OUTPUTS:
        raise UserError(f"There is no output {output}. Choose from {', '.join(OUTPUTS)}.")
    if format != "onnx" and (int8 or output == MASK):
        option = "--int8" if int8 else "--output mask"
        raise UserError(f"{option} is for ONNX files, not {format}. Leave it out, or use --format onnx.")


@contextmanager
def _checking(checkpoint: Checkpoint, path: Path, kind: str, cure: str) -> Iterator[None]:
    try:
        yield
    except OSError:  # such as a full disk, which `atomic_write` reports
        raise
    except Exception as error:  # the runtimes' exceptions share no base class
        cause = str(error) if isinstance(error, Mismatch) else f"it does not run ({_root_cause(error)})"
        raise JobError(
            f"The {kind} export of {checkpoint.path} failed its check: {cause}. "
            f"Nothing was written to {path}. {cure}"
        ) from error


def _end_in_mask(path: Path, chosen: samples.Samples) -> None:
    from segcli.export.onnx_edits import end_in_mask

    with_logits = onnx_file.load(path)
    end_in_mask(path)
    require_same_classes(onnx_file.load(path).run, with_logits.run, chosen)


def _quantise(
    path: Path, splits: samples.Int8Splits, size: Size | None, chosen: samples.Samples
) -> tuple[float, "Report"]:
    """Turns the float file into an int8 one. Gives its seconds for an image, and how the two compare."""
    from segcli.export import int8

    in_float, float_bytes = onnx_file.load(path), path.stat().st_size
    console.note("Calibrating int8 on the training images")
    int8.quantise(path, lambda: samples.for_calibration(splits.calibration, size))
    in_int8 = onnx_file.load(path)
    float_seconds, seconds = median_seconds([in_float.run, in_int8.run], chosen.images[0])
    agreement, scores = int8.compare(in_float, in_int8, splits)
    return seconds, int8.Report(splits.name, agreement, scores, float_seconds, float_bytes)


def _root_cause(error: Exception) -> str:
    # The ONNX exporter wraps the cause in a page of advice for its own developers.
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    return first_line(error, 300)
