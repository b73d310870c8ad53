"""ONNX files in onnxruntime and OpenVINO, on as many threads as torch has."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from segcli import onnx_file

Run = Callable[[np.ndarray], np.ndarray]


def in_onnxruntime(path: Path) -> Run:
    session = onnx_file.open_session(path)
    return lambda image: session.run(None, {onnx_file.INPUT: image})[0]


def in_openvino(path: Path) -> Run:
    # Importing openvino reports to its makers, unless this package is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda image: compiled(image)[0]


RUNTIMES = {"onnxruntime": in_onnxruntime, "OpenVINO": in_openvino}
