"""A released run goes on under today's recipe."""

import json
import shutil
from pathlib import Path

from segcli.training.learning import batch_norms
from tests.fixtures.seeded import restore


def test_it_goes_on_learning_once_batch_norm_is_frozen(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "fixtures/format-1", tmp_path / "copy"))
    for file in Path("run").glob("*.safetensors"):
        restore(file)
    frozen, freeze = [], batch_norms.freeze
    monkeypatch.setattr(batch_norms, "freeze", lambda model, now: (frozen.append(now), freeze(model, now)))

    def loss():
        return cli("eval", "run/last.safetensors", "--split", "train", "--json").json()["loss"]

    before, steps = loss(), batch_norms.MIN_STEPS + 20
    finished = cli("train", "--out", "run", "--resume", f"train.max_steps={steps}")
    assert finished.code == 0, finished.err
    assert (frozen[0], frozen[-1]) == (False, True)
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["step"] == steps
    assert loss() < before
