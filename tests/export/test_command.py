import json
import shutil
import sys
import zipfile

import onnx
import pytest
import safetensors.torch
import torch

from segcli import checkpoint, models, onnx_file
from segcli.errors import JobError, UserError
from tests.export.helpers import noise, save_checkpoint


@pytest.fixture
def run(tmp_path):
    save_checkpoint(tmp_path / "run", "model=basic", "model.widths=[4]", "model.pool=avg", scale=0.5)
    shutil.copy(tmp_path / "run/best.safetensors", tmp_path / "run/last.safetensors")
    return tmp_path / "run"


@pytest.fixture
def foreign():
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[1,3,4,4] x) => (float[1,3,4,4] y) {y = Relu(x)}'
    )


def test_onnx_is_checked_on_the_validation_images(cli, tiny_run, tmp_path):
    done = cli("export", "checkpoint", tiny_run, "--out", tmp_path / "new/a.onnx", "--size", "33x50")
    assert done.code == 0, done.err
    assert [line.split()[0] for line in done.out.splitlines()] == [
        *("Wrote", "size", "input", "output", "speed", "agreement")
    ]
    assert "validation image" in done.out
    assert len(done.err.splitlines()) == 2, done.err
    assert onnx_file.load(tmp_path / "new/a.onnx").size == (33, 50)
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["a.onnx"]


def test_the_format_follows_the_name(cli, run, tmp_path):
    done = cli("export", run, "--out", tmp_path / "a.pt2", "--size", "21x30")
    assert done.code == 0, done.err
    assert "4 generated images" in done.out
    assert "out of reach" in done.err
    assert "1×5×21×30" in done.out
    assert zipfile.is_zipfile(tmp_path / "a.pt2")


def test_a_layer_that_torch_cannot_export_is_named(cli, run, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("A page of advice") from NotImplementedError("no rule for aten.exotic")

    monkeypatch.setattr(torch.export, "export", refuse)
    done = cli("export", run)
    assert (done.code, "no rule for aten.exotic" in done.err) == (1, True), done.err
    assert sorted(file.name for file in run.iterdir()) == ["best.safetensors", "last.safetensors"]


def test_weights_rebuild_the_model(cli, run):
    done = cli("export", run, "--format", "safetensors")
    assert done.code == 0, done.err
    assert "data.scale=0.5" in done.err
    path, loaded = run / "model-weights.safetensors", checkpoint.load(run)
    with safetensors.safe_open(path, "pt") as reader:
        model = models.build(**json.loads(reader.metadata()["segcli.build"]))
    model.load_state_dict(safetensors.torch.load_file(path))
    image = noise(loaded.spec, 1, 9, 14)
    torch.testing.assert_close(model.eval()(image), loaded.model(image))
    assert cli("export", run, "--format", "safetensors").code == 0  # An earlier export may be replaced.


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out run/best.safetensors", "is a checkpoint"),
        ("--out run/../run/last.safetensors --format safetensors", "is a checkpoint"),
        ("--out link.onnx", "is a checkpoint"),
        ("--out other.safetensors", "is a checkpoint"),
        ("--out notes.txt --format onnx", "not an earlier export"),
        ("--out a.pt2 --format onnx", "another format"),
        ("--out a.engine", "names no format"),
        ("--out notes.txt/a.onnx", "Cannot write"),
        ("--size 0x5", "360x480"),
        ("--size big", "360x480"),
        ("--int8", "Give their folder with --data"),
        ("--data nowhere", "nowhere"),
        ("--int8 --format pt2", "--int8 is for ONNX files"),
        ("--output mask --out a.pt2", "--output mask is for ONNX files"),
        ("--size 64 --format safetensors", "Leave out --size"),
    ],
)
def test_mistakes_lose_nothing(cli, run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link.onnx").symlink_to(run / "best.safetensors")
    shutil.copy(run / "best.safetensors", tmp_path / "other.safetensors")

    def contents():
        return {file: file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()}

    before = contents()
    done = cli("export", "run", *arguments.split())
    assert (done.code, done.out) == (2, "")
    assert message in done.err
    assert contents() == before


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "lacks segcli's metadata"),
        ({"segcli.format": "3"}, "upgrade"),
        ({"segcli.format": "1", "segcli.spec": "[]"}, "damaged metadata"),
    ],
)
def test_foreign_onnx_files_are_refused(foreign, tmp_path, metadata, message):
    onnx.helper.set_model_props(foreign, metadata)
    onnx.save(foreign, tmp_path / "a.onnx")
    with pytest.raises(UserError, match=message):
        onnx_file.load(tmp_path / "a.onnx")


def test_cut_onnx_files_are_refused(foreign, tmp_path):
    (tmp_path / "a.onnx").write_bytes(foreign.SerializeToString()[:30])
    with pytest.raises(UserError, match="cut short"):
        onnx_file.load(tmp_path / "a.onnx")


def test_a_missing_runtime_is_not_called_damage(foreign, tmp_path, monkeypatch):
    onnx.save(foreign, tmp_path / "a.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(JobError, match="pip install onnxruntime"):
        onnx_file.load(tmp_path / "a.onnx")


@pytest.mark.parametrize("format", ["onnx", "pt2", "safetensors"])
def test_only_an_earlier_export_is_replaced(cli, run, foreign, tmp_path, format):
    path = tmp_path / f"a.{format}"
    if format == "pt2":
        torch.save({}, path)
    else:
        path.write_bytes(foreign.SerializeToString() if format == "onnx" else safetensors.torch.save({}))
    mine, command = (
        path.read_bytes(),
        ("export", run, "--out", path, *["--size", 8] * (format != "safetensors")),
    )
    done = cli(*command)
    assert (done.code, "not an earlier export" in done.err, path.read_bytes()) == (2, True, mine)
    path.unlink()
    assert [cli(*command).code for _ in range(2)] == [0, 0]
