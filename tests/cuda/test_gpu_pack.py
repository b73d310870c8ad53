"""scripts/gpu-pack, without the step in which pip fetches."""

import os
import subprocess
import sys
from importlib import metadata
from unittest import mock

import numpy as np
import pytest
import tifffile
from packaging.utils import canonicalize_name
from PIL import Image

from scripts.gpu import pack, packages
from scripts.gpu.data_slice import ENTRY_BYTES, SPARE_BYTES, write_slice
from segcli.config import compose
from segcli.data import open_dataset
from segcli.errors import UserError
from tests.conftest import TINY


@pytest.fixture(autouse=True)
def no_fetching(monkeypatch):
    monkeypatch.setattr(packages, "install", lambda pins, folder, *_: folder.mkdir())


def read(folder, *settings):
    return open_dataset(compose(settings, data_dir=folder).data)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*.*"))


@pytest.fixture
def packed(monkeypatch, tmp_path):
    """The version of each package that pip would be asked for."""

    def versions(*arguments):
        monkeypatch.setattr(packages, "install", install := mock.Mock())
        monkeypatch.setattr(pack, "copy_project", lambda folder, _: folder.mkdir())
        assert pack.main([*arguments, "--out", str(tmp_path / "pack.tar.xz")]) == 0
        return dict(pin.split("==") for pin in install.call_args.args[0])

    return versions


def test_a_machine_with_only_torch_gets_what_the_packages_need_too(packed):
    versions = packed()
    assert {"hydra-core", "omegaconf", "pyyaml", "numpy", "pillow", "timm"} <= versions.keys()
    assert not {"torch", "sympy", "pytest", "onnx", "importlib-resources"} & versions.keys()
    assert versions["torchvision"] == "0.26.0" and packed("--torch", "2.14.1")["torchvision"] == "0.29.1"


def test_what_the_machine_has_is_not_packed(packed, tmp_path):
    others = packed().keys() - {"hydra-core", "omegaconf", "platformdirs", "pyyaml", "numpy"}
    listing = tmp_path / "listing"
    listing.write_text(
        "\n".join([*others, "torch==2.11.0", "filelock", "Jinja2", "PyYAML==6.0", "numpy @ file:///x"])
    )
    found = packed("--has", str(listing), "--also", "pycocotools")
    assert found.keys() == {"hydra-core", "omegaconf", "platformdirs", "pycocotools"}
    listing.write_text("numpy==2.0")
    assert pack.main(["--has", str(listing)]) == 2


def test_the_pack_runs_on_its_own_files(tiny_data, tmp_path):
    assert pack.main(["--data", str(tiny_data), "--out", str(tmp_path / "pack.tar.xz")]) == 0
    subprocess.run(["tar", "xf", "pack.tar.xz"], cwd=tmp_path, check=True)
    root = tmp_path / pack.NAME
    where = "import segcli.conf as c, segcli.kernels as k; print(*c.__path__, *k.__path__)"
    finished = subprocess.run(
        ["bash", "-c", f'source {pack.NAME}/scripts/environment.sh; "$PYTHON" -S -P -c "{where}"'],
        cwd=tmp_path,
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
        text=True,
        check=True,
    )
    assert finished.stdout.split() == [str(root / "segcli" / name) for name in ("conf", "kernels")]
    assert read(root / "data").spec.classes == read(tiny_data).spec.classes


@pytest.mark.slow
def test_the_check_and_training_need_no_package_that_is_left_out(tiny_data, tmp_path):
    owners = metadata.packages_distributions().items()
    absent = [module for module, names in owners if canonicalize_name(names[0]) in packages.LEFT_OUT]
    assert {"onnx", "rasterio"} <= set(absent)
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "import scripts.gpu.parts, scripts.benchmarks.steps, segcli.cli; sys.exit(segcli.cli.main())"
    )
    train = "train", "--data", tiny_data, "--out", tmp_path / "run", "train.max_steps=2", *TINY
    subprocess.run([sys.executable, "-c", script, *train], cwd=pack.ROOT, check=True)
    assert (tmp_path / "run/report.html").is_file()


def test_a_pack_that_is_too_large_is_refused_and_the_last_one_kept(tmp_path, capsys):
    (out := tmp_path / "pack.tar.xz").write_text("the last one")
    assert pack.main(["--megabytes", "0.1", "--out", str(out)]) == 2
    assert "Raise --megabytes" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [out] and out.read_text() == "the last one"


@pytest.mark.parametrize("bands", [1, 5])
def test_a_slice_fills_its_room_with_the_same_pixels_and_labels(tmp_path, bands):
    random = np.random.default_rng(0)
    for split, count in (("train", 12), ("val", 4)):
        for kind in ("images", "masks"):
            (tmp_path / "all" / split / kind).mkdir(parents=True)
        for index in range(count):
            pixels = random.integers(60_000, size=(64, 64, bands), dtype=np.uint16)
            tifffile.imwrite(
                tmp_path / f"all/{split}/images/{index}.tif",
                pixels.squeeze(),
                photometric="minisblack",
                planarconfig="contig" if bands > 1 else None,
            )
            mask = random.choice(np.array([0, 70, 140, 210], np.uint8), (8, 8)).repeat(8, 0).repeat(8, 1)
            Image.fromarray(mask).save(tmp_path / f"all/{split}/masks/{index}.png")
    whole = read(tmp_path / "all", "data.ignore=70")
    assert write_slice(whole, tmp_path / "copy", 10**9) == {"train": 12, "val": 4}

    room = SPARE_BYTES + 8.5 * (size_of(tmp_path / "copy") / 16 + 2 * ENTRY_BYTES)
    assert write_slice(whole, tmp_path / "slice", room) == {"train": 6, "val": 2}
    assert size_of(tmp_path / "slice") < room
    for name, split in read(tmp_path / "slice").splits.items():
        for index, file in enumerate(split.names):
            original = whole.splits[name].load(int(file[-10:-4]))
            assert all(ours.equal(theirs) for ours, theirs in zip(split.load(index), original, strict=True))
    with pytest.raises(UserError, match="no room"):
        write_slice(whole, tmp_path / "none", 25_000)
