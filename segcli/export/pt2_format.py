"""Writing and running `torch.export` archives that need nothing but torch."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from segcli.checkpoint import Checkpoint
from segcli.export.torch_ops import replacements
from segcli.export.tracing import ARGMAX, Size, Substitute, quietly, trace, tracing
from segcli.export.whole_image import WholeImage

METADATA = "metadata.json"


def write(checkpoint: Checkpoint, path: Path, metadata: Mapping[str, str], size: Size | None) -> None:
    archive = io.BytesIO()
    with tracing():
        with Substitute(replacements()):
            program = trace(WholeImage(checkpoint.model, checkpoint.spec), checkpoint.spec.channels, size)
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
        return self._module(image)

    def probe(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        probe = _Probe(self._module)
        return probe.run(image), probe.argmaxes
