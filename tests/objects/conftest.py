import pytest
import torch

from segcli.prediction import Network, Segmenter
from tests.objects.helpers import SPEC
from tests.prediction.helpers import CPU


@pytest.fixture
def predict(cli, tmp_path, monkeypatch):
    """`segcli predict` into `out`, with a model whose class is the red value in hundreds."""
    monkeypatch.chdir(tmp_path)

    def logits(image):
        return -(image[:, :1] - 100 * torch.arange(3).view(1, 3, 1, 1)).abs() / 20

    def run(*arguments, spec=SPEC, **network):
        segmenter = Segmenter(Network(logits, 1, 0, CPU, **network), spec)
        monkeypatch.setattr("segcli.prediction.open_model", lambda *_, **__: segmenter)
        return cli("predict", "model", *arguments, "--out", "out")

    return run
