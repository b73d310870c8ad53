"""Checkpoints: one safetensors file with the weights, a JSON description and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from segcli import __version__, models
from segcli.config import Config, from_saved
from segcli.data import DataSpec
from segcli.errors import JobError, UserError
from segcli.files import atomic_write
from segcli.models.base import SegNet

FORMAT = 1
BEST, LAST = "best.safetensors", "last.safetensors"


@dataclass
class Checkpoint:
    config: Config
    spec: DataSpec
    weights: dict[str, Tensor]
    class_weights: list[float] | None = None
    step: int = 0
    scores: dict[str, float | None] = field(default_factory=dict)
    # What resuming needs. Only a run's last checkpoint has these.
    progress: dict[str, Any] | None = None
    training: dict[str, Tensor] = field(default_factory=dict)
    path: Path = field(default_factory=Path)
    format: int = FORMAT
    version: str = __version__

    @cached_property
    def model(self) -> SegNet:
        """The trained model, on the CPU and in evaluation mode."""
        model = build_model(self.config, self.spec, pretrained=False)
        try:
            model.load_state_dict(self.weights)
        except RuntimeError as error:
            cause = str(error).splitlines()[-1].strip()[:200]
            raise UserError(f"{self.path} does not fit the model that it describes: {cause}") from None
        return model.eval()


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
        },
        allow_nan=False,
    )
    metadata = {"segcli": description, "sha256": _checksum(description, tensors)}
    with atomic_write(path) as temporary:
        # Python's own write reports a full disk with its errno; safetensors' does not.
        temporary.write_bytes(safetensors.torch.save(tensors, metadata))


def locate(path: str | PathLike[str]) -> Path:
    """The checkpoint file that a run folder or a file name stands for."""
    file = Path(path).expanduser()
    if file.is_dir():
        if (file / BEST).is_file():
            return file / BEST
        if (file / LAST).is_file():
            raise UserError(f"{file} has no {BEST}, as it stopped before a validation. Use {file / LAST}.")
        raise UserError(
            f"{file} holds no {BEST}. Give the folder that `segcli train` wrote, or a checkpoint."
        )
    if not file.is_file():
        raise UserError(f"{file} does not exist. Give a run folder or a .safetensors checkpoint.")
    return file


def load(path: str | PathLike[str]) -> Checkpoint:
    """Read and verify a checkpoint. This runs no code from the file and fetches nothing."""
    file = locate(path)
    cure = "Use the run's other checkpoint, or copy the file again."
    try:
        with safetensors.safe_open(file, "pt") as reader:
            metadata = reader.metadata() or {}
            if "segcli" not in metadata:
                raise UserError(f"{file} is not a segcli checkpoint. Give a run folder or its {BEST}.")
            # Cloned, so that the tensors outlive the file, which the next save replaces.
            tensors = {name: reader.get_tensor(name).clone() for name in reader.keys()}  # noqa: SIM118
        values = json.loads(metadata["segcli"])
        if values["format"] > FORMAT:
            raise UserError(
                f"{file} has checkpoint format {values['format']}, from segcli {values.get('version')}. "
                f"This is segcli {__version__}, which reads formats up to {FORMAT}: upgrade it."
            )
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error}") from None
    except MemoryError:
        raise JobError(f"There is not enough memory to read {file}.") from None
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise UserError(
            f"{file} is cut short, damaged or not a segcli checkpoint ({error}). {cure}"
        ) from None
    if metadata.get("sha256") != _checksum(metadata["segcli"], tensors):
        raise UserError(f"{file} is damaged: its content does not match its checksum. {cure}")
    try:
        return Checkpoint(
            config=from_saved(values["config"]),
            spec=DataSpec.from_json(values["spec"]),
            weights=subset(tensors, "model."),
            training=subset(tensors, "training."),
            path=file,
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
