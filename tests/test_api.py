import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

import segcli
from segcli import checkpoint
from tests.objects.helpers import rows

SETTINGS = {
    "model": "mini",
    "model.widths": (8, 16),
    "train.batch_size": 4,
    "train.crop": 32,
    "device": "cpu",
}


def test_train_gives_the_weights_that_the_command_gives(tiny_data, tiny_run, tmp_path):
    settings = SETTINGS | {"train.max_steps": 60, "train.lr": 0.01}
    # Some notebooks run their cells outside the main thread.
    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(segcli.train, str(tiny_data), out=tmp_path / "run", settings=settings).result()
    ours, theirs = (checkpoint.load(run).weights for run in (model.path, tiny_run))
    assert all(ours[key].equal(theirs[key]) for key in theirs)


def test_the_answers_are_those_of_the_commands(cli, tiny_data, tiny_run, tmp_path):
    model, photo = segcli.load(tiny_run, flip=True), min((tiny_data / "images").iterdir())
    assert (
        segcli.check(tiny_data, {"data.val_share": 0.5})
        == cli("check", "--data", tiny_data, "--json", "data.val_share=0.5").json()
    )
    printed = cli("eval", tiny_run, "--flip", "--split", "all", "--objects", "--json").json()
    assert {"warnings": printed["warnings"]} | model.evaluate(split="all", objects=True) == printed
    assert (
        cli("predict", tiny_run, photo, "--out", tmp_path, "--flip", "--objects", "--pixel-size", "2mm").code
        == 0
    )
    found, table = model.objects(photo, pixel_size="2mm"), rows(tmp_path / "objects/objects.csv")
    assert found and [(r["class"], r["area"]) for r in found] == [
        (r["class"], float(r["area"])) for r in table
    ]
    assert [r["pixels"] for r in model.objects(Image.open(photo))] == [r["pixels"] for r in found]
    assert model.export(tmp_path / "m.safetensors").is_file()


def test_transparent_pixels_are_no_data(tiny_run):
    model, clear = segcli.load(tiny_run), Image.new("RGBA", (9, 9))
    assert (model.predict(clear, no_data=-1) == -1).all() and (model.predict(clear) == 255).all()
    assert model.objects(clear) == []


def test_mistakes_raise_our_own_error(tiny_data, tiny_run, tmp_path):
    model = segcli.load(tiny_run)
    for call in (
        lambda: segcli.check(tmp_path),
        lambda: segcli.train(tmp_path / "none", settings=SETTINGS),
        lambda: segcli.train(tiny_data, settings={"train.corp": 3}),
        lambda: segcli.train(tiny_data, settings=["model=mini"]),
        lambda: segcli.train(tiny_data, time="soon"),
        lambda: model.evaluate(split="none"),
        lambda: model.objects(tmp_path / "none.png"),
        lambda: model.export(tmp_path / "m.bin"),
        lambda: model.export(tmp_path / "m", format="tflite"),
    ):
        with pytest.raises(segcli.UserError):
            call()


def test_an_onnx_file_predicts_without_torch():
    program = (
        "import sys, numpy, segcli; model = segcli.load(sys.argv[1]);"
        "print(model.predict(numpy.zeros((40, 48, 3), 'uint8')).shape, 'torch' in sys.modules)"
    )
    export = Path(__file__).parent / "fixtures/exports/logits.onnx"
    done = subprocess.run([sys.executable, "-c", program, export], capture_output=True, text=True)
    assert done.stdout.strip() == "(40, 48) False", done.stderr
