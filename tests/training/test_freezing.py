import pytest
import torch

from segcli import checkpoint, models
from segcli.config import compose
from segcli.training.planning.recipe import choose_frozen
from tests.conftest import TINY

ENDS = ["conv1", "bn1", "layer1", "layer4"]


@pytest.mark.parametrize(
    ("settings", "steps", "channels", "on_cpu", "frozen"),
    [
        ("train.time=10m", None, 3, True, ENDS),
        ("", 600, 1, True, ENDS),
        ("", 600, 5, True, ["layer4"]),
        ("", 600, 3, False, []),
        ("", 50_000, 3, True, []),
        ("train.time=1h", None, 3, True, []),
        ("model.pretrained=false", 600, 3, True, []),
        ("model.encoder=resnet50", 600, 3, True, []),
        ("train.freeze=[]", 600, 3, True, []),
        ("train.freeze=[layer2]", 50_000, 3, False, ["layer2"]),
    ],
)
def test_only_short_cpu_runs_of_the_default_encoder_freeze_unasked(settings, steps, channels, on_cpu, frozen):
    config = compose(["model=resnet18", *settings.split()])
    assert choose_frozen(config, steps, channels, on_cpu).train.freeze == frozen


def test_a_transformer_stays_frozen_on_a_gpu():
    on_gpu, on_cpu = (choose_frozen(compose(["model=dinov2"]), 50_000, 3, cpu) for cpu in (False, True))
    assert on_gpu == on_cpu and len(on_gpu.train.freeze) == 5


@pytest.mark.parametrize("addition", [True, False])
def test_every_part_that_is_not_frozen_still_gets_a_gradient(addition):
    model = models.build("resnet18", 2, encoder="test_resnet", pretrained=False, encoder_addition=addition)
    model.freeze(ENDS)
    deepest = []
    model.encoder.layer4.register_forward_hook(lambda _, __, output: deepest.append(output))
    model(torch.randn(2, 3, 64, 64)).square().sum().backward()
    for name, parameter in model.encoder.named_parameters():
        assert (parameter.grad is None) == (name.partition(".")[0] in ENDS), name
    assert deepest[0].requires_grad != addition


def test_frozen_weights_stay_and_a_wrong_name_is_refused(cli, tiny_run, tmp_path):
    command = "train", "--init", tiny_run, *TINY, "train.max_steps=2"
    refused = cli(*command, "--out", tmp_path / "run", "train.freeze=[stem]")
    assert refused.code == 2 and "stem" in refused.err and "Choose from 0, 1" in refused.err
    assert cli(*command, "--out", tmp_path / "run", "train.freeze=[0]").code == 0
    before, after = (checkpoint.load(run).weights for run in (tiny_run, tmp_path / "run"))
    assert [before[key].equal(after[key]) for key in (f"encoder.{i}.block.convs.0.weight" for i in "01")] == [
        True,
        False,
    ]
