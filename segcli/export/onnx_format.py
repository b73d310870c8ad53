"""Writing and running ONNX files."""

from collections.abc import Mapping
from pathlib import Path

import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor

from segcli import __version__, onnx_file
from segcli.checkpoint import Checkpoint
from segcli.export.onnx_edits import join_slices, part_outputs
from segcli.export.onnx_ops import OPSET, enlarge, traced_translations, translations
from segcli.export.tracing import ARGMAX, Size, trace, tracing
from segcli.export.whole_image import WholeImage
from segcli.onnx_file import INPUT, LOGITS

# The version that came with opset 18. Older runtimes refuse a newer one, though nothing here needs it.
IR_VERSION = 8


def write(checkpoint: Checkpoint, path: Path, metadata: Mapping[str, str], size: Size | None) -> None:
    with tracing():
        try:
            model = _translated(checkpoint, size, decompose=False)
        except torch.onnx.OnnxExporterError:  # Some other timm encoder has an op that needs it.
            model = _translated(checkpoint, size, decompose=True)
        optimizer.optimize(model, num_iterations=1)
    join_slices(model)
    _forget_origins(model.graph)
    batch, *sides = ("batch", "height", "width") if size is None else (1, *size)
    model.graph.inputs[0].shape = ir.Shape([batch, checkpoint.spec.channels, *sides])
    model.graph.outputs[0].shape = ir.Shape([batch, len(checkpoint.spec.classes), *sides])
    if checkpoint.spec.instances:
        part_outputs(model, len(checkpoint.spec.classes))
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "segcli", __version__
    model.metadata_props.update(metadata)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _translated(checkpoint: Checkpoint, size: Size | None, decompose: bool) -> ir.Model:
    """Decomposing torch's ops into simpler ones traces the model twice more."""
    program = trace(WholeImage(checkpoint.model, checkpoint.spec, enlarge), checkpoint.spec.channels, size)
    if not decompose:
        vars(program)["run_decompositions"] = lambda *_: program
    translated = torch.onnx.export(
        program,
        input_names=[INPUT],
        output_names=[LOGITS],
        opset_version=OPSET,
        custom_translation_table=translations() | ({} if decompose else traced_translations()),
        optimize=False,
        verbose=False,
    )
    assert translated is not None
    return translated.model


def _forget_origins(graph: ir.Graph) -> None:
    """Drop the exporter's notes, which hold source paths, and its formulas for the maps' sizes."""
    graph.metadata_props.clear()
    for value in (*graph.inputs, *graph.initializers.values()):
        value.metadata_props.clear()
    for node in graph:
        node.metadata_props.clear()
        for value in node.outputs:
            value.metadata_props.clear()
            if value not in graph.outputs:
                value.shape = value.type = None


class Runner:
    name = "onnxruntime"

    def __init__(self, path: Path) -> None:
        self._model = onnx_file.load(path)
        content = path.read_bytes()
        nodes = onnx.load_from_string(content).graph.node
        self._names = [name for node in nodes for name in node.output if name.startswith(ARGMAX)]
        # Protobuf merges messages that follow each other, so the weights need no second writing.
        probes = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in self._names])
        self._probed = onnx_file.open_session(content + onnx.ModelProto(graph=probes).SerializeToString())

    def run(self, image: Tensor) -> Tensor:
        return torch.from_numpy(self._model.logits(image))

    def probe(self, image: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        found = list(map(torch.from_numpy, self._probed.run(None, {INPUT: image.numpy()})))
        own = len(found) - len(self._names)
        return torch.cat(found[:own], 1), dict(zip(self._names, found[own:], strict=True))
