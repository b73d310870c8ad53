import json
import random
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from segcli import checkpoint
from segcli.config import compose
from segcli.errors import UserError
from tests.reliability.helpers import last


def refusal(file):
    with pytest.raises(UserError) as raised:
        checkpoint.load(file).model  # noqa: B018
    assert str(file) in str(raised.value)
    return str(raised.value)


def forge(source, target, change):
    """A copy with another description and a checksum that fits it."""
    with safetensors.safe_open(source, "pt") as reader:
        values = json.loads(reader.metadata()["segcli"])
    change(values)
    tensors, text = safetensors.torch.load(source.read_bytes()), json.dumps(values)
    safetensors.torch.save_file(
        tensors, target, {"segcli": text, "sha256": checkpoint._checksum(text, tensors)}
    )
    return target


@pytest.fixture
def offline(monkeypatch):
    """Fails the test if anything looks up or dials a host. Nothing is sent."""
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    yield
    assert attempts == []


def test_a_checkpoint_comes_back_as_it_was_saved(reference, tmp_path):
    first = last(reference)
    checkpoint.save(first, tmp_path / "copy.safetensors")
    second = checkpoint.load(tmp_path / "copy.safetensors")
    torch.testing.assert_close(
        (second.weights, second.training), (first.weights, first.training), rtol=0, atol=0
    )
    rest = {"weights": {}, "training": {}, "path": Path()}
    assert replace(second, **rest) == replace(first, **rest)
    assert first.progress["history"] and first.training and not checkpoint.load(reference).training


def test_a_flipped_bit_anywhere_is_refused(reference, tmp_path):
    """Every bit of the length, one in every few bytes of the header, and others spread over the data."""
    saved, file, chance = last(reference), tmp_path / "flipped.safetensors", random.Random(0)
    few = {
        "weights": dict(list(saved.weights.items())[:4]),
        "training": dict(list(saved.training.items())[:3]),
    }
    checkpoint.save(replace(saved, **few), file)
    whole = file.read_bytes()
    data = 8 + int.from_bytes(whole[:8], "little")
    places = [*range(8, data - 8, 5), *range(data - 8, data), *range(data, len(whole), 32), len(whole) - 1]
    bits = [*range(64), *(8 * place + chance.randrange(8) for place in places)]
    with file.open("rb+", buffering=0) as stream:
        for place, bit in (divmod(bit, 8) for bit in bits):
            stream.seek(place)
            stream.write(bytes([whole[place] ^ 1 << bit]))
            assert "upgrade" not in refusal(file)
            stream.seek(place)
            stream.write(whole[place : place + 1])
    assert checkpoint.load(file).step == 8


def test_a_file_of_any_other_length_is_refused(reference, tmp_path):
    whole, file = (reference / checkpoint.LAST).read_bytes(), tmp_path / "cut.safetensors"
    for content in [*(whole[:end] for end in (0, 7, 8, -1, *range(9, len(whole), 4999))), whole + b"\0"]:
        file.write_bytes(content)
        assert "cut short" in refusal(file)


def test_foreign_files_are_refused(tmp_path):
    file = tmp_path / "other.safetensors"
    for metadata in (
        None,
        {"format": "pt"},
        {"segcli": "[]"},
        {"segcli": "{"},
        {"segcli": '{"format": "1"}'},
    ):
        safetensors.torch.save_file({"weight": torch.ones(2)}, file, metadata)
        assert "not a segcli checkpoint" in refusal(file)
    assert "holds no best.safetensors" in refusal(tmp_path)
    assert "does not exist" in refusal(tmp_path / "absent")


class TouchesWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_is_refused_unread(tmp_path):
    torch.save(TouchesWhenUnpickled(tmp_path / "ran"), tmp_path / "model.pt")
    assert "not a segcli checkpoint" in refusal(tmp_path / "model.pt")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_whatever_its_checksum(reference, tmp_path):
    file = forge(reference / checkpoint.BEST, tmp_path / "new", lambda v: v.update(format=9, version="9.0"))
    assert "format 9, from segcli 9.0" in refusal(file)
    file.write_bytes(file.read_bytes().replace(b"sha256", b"sha512"))
    assert "upgrade" in refusal(file)


@pytest.mark.parametrize(
    "change",
    [
        lambda values: values["config"]["model"].update(_target_="builtins.print"),
        lambda values: values["config"]["model"].update(widths=[4, 4]),
        lambda values: values["config"].update(train=3),
        lambda values: values["spec"].update(channels=5),
        lambda values: values.pop("step"),
    ],
)
def test_a_description_that_does_not_hold_is_refused(reference, tmp_path, change):
    refusal(forge(reference / checkpoint.BEST, tmp_path / "odd", change))


def test_interpolations_stay_text(cli, stopped, monkeypatch):
    monkeypatch.setenv("SEGCLI_TEST_VALUE", "resolved-value")
    file, text = stopped / checkpoint.LAST, "${oc.env:SEGCLI_TEST_VALUE}"
    forge(file, file, lambda values: values["config"]["train"].update(init=text))
    finished = cli("train", "--out", stopped, "--resume", "loss=nll")
    assert finished.code == 0 and last(stopped).config.train.init == text
    assert not any(b"resolved-value" in path.read_bytes() for path in stopped.iterdir())


def test_a_pretrained_model_loads_without_fetching(reference, tmp_path, offline, monkeypatch):
    import timm

    create, asked = timm.create_model, []
    monkeypatch.setattr(timm, "create_model", lambda *a, **k: asked.append(k) or create(*a, **k))
    config, spec = compose(["model=resnet18", "model.weights=/absent/file"]), last(reference).spec
    weights, file = checkpoint.build_model(config, spec, pretrained=False).state_dict(), tmp_path / "model"
    checkpoint.save(checkpoint.Checkpoint(config, spec, weights), file)
    loaded = checkpoint.load(file)
    assert loaded.config.model.pretrained and loaded.model.num_classes == 4
    assert asked and not any(options.get("pretrained") for options in asked)

    asked.clear()
    config.model.encoder = "hf-hub:nobody/nothing"
    checkpoint.save(checkpoint.Checkpoint(config, spec, {}), file)
    with pytest.raises(UserError, match="not a timm model"):
        checkpoint.load(file).model  # noqa: B018
    assert asked == []


def test_resuming_names_a_damaged_checkpoint_and_leaves_it(cli, stopped):
    file = stopped / checkpoint.LAST
    file.write_bytes(damaged := file.read_bytes()[:-1] + b"\x55")
    finished = cli("train", "--out", stopped, "--resume")
    assert finished.code == 2 and f"{file} is damaged" in finished.err and f"--init {stopped}" in finished.err
    assert file.read_bytes() == damaged


def test_resuming_names_a_training_state_that_it_cannot_use(cli, stopped):
    file = stopped / checkpoint.LAST
    forge(file, file, lambda values: values["progress"].update(unknown=1))
    finished = cli("train", "--out", stopped, "--resume")
    assert finished.code == 2 and f"training state in {file}" in finished.err


def test_a_run_without_a_validation_opens_its_last_checkpoint_and_says_so(stopped, capsys):
    (stopped / checkpoint.BEST).unlink()
    assert checkpoint.load(stopped).step == 5
    assert "Using last.safetensors" in capsys.readouterr().err
