"""Changes to a finished ONNX graph. Each spares the runtime a copy of a large map."""

from pathlib import Path

import numpy as np
from onnxscript import ir

from segcli.onnx_file import MASK


def join_slices(model: ir.Model) -> None:
    """Cut rows and columns in one Slice, where torch wrote one for each."""
    graph = model.graph
    for second in list(graph):
        first = _source(second).producer() if _cut_axes(second) == [3] else None
        if first is None or _cut_axes(first) != [2] or len(first.outputs[0].uses()) > 1:
            continue
        pairs = zip(first.inputs[1:4], second.inputs[1:4], strict=True)
        bounds = [ir.node("Concat", pair, {"axis": 0}) for pair in pairs]
        graph.insert_before(second, bounds)
        second.resize_inputs(4)
        for index, value in enumerate([_source(first), *(node.outputs[0] for node in bounds)]):
            second.replace_input_with(index, value)
        graph.remove(first, safe=True)


def end_in_mask(path: Path) -> None:
    """Rewrite the file with class indices in place of its logits."""
    model = ir.load(path, format="protobuf")
    graph, logits = model.graph, model.graph.outputs[0]
    assert logits.shape is not None
    batch, classes, *sides = logits.shape
    kind = ir.DataType.UINT8 if isinstance(classes, int) and classes <= 256 else ir.DataType.INT32

    def add(operator: str, *inputs: ir.Value | None, **attributes: int | ir.Tensor) -> ir.Value:
        graph.append(node := ir.node(operator, inputs, attributes, name=f"{MASK}_{operator}"))
        node.outputs[0].name = node.name
        return node.outputs[0]

    last = logits.producer()
    assert last is not None
    # A last cut to the image's size is quicker on the indices than on the logits.
    cut = last.inputs[1:] if last.op_type == "Slice" else None
    indices = add("ArgMax", _source(last) if cut else logits, axis=1, keepdims=1)
    indices = add("Slice", indices, *cut) if cut else indices
    class_axis = add("Constant", value=ir.Tensor(np.array([1], np.int64)))
    mask = add("Cast", add("Squeeze", indices, class_axis), to=kind.value)
    mask.name, mask.dtype, mask.shape = MASK, kind, ir.Shape([batch, *sides])
    graph.outputs[0] = mask
    if cut:
        graph.remove(last, safe=True)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _source(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _cut_axes(node: ir.Node) -> list[int] | None:
    """The axes of a Slice without steps."""
    if node.op_type != "Slice" or len(node.inputs) < 4:
        return None
    axes, *steps = (value and ir.convenience.get_const_tensor(value) for value in node.inputs[3:])
    if axes is None or any(step is None or (step.numpy() != 1).any() for step in steps):
        return None
    return axes.numpy().tolist()
