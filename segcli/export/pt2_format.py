"""Writing and running `torch.export` archives that need nothing but torch."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from segcli.checkpoint import Checkpoint
from segcli.export.torch_ops import replacements
from segcli.export.tracing import ARGMAX, Size, Substitute, quietly, trace, tracing
from segcli.export.whole_image import WholeImage

METADATA = "metadata.json"


class _Parted(nn.Module):
    """Two outputs, as in ONNX. Among the logits, the object maps would win an argmax."""

    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__()
        self.model, self.classes = model, classes

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.model(image)
        return maps[:, : self.classes], maps[:, self.classes :]


def write(checkpoint: Checkpoint, path: Path, metadata: Mapping[str, str], size: Size | None) -> None:
    archive, spec = io.BytesIO(), checkpoint.spec
    model = WholeImage(checkpoint.model, spec)
    with tracing():
        with Substitute(replacements()):
            program = trace(
                _Parted(model, len(spec.classes)) if spec.instances else model, spec.channels, size
            )
        for number, node in enumerate(filter(_is_argmax, program.graph.nodes)):
            node.name = f"{ARGMAX}{number}"
        program.graph.eliminate_dead_code()
        for node in program.graph.nodes:
            # These hold source paths.
            node.meta.pop("stack_trace", None)
            node.meta.pop("from_node", None)
        program.example_inputs = None
        torch.export.save(program, archive, extra_files={METADATA: json.dumps(dict(metadata))})
    path.write_bytes(archive.getbuffer())


def _is_argmax(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.to.dtype and node.meta["val"].dtype == torch.uint8


class _Probe(fx.Interpreter):
    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.argmaxes: dict[str, Tensor] = {}

    def run_node(self, n: fx.Node) -> Any:
        value = super().run_node(n)
        if n.name.startswith(ARGMAX):
            self.argmaxes[n.name] = value
        return value


class Runner:
    name = "torch"

    def __init__(self, path: Path) -> None:
        with quietly(), path.open("rb") as archive:
            self._module = torch.export.load(archive).module()

    def run(self, image: Tensor) -> Tensor:
        return _joined(self._module(image))

    def probe(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        probe = _Probe(self._module)
        return _joined(probe.run(image)), probe.argmaxes


def _joined(outputs: Tensor | tuple[Tensor, ...]) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else torch.cat(outputs, 1)
