"""A config with a `defaults:` list, and the user's own groups beside it."""

import subprocess
import sys

import hydra
import pytest

import segcli
from segcli.config import compose
from segcli.errors import UserError
from segcli.training.planning.request import Request
from tests.conftest import TINY

FILES = {
    "config.yaml": "defaults:\n  - model: wide\n  - augment: light\n  - common\ntrain.epochs: 3\n",
    "common.yaml": "train:\n  epochs: 9\n  init: ${oops\ndata:\n  classes: [no, 010, '???']\n",
    "model/wide.yaml": "defaults: [basic]\nwidths: [96, 96]\n",
    "augment/light.yaml": "color: false\n",
    "augment/heavy.yaml": "rotate: true\n",
    "camera/drone.yaml": "# @package _global_\naugment.vflip: true\ntrain.time: 1m\n",
}


@pytest.fixture(params=["utf-8", "utf-8-sig"])
def file(tmp_path, request):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, request.param, newline="\r\n")
    return tmp_path / "config.yaml"


def test_a_defaults_list_composes_and_text_stays_text(file):
    config = compose(file=file)
    assert (config.model.name, config.model.widths, config.model.lrn) == ("basic", [96, 96], True)
    assert (config.augment.color, config.train.epochs, config.train.init) == (False, 3, "${oops")
    assert config.data.classes == ["no", "010", "???"]


def test_the_command_line_replaces_a_choice_or_adds_one(file):
    config = compose(["augment=heavy", "camera=drone", "model=vgg16", "loss=focal"], file=file)
    assert (config.augment.color, config.augment.rotate, config.augment.vflip) == (True, True, True)
    assert (config.model, config.loss.name) == (compose(["model=vgg16"]).model, "focal")
    train = Request(["camera=drone", "train.init=null"], file).settings().config.train
    assert (train.time, train.epochs) == ("1m", None)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: [absent]", "absent"),
        ("defaults: [{augment: huge}]", "augment/huge"),
        ("defaults: 5", "defaults"),
        ("defaults: [common]\nmodel: basic", "in its `defaults:` list"),
    ],
)
def test_a_broken_list_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(UserError, match=message) as caught:
        compose(file=file)
    assert "config.yaml" in str(caught.value)


def test_a_hydra_program_trains_and_goes_on_composing(tiny_data, tmp_path):
    (tmp_path / "app.yaml").write_text(
        "length: 1\nsegcli:\n  train: {max_steps: '${length}', crop: [32, 32]}"
    )
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        settings = dict(each.split("=") for each in TINY) | dict(hydra.compose("app").segcli)
        assert segcli.train(tiny_data, out=tmp_path / "run", settings=settings).classes
        assert hydra.compose("app", ["length=2"]).segcli.train.max_steps == 2


def test_plain_settings_load_neither_hydra_nor_torch():
    code = "import sys; from segcli.config import compose; compose(['seed=1']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"hydra", "torch", "huggingface_hub"} & set(loaded.split()) == set()
