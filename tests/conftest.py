import io
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

# Tests reach no outside host.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TINY = ("model=mini", "model.widths=[8,16]", "train.batch_size=4", "train.crop=32", "device=cpu")


@dataclass
class Finished:
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def run_cli(*arguments):
    """Run a segcli command in this process."""
    from segcli.cli import main

    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as exit_:
        main([str(argument) for argument in arguments])
    return Finished(exit_.value.code or 0, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def cli():
    return run_cli


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SEGCLI_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """Twenty generated 48×48 images with masks. Copy it before changing it."""
    from segcli.data import shapes

    folder = tmp_path_factory.mktemp("tiny-data")
    shapes.write_folder(folder, 20, 48)
    return folder


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory, tiny_data, private_cache):
    """A run folder of a narrow `mini`, briefly trained on `tiny_data`. Copy it before changing it."""
    run = tmp_path_factory.mktemp("tiny") / "run"
    finished = run_cli(
        "train", "--data", tiny_data, "--out", run, *TINY, "train.max_steps=60", "train.lr=0.01"
    )
    assert finished.code == 0, finished.err
    return run
