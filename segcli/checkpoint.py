"""Checkpoints: one safetensors file with the weights, a JSON description and a checksum."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from segcli import __version__, console, models
from segcli.config import Config, from_saved
from segcli.data import IMAGE_SUFFIXES, DataSpec, with_list
from segcli.errors import JobError, UserError
from segcli.files import atomic_write, expand_home, sync_folder
from segcli.migration import FORMAT, migrate
from segcli.models.base import SegNet

BEST, LAST = "best.safetensors", "last.safetensors"
_DAMAGE_CURE = "Use the run's other checkpoint, or copy the file again."


@dataclass
class Checkpoint:
    config: Config
    spec: DataSpec
    weights: dict[str, Tensor]
    class_weights: list[float] | None = None
    step: int = 0
    scores: dict[str, float | None] = field(default_factory=dict)
    # By class name, for the record: `segcli tune` has built each into the class's bias.
    thresholds: dict[str, float] = field(default_factory=dict)
    temperature: float = 1.0  # for the record too: the classifiers' weights have been divided by it
    # What resuming needs. Only a run's last checkpoint has these.
    progress: dict[str, Any] | None = None
    training: dict[str, Tensor] = field(default_factory=dict)
    path: Path = field(default_factory=Path)
    format: int = FORMAT
    version: str = __version__

    @cached_property
    def listed_spec(self) -> DataSpec:
        """`spec`, with the list and `learnt` also for a run of format 1, if its data is as it was."""
        return with_list(self.spec, self.config.data)

    @cached_property
    def model(self) -> SegNet:
        """The trained model, on the CPU and in evaluation mode."""
        model = build_model(self.config, self.spec, pretrained=False)
        try:
            load_weights(model, self.weights)
        except ValueError as error:
            raise UserError(f"{self.path} does not fit the model that it describes: {error}") from None
        return model.eval()


def load_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(str(error).splitlines()[-1].strip()[:200]) from None


def build_model(config: Config, spec: DataSpec, *, pretrained: bool) -> SegNet:
    """The model for this data. With `pretrained` false, nothing is fetched, whatever the config says."""
    options = asdict(config.model)
    if not pretrained:
        options |= {"pretrained": False, "weights": None}
    return models.build(
        num_classes=len(spec.classes),
        in_channels=spec.channels,
        mean=spec.mean,
        std=spec.std,
        pixel_max=spec.pixel_max,
        instances=spec.instances,
        **options,
    )


def save(checkpoint: Checkpoint, path: Path) -> None:
    groups = {"model": checkpoint.weights, "training": checkpoint.training}
    tensors = {
        f"{group}.{name}": tensor.detach().cpu().contiguous()
        for group, members in groups.items()
        for name, tensor in members.items()
    }
    description = json.dumps(
        {
            "format": FORMAT,
            "version": __version__,
            "config": asdict(checkpoint.config),
            "spec": checkpoint.spec.to_json(),
            "class_weights": checkpoint.class_weights,
            "resample_target": f"1/{checkpoint.config.model.output_stride}",
            "step": checkpoint.step,
            "scores": checkpoint.scores,
            "progress": checkpoint.progress,
            "temperature": checkpoint.temperature,
            **({"thresholds": checkpoint.thresholds} if checkpoint.thresholds else {}),
        },
        allow_nan=False,
    )
    metadata = {"segcli": description, "sha256": _checksum(description, tensors)}
    with atomic_write(path) as temporary:
        # Python's own write reports a full disk with its errno; safetensors' does not.
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))
    sync_folder(path.parent)


def locate(path: str | PathLike[str]) -> Path:
    """The checkpoint file that a run folder or a file name stands for."""
    file = expand_home(path)
    if os.path.isdir(file):  # noqa: PTH112 (Path's own test raises where a parent is unreadable)
        return _best_in(file)
    if not os.path.isfile(file):  # noqa: PTH113
        raise UserError(f"{file} does not exist. Give a run folder or a .safetensors checkpoint.")
    if file.suffix.lower() in (".onnx", ".pt2", ".pt", ".pth", *IMAGE_SUFFIXES):
        raise UserError(f"{file} is not a segcli checkpoint. Give a run folder or its {BEST}.")
    return file


def _best_in(run: Path) -> Path:
    try:
        if (run / BEST).is_file():
            return run / BEST
        if (run / LAST).is_file():
            console.warn(f"{run} has no {BEST}, which its first validation writes. Using {LAST}.")
            return run / LAST
    except OSError as error:
        raise UserError(f"Cannot read {run}: {error.strerror}.") from None
    raise UserError(f"{run} holds no {BEST}. Give the folder that `segcli train` wrote, or a checkpoint.")


def _read(file: Path, cure: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The description and the tensors of a whole file in a format that we know."""
    try:
        file.open("rb").close()  # safetensors calls every file that it cannot open missing
        with safetensors.safe_open(file, "pt") as reader:
            metadata = reader.metadata() or {}
            if "segcli" not in metadata:
                raise UserError(f"{file} is not a segcli checkpoint. Give a run folder or its {BEST}.")
            # Cloned, so that the tensors outlive the file, which the next save replaces.
            tensors = {name: reader.get_tensor(name).clone() for name in reader.keys()}  # noqa: SIM118
        values = json.loads(metadata["segcli"])
        whole = metadata.get("sha256") == _checksum(metadata["segcli"], tensors)
        # A later release may sum differently; a newer format from this very release is damage.
        if values["format"] > FORMAT and (whole or values["version"] != __version__):
            raise UserError(
                f"{file} has checkpoint format {values['format']}, from segcli {values['version']}. "
                f"This is segcli {__version__}, which reads formats up to {FORMAT}: upgrade it."
            )
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror or error}.") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise JobError(f"There is not enough memory to read {file}.") from None
        cause = str(error)[:200]
        raise UserError(
            f"{file} is cut short, damaged or not a segcli checkpoint ({cause}). {cure}"
        ) from None
    if not whole:
        raise UserError(f"{file} is damaged: its content does not match its checksum. {cure}")
    return values, tensors


def load(path: str | PathLike[str], *, cure: str = _DAMAGE_CURE) -> Checkpoint:
    """Read and verify a checkpoint. This runs no code from the file and fetches nothing."""
    file = locate(path)
    values, tensors = _read(file, cure)
    try:
        values = migrate(values)
        return Checkpoint(
            config=from_saved(values["config"]),
            spec=DataSpec.from_json(values["spec"]),
            weights=subset(tensors, "model."),
            training=subset(tensors, "training."),
            path=file,
            thresholds=dict(values.get("thresholds", {})),
            temperature=float(values.get("temperature", 1)),
            **{
                key: values[key]
                for key in ("class_weights", "step", "scores", "progress", "format", "version")
            },
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} has a description that segcli {__version__} cannot use: {error}") from None


def subset(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _checksum(description: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}:{str(tensor.dtype).removeprefix('torch.')}:{list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
