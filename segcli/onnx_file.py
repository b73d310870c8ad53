"""Exported ONNX files: what their metadata holds, and how to run one in place of a model."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from segcli import __version__, machine
from segcli.data import DataSpec, background_of
from segcli.errors import JobError, UserError, first_line
from segcli.files import expand_home
from segcli.objects.flows import Thresholds

if TYPE_CHECKING:
    from segcli.models.base import SegNet

FORMAT = 2
INPUT = "image"
OUTPUTS = LOGITS, MASK = "logits", "mask"
OBJECTS = "objects"  # The second output of a model that tells objects apart.
UNSTATED_WIDTH = 64  # The widest of the models whose exports did not state theirs.


def describe(name: str, spec: DataSpec, model: "SegNet") -> dict[str, str]:
    """An exported file's metadata. The short keys are for programs that know nothing of segcli."""
    values = {
        "classes": spec.classes,
        "colors": spec.colors,
        "segcli.format": FORMAT,
        "segcli.spec": spec.for_export().to_json(),
        "segcli.geometry": asdict(model.geometry),
        "segcli.width": model.cost.width,
        "segcli.windowed": model.feature_stride is not None,
    }
    if model.object_thresholds is not None:
        values["object_thresholds"] = Thresholds(*model.object_thresholds.tolist())._asdict()
        values["background"] = background_of(spec)
    plain = {"segcli.version": __version__, "segcli.model": name}
    return plain | {key: json.dumps(value) for key, value in values.items()}


def runtime() -> Any:
    """The onnxruntime module, which reports its use to its makers unless told otherwise before it loads."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ImportError as error:
        raise JobError(
            f"ONNX files need onnxruntime, which cannot be loaded ({first_line(error)}). "
            "Run `pip install onnxruntime`."
        ) from None
    return onnxruntime


def open_session(source: Path | bytes) -> Any:
    """An onnxruntime session on the CPU, with as many threads as torch would have."""
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    threads = os.environ.get(machine.THREADS_VARIABLE, "")
    options.intra_op_num_threads = int(threads) if threads.isdecimal() else 0  # One for each core.
    options.log_severity_level = 4  # Errors arrive as exceptions too.
    # Threads that spin after a run would slow the work in between.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


class OnnxModel:
    """Takes N×C×H×W pixel values in anything that NumPy reads, and gives NumPy arrays."""

    def __init__(self, path: Path, session: Any, metadata: Mapping[str, str]) -> None:
        self.path, self.name, self._session = path, metadata["segcli.model"], session
        spec = DataSpec.from_json(json.loads(metadata["segcli.spec"]))
        geometry = json.loads(metadata["segcli.geometry"])
        # The graph does its own shrinking, so callers work in the pixels of the image as stored.
        self.spec, self.built_in_scale = replace(spec, scale=1.0), spec.scale
        self.total_stride = round(geometry["total_stride"] / spec.scale)
        self.reach = geometry["reach"] if spec.scale == 1 else math.ceil((geometry["reach"] + 2) / spec.scale)
        self.width = int(metadata.get("segcli.width", UNSTATED_WIDTH))
        self.windowed = metadata.get("segcli.windowed") == "true"
        self.thresholds: dict[str, float] = dict(json.loads(metadata.get("thresholds", "{}")))
        stated = json.loads(metadata.get("object_thresholds", "null"))
        self.object_thresholds = None if stated is None else Thresholds(**stated)
        height, width = session.get_inputs()[0].shape[2:]
        self.size = (height, width) if isinstance(height, int) else None
        self.output = session.get_outputs()[0].name

    def logits(self, image: Any) -> np.ndarray:
        """N×K×H×W, and after them any object maps. In a file that gives a mask, its class gets 1."""
        found, *maps = self._outputs(image)
        if self.output == MASK:
            found = (found[:, None] == np.arange(len(self.spec.classes))[:, None, None]).astype(np.float32)
        return np.concatenate([found, *maps], 1) if maps else found

    def run(self, image: Any) -> np.ndarray:
        """The file's first output as it is."""
        return self._outputs(image)[0]

    def _outputs(self, image: Any) -> list[np.ndarray]:
        if self.size is not None and (len(image), *image.shape[2:]) != (1, *self.size):
            given = "one" if len(image) == 1 else len(image)
            raise UserError(
                f"{self.path} takes one image of height {self.size[0]} and width {self.size[1]}, not "
                f"{given} of height {image.shape[2]} and width {image.shape[3]}. "
                "Export the model without --size, so that it takes any size."
            )
        return self._session.run(None, {INPUT: np.ascontiguousarray(np.asarray(image), np.float32)})


def load(path: str | os.PathLike[str]) -> OnnxModel:
    file = expand_home(path)
    cure = "Write it with `segcli export MODEL`."
    if not file.is_file():
        raise UserError(f"{file} does not exist. {cure}")
    runtime()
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
