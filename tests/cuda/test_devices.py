"""What segcli does about a GPU before any kernel runs. torch's answers about the cards are made up."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from segcli import backends, devices
from segcli.errors import UserError
from segcli.models import build
from segcli.prediction import Network
from segcli.training.processes import launch


@pytest.fixture
def machine(monkeypatch):
    def install(targets, *capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_arch_list", targets.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: f"Card {index}")
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return install


@pytest.mark.parametrize(
    ("targets", "capability", "usable"),
    [
        ("sm_75 sm_80 compute_120", (6, 1), False),
        ("sm_75", (7, 0), False),
        ("sm_86", (8, 9), True),
        ("sm_80 sm_90", (12, 0), False),
        ("sm_80 compute_90", (12, 0), True),
        ("sm_100", (10, 3), True),
        ("sm_100a", (10, 3), False),
        ("sm_90a", (9, 0), True),
        ("compute_100f", (12, 0), False),
    ],
)
def test_auto_takes_a_card_only_if_torch_has_code_for_it(machine, capsys, targets, capability, usable):
    machine(targets, capability)
    assert str(devices.pick("auto")) == ("cuda:0" if usable else "cpu")
    assert ("has no code for the Card 0" in capsys.readouterr().err) != usable


def test_a_card_without_code_is_passed_over_refused_and_explained(machine, cli, monkeypatch):
    machine("sm_75 sm_90", (6, 1), (9, 0))
    monkeypatch.setattr(backends, "_native", backends._native.__wrapped__)  # which would remember these cards
    assert str(devices.pick("auto")) == "cuda:1"
    with pytest.raises(UserError, match=r"Card 0 \(sm_61\), only for sm_75, sm_90; install.*cuda:1, cpu"):
        devices.pick("cuda")
    facts = cli("info", "--json").json()
    assert facts["devices"] == ["cuda:1", "cpu"] and "no code for the Card 0" in facts["reasons"]["cuda:0"]
    assert facts["reasons"]["cuda"] == facts["reasons"]["cuda:0"]


def test_amd_cards_are_not_judged_by_nvidias_rules(machine, monkeypatch):
    machine("gfx90a gfx1100", (9, 4))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert str(devices.pick("auto")) == "cuda:0"


def test_prediction_on_a_gpu_has_no_tf32_and_leaves_torchs_setting_alone():
    model, seen = build("mini", 2, widths=[8]).eval(), []
    model.normalize.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    network = Network.from_model(model, torch.device("cuda"))
    network.run(torch.zeros(1, 3, 8, 8))
    with pytest.raises(ValueError, match="takes"):
        network.run(torch.zeros(1, 2, 8, 8))
    assert seen == ["ieee"]
    assert torch.backends.cudnn.conv.fp32_precision == "tf32" and torch.backends.cudnn.allow_tf32


@pytest.mark.skipif(sys.platform != "linux", reason="NCCL is for Linux")
@pytest.mark.parametrize(("given", "used"), [({}, "lo"), ({"NCCL_SOCKET_IFNAME": "ib0"}, "ib0")])
def test_a_local_launch_keeps_nccl_on_loopback_unless_told_otherwise(monkeypatch, given, used):
    popen = mock.Mock(**{"return_value.poll.return_value": 0})
    monkeypatch.setattr(subprocess, "Popen", popen)
    with mock.patch.dict("os.environ", given, clear=True):
        assert launch.launch(["train"], 2) == 0
    assert [call.kwargs["env"]["NCCL_SOCKET_IFNAME"] for call in popen.call_args_list] == [used] * 2
