import sys

import pytest


@pytest.fixture(scope="session")
def openvino():
    # Importing openvino reports to its makers, unless this package is missing.
    sys.modules["openvino_telemetry"] = None
    return pytest.importorskip("openvino")
