"""The exported forms of the ops against the ops themselves, on inputs full of ties."""

import pytest
import torch
from torch import nn

from segcli import onnx_file, ops
from segcli.data import DataSpec, rescale
from segcli.export import onnx_ops, torch_ops
from segcli.export.tracing import Substitute, tracing
from segcli.export.whole_image import WholeImage

# Window, stride and padding: tiles, overlaps, gaps between windows, and a window of one cell.
WINDOWS = [(2, 2, 0), (3, 3, 0), (2, 2, 1), (2, 1, 1), (3, 2, 1), (2, 3, 1), (1, 2, 0)]
SIZES = [(1, 1), (2, 5), (7, 6), (12, 13)]


class EveryOp(nn.Module):
    def forward(self, x):
        outputs = [ops.lrn(x, size, alpha=0.9, beta=0.6, k=1.5) for size in (3, 4, 9)]
        for window, tolerance in [(window, 0.0) for window in WINDOWS] + [(WINDOWS[0], 1.5)]:
            y, argmax = ops.max_pool(x, *window, ceil_mode=True, tolerance=tolerance)
            outputs += [y, ops.unpool(y, argmax, x.shape, *window), ops.avg_pool(x, *window, ceil_mode=True)]
        return outputs


def tied(size):
    """Few values, and none above zero, so that padding with zeros would win."""
    return -torch.randint(1, 5, (2, 5, *size), generator=torch.Generator().manual_seed(0)).float()


@pytest.fixture(scope="module")
def session():
    with tracing():
        program = torch.onnx.export(
            EveryOp().eval(),
            (tied((19, 23)),),
            dynamic_shapes=({2: "height", 3: "width"},),
            opset_version=onnx_ops.OPSET,
            custom_translation_table=onnx_ops.translations(),
            verbose=False,
        )
    return onnx_file.open_session(program.model_proto.SerializeToString())


@pytest.mark.parametrize("size", SIZES)
def test_onnx_forms(session, size):
    x = tied(size)
    found = [torch.from_numpy(output) for output in session.run(None, {"x": x.numpy()})]
    torch.testing.assert_close(found, EveryOp()(x))


@pytest.mark.parametrize("size", SIZES)
def test_torch_forms(size):
    x = tied(size)
    with Substitute(torch_ops.replacements()), torch.profiler.profile() as profile:
        found = EveryOp()(x)
    assert not [event for event in profile.events() if event.name.startswith("segcli::")]
    torch.testing.assert_close(found, EveryOp()(x))


@pytest.mark.parametrize("eight_bit", [True, False])
@pytest.mark.parametrize("scale", [0.1, 0.3, 0.5, 0.75])
def test_shrinking_is_that_of_training(scale, eight_bit):
    spec = DataSpec(("a",), ((0, 0, 0),), 3, (0,) * 3, (1,) * 3, scale=scale, eight_bit=eight_bit)
    model = WholeImage(nn.Identity(), spec)
    for size in [(1, 15), (3, 25), (14, 24), (25, 17), (90, 131)]:
        image = torch.randint(256, (3, *size), generator=torch.Generator().manual_seed(0))
        expected = rescale(image.byte() if eight_bit else image.float(), spec).float()
        found = model.shrink(image.float()[None])[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=1 if eight_bit else 0.01)
    assert (found - expected).abs().mean() < 0.02
