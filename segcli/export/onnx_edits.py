"""Changes to a finished ONNX graph. Most spare the runtime a copy of a large map."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnxscript import ir, optimizer

from segcli.export.onnx_ops import END
from segcli.objects import flows
from segcli.onnx_file import LOGITS, MASK, OBJECTS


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


def part_outputs(model: ir.Model, classes: int) -> None:
    """The object maps get an output of their own, so that the argmax of the logits is still the class."""
    graph, joined, channels = model.graph, model.graph.outputs.pop(), [classes, len(flows.MAPS)]
    assert joined.shape is not None
    sizes = ir.node("Constant", [], {"value": ir.Tensor(np.array(channels))}, name="parts")
    split = ir.node("Split", [joined, *sizes.outputs], {"axis": 1}, num_outputs=2, name="parting")
    graph.extend([sizes, split])
    batch, _, *sides = joined.shape
    joined.name, joined.shape = "joined", None
    for value, name, count in zip(split.outputs, (LOGITS, OBJECTS), channels, strict=True):
        value.name, value.type, value.shape = name, joined.type, ir.Shape([batch, count, *sides])
        graph.outputs.append(value)


def end_in_mask(path: Path) -> None:
    """Rewrite the file with class indices in place of its logits."""
    model = ir.load(path, format="protobuf")
    graph, logits = model.graph, model.graph.outputs[0]
    assert logits.shape is not None
    batch, classes, *sides = logits.shape
    kind = ir.DataType.UINT8 if isinstance(classes, int) and classes <= 256 else ir.DataType.INT32

    def add(operator: str, *inputs: ir.Value | ArrayLike | None, **attributes: Any) -> ir.Value:
        values = [
            each if isinstance(each, ir.Value | None) else add("Constant", value=ir.Tensor(np.array(each)))
            for each in inputs
        ]
        graph.append(node := ir.node(operator, values, attributes, name=f"{MASK}_{len(graph)}"))
        node.outputs[0].name = node.name
        return node.outputs[0]

    # A last cut to the image's size is quicker on the indices than on the logits.
    cut = last if (last := logits.producer()) and last.op_type == "Slice" else None
    whole = _source(cut) if cut else logits
    if (resize := whole.producer()) and (stride := enlargement(resize)):
        indices = _classes_between(add, _source(resize), stride)
    else:
        indices = add("ArgMax", whole, axis=1)
    indices = add("Slice", indices, *cut.inputs[1:]) if cut else indices
    mask = add("Cast", add("Squeeze", indices, [1]), to=kind.value)
    mask.name, mask.dtype, mask.shape = MASK, kind, ir.Shape([batch, *sides])
    graph.outputs[0] = mask
    optimizer.remove_unused_nodes(model)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def enlargement(node: ir.Node) -> int | None:
    """The stride, if the node is that of `onnx_ops.enlarge`."""
    alignment = [node.attributes.get_string(name) for name in ("mode", "coordinate_transformation_mode")]
    if node.op_type != "Resize" or alignment != ["linear", "asymmetric"]:
        return None
    scales = _constant(node.inputs[2])
    return None if scales is None else int(scales[-1])


def _classes_between(add: Callable[..., ir.Value], logits: ir.Value, stride: int) -> ir.Value:
    """The argmax of the enlarged logits, with a matrix product for the far slower Resize.

    Each of a cell's stride² pixels is a fixed mix of the outputs at the cell's four corners.
    """
    padded = add("Pad", logits, [0, 0, 0, 0, 0, 0, 1, 1], mode="edge")
    corners = [
        add(
            "Reshape",
            add("Slice", padded, start, [-1 if at == 0 else END for at in start], [2, 3]),
            [0, 0, 1, -1],
        )
        for start in np.ndindex(2, 2)
    ]
    shares = np.arange(stride, dtype=np.float32) / stride
    along = np.stack([1 - shares, shares], 1)
    mixed = add("MatMul", np.kron(along, along), add("Concat", *corners, axis=2))
    # Not every runtime has DepthToSpace for integers.
    indices = add("Cast", add("ArgMax", mixed, axis=1, keepdims=0), to=ir.DataType.FLOAT.value)
    cells = add("Concat", [0, 0], add("Shape", logits, start=2), axis=0)
    return add("DepthToSpace", add("Reshape", indices, cells), blocksize=stride)


def _source(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _cut_axes(node: ir.Node) -> list[int] | None:
    """The axes of a Slice without steps."""
    if node.op_type != "Slice" or len(node.inputs) < 4:
        return None
    axes, *steps = map(_constant, node.inputs[3:])
    if axes is None or any(step is None or (step != 1).any() for step in steps):
        return None
    return axes.tolist()


def _constant(value: ir.Value | None) -> np.ndarray | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()
