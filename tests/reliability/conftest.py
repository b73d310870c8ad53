import shutil

import pytest

from segcli.data import shapes
from tests.conftest import TINY
from tests.reliability.helpers import SHORT, stopping_after, with_splits


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Sixteen images to train on, and five to validate on, which two processes cannot share evenly."""
    return with_splits(shapes.write_folder(tmp_path_factory.mktemp("data"), 21, 48), training=16)


@pytest.fixture(scope="session")
def command(data):
    """Eight steps, with a validation after the fourth and the last."""
    return ("train", "--data", data, *TINY, *SHORT)


@pytest.fixture(scope="session")
def reference(cli, command, tmp_path_factory):
    """That command's run, never disturbed."""
    run = tmp_path_factory.mktemp("reference") / "run"
    finished = cli(*command, "--out", run)
    assert finished.code == 0, finished.err
    return run


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def _stopped(cli, command, tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped") / "run"
    with stopping_after(5):
        assert "saved at step 5" in cli(*command, "--out", run).err
    return run


@pytest.fixture
def stopped(_stopped, run):
    """That command's run, stopped after five steps."""
    return shutil.copytree(_stopped, run)


@pytest.fixture
def own_data(data, tmp_path):
    return shutil.copytree(data, tmp_path / "data")
