import functools
import sys

import pytest

from segcli.startup import quick_start


@pytest.fixture(scope="package", autouse=True)
def one_operator_table():
    """torch has onnxscript compile its table of operators anew for each export, at over a second a time."""
    from torch.onnx._internal._lazy_import import onnxscript_apis

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxscript_apis, "get_torchlib_ops", functools.cache(onnxscript_apis.get_torchlib_ops))
        yield


@pytest.fixture(scope="package", autouse=True)
def quick_tracing():
    with quick_start():
        yield


@pytest.fixture(scope="session")
def openvino():
    # Importing openvino reports to its makers, unless this package is missing.
    sys.modules["openvino_telemetry"] = None
    return pytest.importorskip("openvino")
