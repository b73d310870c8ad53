"""Every model and option, in the runtimes, at sizes that the export never saw."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm
import torch

import segcli
from segcli import onnx_file
from segcli.errors import UserError
from segcli.export import export, onnx_format, pt2_format, weights_format
from segcli.export.comparison import logit_error
from segcli.export.onnx_edits import end_in_mask
from segcli.export.whole_image import WholeImage
from tests.export.helpers import noise, save_checkpoint

# Tracing an open size is slow, and each further level slows it more than the last. So each case joins
# several options and has few levels, and the deep models are exported whole at one odd size.
CASES = {
    "pyramid": ("model=resnet18 model.widths=[4,4,4,4,4]", {}),
    "basic": ("model=basic model.widths=[6]", {}),
    "valid": (
        "model=basic model.widths=[4,4] model.padding=valid model.encoder_addition=true",
        {"channels": 1, "pixel_max": 65535.0},
    ),
    "overlapping": ("model=mini model.widths=[4] model.pool_window=3 model.pool_stride=2", {"channels": 4}),
    "average": (
        "model=basic model.widths=[4,4] model.pool=avg model.padding=valid model.output_stride=2",
        {"channels": 2},
    ),
    "average-padded": (
        "model=basic model.widths=[4] model.pool=avg model.pool_window=4 model.pool_stride=3",
        {"scale": 0.3},
    ),
    "dinov2": (
        "model=dinov2 model.encoder=test_vit model.widths=[4,4,4,4] model.patch=8 model.output_stride=4",
        {"channels": 1},
    ),
    "resnet18": ("model=resnet18 model.widths=[4,4,4,4,4]", {}),
    "mobile": ("model=mobile model.encoder=test_efficientnet model.widths=[4,4,4,4]", {}),
    "vgg16": ("model=vgg16 model.widths=[4,4,4,4,4] model.output_stride=4 model.lrn=true", {"channels": 7}),
}
FIXED_SIZES = {"resnet18": (45, 67), "mobile": (45, 67), "vgg16": (37, 75)}
OPEN_CASES = [case for case in CASES if case not in FIXED_SIZES]
SHAPES = [(1, 1, 1), (2, 2, 3), (1, 7, 1), (3, 45, 23), (1, 64, 96), (1, 330, 20)]
FORMATS = {"onnx": onnx_format, "pt2": pt2_format, "safetensors": weights_format}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Writes without export's own check, since the tests make a stricter one."""

    @functools.cache
    def make(case, format):
        overrides, data = CASES[case]
        with pytest.MonkeyPatch.context() as patch:
            if case == "pyramid":  # ResNet-18's stem and first stage
                patch.setattr(timm, "create_model", functools.partial(timm.create_model, out_indices=(0, 1)))
            loaded = save_checkpoint(tmp_path_factory.mktemp(case), *overrides.split(), **data)
            metadata = onnx_file.describe(case, loaded.spec, loaded.model)
        path = loaded.path.with_name(f"model.{format}")
        FORMATS[format].write(loaded, path, metadata, FIXED_SIZES.get(case))
        return loaded, path

    return make


@pytest.mark.parametrize(
    ("case", "format"), [*((case, "onnx") for case in CASES), ("valid", "pt2"), ("dinov2", "pt2")]
)
def test_runs_at_odd_and_tiny_sizes(exported, case, format):
    loaded, path = exported(case, format)
    runner = FORMATS[format].Runner(path)
    for batch, height, width in SHAPES if case in OPEN_CASES else [(1, *FIXED_SIZES[case])]:
        image = noise(loaded.spec, batch, height, width)
        assert runner.run(image).shape == (batch, 5, height, width)
        assert logit_error(WholeImage(loaded.model, loaded.spec), runner, image) < 1e-4


@pytest.mark.parametrize("case", CASES)
def test_onnx_graph_is_portable(exported, case):
    model = onnx.load(exported(case, "onnx")[1])
    onnx.checker.check_model(model, full_check=True)
    kinds = {node.op_type for node in model.graph.node}
    assert not {kind for kind in kinds if kind.startswith(("Scatter", "MaxUnpool", "BatchNorm", "LRN"))}
    assert all(len(node.output) == 1 for node in model.graph.node if node.op_type == "MaxPool")
    assert {node.domain for node in model.graph.node} == {""}
    attributes = (attribute for node in model.graph.node for attribute in node.attribute)
    constants = [*model.graph.initializer, *(each.t for each in attributes if each.HasField("t"))]
    assert all(np.isfinite(onnx.numpy_helper.to_array(constant)).all() for constant in constants)
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    assert onnx.TensorProto.UINT8 not in {value.type.tensor_type.elem_type for value in inferred}


@pytest.mark.parametrize("case", CASES)
def test_a_mask_holds_the_largest_logits(exported, tmp_path, openvino, case):
    loaded, path = exported(case, "onnx")
    end_in_mask(copy := shutil.copyfile(path, tmp_path / "mask.onnx"))
    onnx.checker.check_model(copy, full_check=True)
    with_mask, with_logits = onnx_file.load(copy), onnx_file.load(path)
    for shape in SHAPES if case in OPEN_CASES else [(1, *FIXED_SIZES[case])]:
        image = noise(loaded.spec, *shape)
        mask, logits = (torch.from_numpy(file.run(image)) for file in (with_mask, with_logits))
        assert (mask.dtype, mask.shape) == (torch.uint8, shape)
        torch.testing.assert_close(logits.gather(1, mask[:, None].long())[:, 0], logits.amax(1))
    if case in ("mobile", "pyramid"):
        assert len(mask.unique()) > 1
        compiled = openvino.Core().compile_model(copy, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        assert (compiled(image.numpy())["mask"] == mask.numpy()).mean() > 0.95


def test_only_an_encoder_with_other_ops_is_decomposed(tmp_path, monkeypatch):
    decomposed, real = [], torch.export.ExportedProgram.run_decompositions
    monkeypatch.setattr(
        torch.export.ExportedProgram,
        "run_decompositions",
        lambda *given: decomposed.append(1) or real(*given),
    )
    loaded = save_checkpoint(tmp_path, "model=mini", "model.widths=[4]")
    export(loaded, size=(9, 9))
    assert not decomposed
    loaded.model.normalize.register_forward_hook(lambda _, __, x: torch.nn.functional.silu(x, inplace=True))
    assert export(loaded, size=(9, 9)).comparison.logit_error < 1e-4 and decomposed


def test_onnx_describes_itself(exported):
    loaded, path = exported("valid", "onnx")
    model = onnx.load(path)
    signature = {
        value.name: [dim.dim_param or dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.output)
    }
    assert signature == {"image": ["batch", 1, "height", "width"], "logits": ["batch", 5, "height", "width"]}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["classes"]) == ["sky", "café [b]", "no", "010", "road"]
    assert json.loads(metadata["colors"])[3] == [3, 6, 252]
    opened = onnx_file.load(path)
    assert (opened.reach, opened.spec.mean, opened.size) == (
        loaded.model.geometry.reach,
        loaded.spec.mean,
        None,
    )


@pytest.mark.parametrize("format", FORMATS)
def test_files_hold_no_paths(exported, format):
    _, path = exported("pyramid", format)
    content = path.read_bytes()
    for private in ("private-data", path.parent, Path(segcli.__file__).parent, Path(torch.__file__).parent):
        assert str(private).encode() not in content


def test_fixed_size_leaves_no_size_arithmetic(exported):
    loaded, path = exported("vgg16", "onnx")
    assert not {node.op_type for node in onnx.load(path).graph.node} & {"Shape", "Range"}
    model = onnx_file.load(path)
    assert model.size == (37, 75)
    assert model.run(noise(loaded.spec, 1, 37, 75)).shape == (1, 5, 37, 75)
    with pytest.raises(UserError, match="without --size"):
        model.run(noise(loaded.spec, 1, 75, 37))


@pytest.mark.parametrize("case", ["resnet18", "pyramid", "basic"])
def test_openvino_agrees(exported, openvino, case):
    loaded, path = exported(case, "onnx")
    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    for shape in [(1, 1, 1), (2, 45, 23), (1, 64, 96)] if case in OPEN_CASES else [(1, *FIXED_SIZES[case])]:
        image = noise(loaded.spec, *shape)
        with torch.no_grad():
            expected = WholeImage(loaded.model, loaded.spec)(image)
        found = torch.from_numpy(compiled(image.numpy())["logits"])
        # A near-tie may go the other way, which changes the logits around it.
        assert ((found - expected).abs() < 1e-4 * expected.abs().max()).float().mean() > 0.9


WITHOUT_SEGCLI = """
import sys
sys.modules["segcli"] = sys.modules["timm"] = sys.modules["torchvision"] = None  # Importing them now fails.
import json, torch
files = {"metadata.json": ""}
model = torch.export.load(sys.argv[1], extra_files=files).module()
torch.save(model(torch.load("image.pt")).detach(), "logits.pt")
print(json.loads(json.loads(files["metadata.json"])["classes"])[0])
"""


def test_pt2_runs_without_segcli(exported, tmp_path):
    loaded, path = exported("pyramid", "pt2")
    image = noise(loaded.spec, 2, 45, 70)
    torch.save(image, tmp_path / "image.pt")
    command = [sys.executable, "-c", WITHOUT_SEGCLI, path]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "sky\n"), done.stderr
    with torch.no_grad(), segcli.backends.use("reference"):
        expected = WholeImage(loaded.model, loaded.spec)(image)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, rtol=1e-4, atol=1e-4)
