"""The check before success: it passes ties, and fails faults."""

import onnx
import pytest
import torch
from onnx import numpy_helper

from segcli import backends
from segcli.errors import JobError
from segcli.export import export, onnx_format
from segcli.export.comparison import Mismatch, compare, logit_error
from segcli.export.samples import Samples
from segcli.export.tracing import Substitute
from segcli.models.dense import FullSize
from tests.export.helpers import noise, save_checkpoint


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    loaded = save_checkpoint(tmp_path_factory.mktemp("run"), "model=mini", "model.widths=[6]")
    return loaded, export(loaded).path


def nodes(model, kind):
    return [node for node in model.graph.node if node.op_type == kind]


def nudge_weights(model):
    name = nodes(model, "Conv")[-1].input[1]
    (weight,) = (tensor for tensor in model.graph.initializer if tensor.name == name)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * 1.01, name))


def swap_unpooled_cells(model):
    (cells,) = (each for each in model.graph.initializer if each.name == nodes(model, "Tile")[-1].input[0])
    cells.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(cells).T, cells.name))


def pick_wrong_cells(model):
    nodes(model, "Less")[0].op_type = "GreaterOrEqual"


def skip_normalisation(model):
    (node,) = (node for node in nodes(model, "Sub") if node.input[0] == "image")
    node.op_type = "Add"


def fix_batch(model):
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (nudge_weights, "logits differ"),
        (swap_unpooled_cells, "logits differ"),
        (pick_wrong_cells, "pooling 1 picks cells"),
        (skip_normalisation, "pooling 1 picks cells"),
        (fix_batch, "does not run"),
    ],
)
def test_a_faulty_file_is_not_kept(good, tmp_path, monkeypatch, fault, cause):
    loaded, path = good
    model = onnx.load(path)
    fault(model)
    monkeypatch.setattr(onnx_format, "write", lambda _, temporary, *rest: onnx.save(model, temporary))
    (tmp_path / "earlier.onnx").write_bytes(earlier := path.read_bytes())
    for name in ("earlier.onnx", "new.onnx"):
        with pytest.raises(JobError, match=cause):
            export(loaded, tmp_path / name)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"earlier.onnx": earlier}


class OtherRounding:
    """The right model, in a runtime where a little noise decides the ties."""

    name = "noisy"

    def __init__(self, model):
        self.model = model

    def run(self, image):
        return self.probe(image)[0]

    def probe(self, image):
        pool, argmaxes = torch.ops.segcli.max_pool.default, {}
        generator = torch.Generator().manual_seed(0)

        def noisy_pool(x, *options):
            y, argmax = pool(x + 1e-6 * torch.randn(x.shape, generator=generator), *options[:4], 0.0)
            argmaxes[f"argmax_{len(argmaxes)}"] = argmax
            return y, argmax

        with backends.use("reference"), Substitute({pool: noisy_pool}):
            return self.model(image), argmaxes


def test_ties_lower_the_agreement_but_pass(good):
    model, flat = good[0].model, Samples("flat", [torch.full((1, 3, 64, 64), 200.0)], None)
    comparison = compare(good[0], OtherRounding(FullSize(model)), flat)
    assert comparison.equal_pixels < 0.99
    assert comparison.logit_error < 1e-4


def test_a_diverged_model_is_named_as_the_cause(good, tmp_path):
    loaded = save_checkpoint(tmp_path, "model=mini", "model.widths=[6]")
    loaded.model.classifier.bias.data[0] = torch.nan
    with pytest.raises(Mismatch, match="checkpoint itself"):
        logit_error(FullSize(loaded.model), onnx_format.Runner(good[1]), noise(loaded.spec, 1, 8, 8))
