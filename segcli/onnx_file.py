"""Exported ONNX files: what their metadata holds, and how to run one in place of a model."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from segcli import __version__, models
from segcli.data import DataSpec
from segcli.errors import UserError
from segcli.files import expand_home
from segcli.models.base import SegNet
from segcli.models.geometry import Geometry

FORMAT = 1
INPUT = "image"
OUTPUTS = LOGITS, MASK = "logits", "mask"


def describe(name: str, spec: DataSpec, model: SegNet) -> dict[str, str]:
    """An exported file's metadata. The short keys are for programs that know nothing of segcli."""
    values = {
        "classes": spec.classes,
        "colors": spec.colors,
        "segcli.format": FORMAT,
        # The guesses may quote the names of the user's files, and exported files get passed on.
        "segcli.spec": replace(spec, guesses=()).to_json(),
        "segcli.geometry": asdict(model.geometry),
        "segcli.width": model.cost.width,
    }
    plain = {"segcli.version": __version__, "segcli.model": name}
    return plain | {key: json.dumps(value) for key, value in values.items()}


def runtime() -> Any:
    """The onnxruntime module, which reports its use to its makers unless told otherwise before it loads."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(source: Path | bytes) -> Any:
    """An onnxruntime session on the CPU, with as many threads as torch has."""
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 4  # Errors arrive as exceptions too.
    # Threads that spin after a run would slow the torch code in between.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


class OnnxModel(nn.Module):
    """Maps N×C×H×W pixel values to N×K×H×W logits, as `FullSize(model)` does.

    A file that gives only a mask has no logits. Its class then gets 1, and the others 0.
    """

    def __init__(self, path: Path, session: Any, metadata: Mapping[str, str]) -> None:
        super().__init__()
        self.path, self.name, self._session = path, metadata["segcli.model"], session
        spec = DataSpec.from_json(json.loads(metadata["segcli.spec"]))
        geometry = Geometry(**json.loads(metadata["segcli.geometry"]))
        # The graph does its own shrinking, so callers work in the pixels of the image as stored.
        self.spec, self.built_in_scale = replace(spec, scale=1.0), spec.scale
        self.geometry = replace(
            geometry,
            total_stride=round(geometry.total_stride / spec.scale),
            reach=geometry.reach if spec.scale == 1 else math.ceil((geometry.reach + 2) / spec.scale),
        )
        # Files from before this entry only name their model, so its default widths stand in.
        self.width = int(
            metadata.get("segcli.width") or models.build(self.name, 2, pretrained=False).cost.width
        )
        height, width = session.get_inputs()[0].shape[2:]
        self.size = (height, width) if isinstance(height, int) else None
        self.output = session.get_outputs()[0].name

    def forward(self, image: Tensor) -> Tensor:
        found = self.run(image)
        if self.output != MASK:
            return found
        return torch.zeros(len(image), len(self.spec.classes), *image.shape[2:]).scatter_(
            1, found[:, None].long(), 1
        )

    def run(self, image: Tensor) -> Tensor:
        """The file's output as it is."""
        if self.size is not None and (len(image), *image.shape[2:]) != (1, *self.size):
            given = "one" if len(image) == 1 else len(image)
            raise UserError(
                f"{self.path} takes one image of height {self.size[0]} and width {self.size[1]}, not "
                f"{given} of height {image.shape[2]} and width {image.shape[3]}. "
                "Export the model without --size, so that it takes any size."
            )
        return torch.from_numpy(self._session.run([self.output], {INPUT: image.float().numpy(force=True)})[0])


def load(path: str | os.PathLike[str]) -> OnnxModel:
    file = expand_home(path)
    cure = "Write it with `segcli export MODEL`."
    if not file.is_file():
        raise UserError(f"{file} does not exist. {cure}")
    try:
        session = open_session(file)
    except Exception as error:  # onnxruntime's exceptions share no base class
        cause = str(error).strip().rpartition(" failed:")[2][:200]
        raise UserError(f"{file} is cut short, damaged or not an ONNX file ({cause}). {cure}") from None
    metadata = session.get_modelmeta().custom_metadata_map
    if "segcli.format" not in metadata:
        raise UserError(f"{file} lacks segcli's metadata, so its classes are unknown. {cure}")
    try:
        if int(metadata["segcli.format"]) <= FORMAT:
            return OnnxModel(file, session, metadata)
    except (ValueError, KeyError, TypeError, IndexError) as error:
        raise UserError(f"{file} has damaged metadata ({error!r}). {cure}") from None
    raise UserError(
        f"{file} comes from segcli {metadata.get('segcli.version')}, "
        f"and segcli {__version__} cannot read its metadata: upgrade it."
    )
