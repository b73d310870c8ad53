"""Static 8-bit quantisation of an ONNX file, and what it costs in accuracy."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import add
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import ir, optimizer
from torch import Tensor

from segcli import console, onnx_file
from segcli.data import IGNORE, Split
from segcli.evaluation.counting import count
from segcli.evaluation.objects import Matching, ObjectScores
from segcli.evaluation.scores import Evaluation, or_null, percent
from segcli.export import samples
from segcli.export.onnx_edits import enlargement
from segcli.export.tracing import quietly
from segcli.prediction import Options
from segcli.prediction.predictor import from_onnx
from segcli.wording import some

SCORED_IMAGES = 200
TOLERATED_LOSS = 0.01  # of IoU, or of the pixels where nothing can be scored
# To either side of zero. Without VNNI, x86 processors saturate on weights that use all 8 bits.
WEIGHT_LEVELS = 64
# These stay in 8 bits where all their maps already are. Converting a map only for them would not pay.
FOLLOWERS = ("Relu", "Clip", "Add", "MaxPool", "Resize", "Slice", "Concat")


def quantise(path: Path, images: Callable[[], Iterable[Tensor]]) -> None:
    """Rewrite the file with 8-bit convolutions, whose ranges are those that the images reach.

    They are read twice, since at a large --size they would not fit in memory together.
    """
    onnx_file.runtime()
    from onnxruntime import quantization

    model = ir.load(path, format="protobuf")
    nodes = _quantised_nodes(model.graph)
    with_bias = [node for node in nodes if node.op_type == "Conv" and len(node.inputs) == 3]
    for conv, means in zip(with_bias, _input_means(model, with_bias, images()), strict=True):
        _round_filters(conv, means)
    optimizer.remove_unused_nodes(model)
    waiting = map(_feed, images())
    with quietly():
        quantization.quantize_static(
            ir.to_proto(model),
            path,
            SimpleNamespace(get_next=lambda: next(waiting, None)),
            nodes_to_quantize=[node.name for node in nodes],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,
        )


def _feed(image: Tensor) -> dict[str, np.ndarray]:
    return {onnx_file.INPUT: image.numpy()}


def _input_means(model: ir.Model, convs: list[Any], images: Iterable[Tensor]) -> list[np.ndarray]:
    """For each convolution, the mean of each channel that it reads."""
    probed, names = ir.to_proto(model), [f"{conv.name}_mean" for conv in convs]
    for conv, name in zip(convs, names, strict=True):
        probed.graph.node.append(onnx.helper.make_node("GlobalAveragePool", [conv.inputs[0].name], [name]))
        probed.graph.output.add(name=name)
    session = onnx_file.open_session(probed.SerializeToString())
    by_image = [session.run(names, _feed(image)) for image in images] if names else []
    return [np.mean(means, 0).ravel() for means in zip(*by_image, strict=True)]


def _round_filters(conv: Any, means: np.ndarray) -> None:
    """Rounds them as the quantiser will, and takes the error's mean effect out of the bias.

    Maps after a ReLU are far from zero on average, so that effect is most of what rounding costs.
    """
    filters, bias = (value.const_value.numpy() for value in conv.inputs[1:])
    step = np.abs(filters).max((1, 2, 3), keepdims=True).clip(min=1e-30) / WEIGHT_LEVELS
    rounded = np.round(filters / step) * step
    read = means.reshape(-1, filters.shape[1])  # a row for each group
    shift = ((rounded - filters).sum((2, 3)) * read.repeat(len(filters) // len(read), 0)).sum(1)
    for index, array in enumerate((rounded, bias - shift), start=1):
        value = ir.Value(name=f"{conv.name}_{index}", const_value=ir.Tensor(array))
        conv.graph.register_initializer(value)
        conv.replace_input_with(index, value)


def _quantised_nodes(graph: ir.Graph) -> list[ir.Node]:
    """The last enlargement stays in float, since 8 bits would be coarser there, and no faster."""
    nodes, maps = [], set[ir.Value | None]()
    for node in graph:
        data = node.inputs if node.op_type in ("Add", "Concat") else node.inputs[:1]
        follows = node.op_type in FOLLOWERS and maps.issuperset(data) and not enlargement(node)
        if follows or (node.op_type == "Conv" and not _quicker_in_float(node, graph.inputs[0])):
            nodes.append(node)
            maps.update(node.outputs)
    return nodes


def _quicker_in_float(conv: Any, image: Any) -> bool:
    """True for a convolution of the image's few channels, unless its result is pooled next."""
    channels = conv.inputs[1].shape[1] * conv.attributes.get_int("group", 1)
    readers = [reader for node in conv.successors() for reader in (node, *node.successors())]
    return channels == image.shape[1] and all(reader.op_type != "MaxPool" for reader in readers)


@dataclass(frozen=True)
class Report:
    """An int8 file beside the float one that it was made from."""

    split: str | None
    agreement: float
    """The fraction of pixels to which both give the same class."""
    scores: tuple[Evaluation, Evaluation] | None
    """In float and in int8. None if the model has learnt from every image."""
    float_seconds: float
    float_bytes: int

    def rows(self) -> list[tuple[str, float, float]]:
        """Each class's name with its IoU in float and in int8, and last their mean."""
        if self.scores is None:
            return []
        before, after = self.scores
        return [
            *zip(after.classes, before.iou, after.iou, strict=True),
            ("mean", before.mean_iou, after.mean_iou),
        ]

    @property
    def object_f1(self) -> list[float]:
        """In float and in int8, for a model that tells objects apart."""
        return [each.object_score.value for each in self.scores or () if each.object_score]

    def warnings(self, seconds: float) -> list[str]:
        found, cure = [], "If that matters, export without --int8."
        if lost := [
            f"{name} ({percent(a - b)})" for name, a, b in self.rows()[::-1] if a - b > TOLERATED_LOSS
        ]:
            found.append(f"int8 loses more than a point of IoU: {some(lost, 8)}. {cure}")
        if (f1 := self.object_f1) and f1[0] - f1[1] > TOLERATED_LOSS:
            found.append(f"int8 lowers the object F1 from {percent(f1[0])} to {percent(f1[1])}. {cure}")
        if self.scores is None and 1 - self.agreement > TOLERATED_LOSS:
            found.append(f"int8 changes the class of {percent(1 - self.agreement)}% of the pixels. {cure}")
        if seconds >= self.float_seconds:
            found.append(
                f"int8 is not faster on this processor: {seconds * 1000:.1f} ms, against "
                f"{self.float_seconds * 1000:.1f} ms in float. Time both files where they will run."
            )
        return found

    def to_json(self) -> dict[str, Any]:
        *classes, (_, float_mean, mean) = self.rows() or [("mean", np.nan, np.nan)]
        return {
            "split": self.split,
            "images": len(self.scores[0].images) if self.scores else 0,
            "mean_iou": or_null(mean),
            "float_mean_iou": or_null(float_mean),
            **dict(zip(("float_object_f1", "object_f1"), map(or_null, self.object_f1), strict=False)),
            "agreement": self.agreement,
            "float_milliseconds": self.float_seconds * 1000,
            "float_bytes": self.float_bytes,
            "classes": [
                {"name": name, "iou": or_null(iou), "float_iou": or_null(float_iou)}
                for name, float_iou, iou in classes
            ],
        }


def compare(
    in_float: onnx_file.OnnxModel, in_int8: onnx_file.OnnxModel, splits: samples.Int8Splits
) -> tuple[float, tuple[Evaluation, Evaluation] | None]:
    """The agreement, and the scores that `eval` would give. A fixed size takes the middle of each image."""
    split, indices = splits.check, samples.spread(splits.check, SCORED_IMAGES)
    segmenters = [from_onnx(model, "cpu", Options()) for model in (in_float, in_int8)]
    equal, pixels, scores = 0, 0, list[list[Evaluation]]()
    objects = [
        ObjectScores(split, Matching()) for _ in segmenters if split.spec.instances and not in_int8.size
    ]
    with console.progress("Comparing int8 with float", len(indices)) as bar:
        for index in indices:
            image, truth = split.load(index)
            if size := in_int8.size:
                height, width = truth.shape
                image, truth = (
                    samples.fit(image, size)[0],
                    samples.fit(truth[None], size)[0, 0].to(truth.dtype),
                )
                truth[height:] = truth[:, width:] = IGNORE  # where a small image was extended
            masks, maps = zip(*(segmenter.gather(image) for segmenter in segmenters), strict=True)
            for each, mask, own in zip(objects, masks, maps, strict=False):
                each.add(index, truth, mask, own)
            equal, pixels = equal + int((masks[0] == masks[1]).sum()), pixels + truth.numel()
            scores.append([_scored(truth, mask, split, index) for mask in masks])
            bar.advance()
    before, after = (reduce(add, each) for each in zip(*scores, strict=True))
    if objects:
        before, after = before.with_objects(objects[0].by_image), after.with_objects(objects[1].by_image)
    return equal / pixels, (before, after) if splits.name else None


def _scored(truth: Tensor, mask: Tensor, split: Split, index: int) -> Evaluation:
    return count(lambda _: (truth, mask, torch.nan, None), split, split.spec, boundary=False, indices=[index])
