"""Writing and running a model's weights alone, as a safetensors file."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from torch import Tensor

from segcli import backends, models
from segcli.checkpoint import Checkpoint
from segcli.data import DataSpec
from segcli.export.tracing import Size
from segcli.export.whole_image import WholeImage

BUILD = "segcli.build"


def write(checkpoint: Checkpoint, path: Path, metadata: Mapping[str, str], size: Size | None) -> None:
    spec = checkpoint.spec
    arguments = asdict(checkpoint.config.model) | {"pretrained": False, "weights": None}
    arguments |= {"num_classes": len(spec.classes), "in_channels": spec.channels, "pixel_max": spec.pixel_max}
    arguments |= {"instances": True} if spec.instances else {}
    weights = {name: tensor.contiguous() for name, tensor in checkpoint.model.state_dict().items()}
    path.write_bytes(
        safetensors.torch.save(weights, {**metadata, "format": "pt", BUILD: json.dumps(arguments)})
    )


class Runner:
    name = "segcli"

    def __init__(self, path: Path) -> None:
        with safetensors.safe_open(path, "pt") as reader:
            metadata = reader.metadata()
        model = models.build(**json.loads(metadata[BUILD]))
        model.load_state_dict(safetensors.torch.load(path.read_bytes()))
        self._model = WholeImage(model.eval(), DataSpec.from_json(json.loads(metadata["segcli.spec"])))

    def run(self, image: Tensor) -> Tensor:
        return self._model(image)

    def probe(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """On the checkpoint's own path the rounding is the same, so no argmax needs sharing."""
        with backends.use("reference"):
            return self._model(image), {}
