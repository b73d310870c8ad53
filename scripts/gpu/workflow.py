"""Whole commands on a device, as a user types them. All weights start random."""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from scripts.generated_data import write_data

DEFAULT_MODEL = "model=dinov2", "model.pretrained=false"
DISCS_SIDE, DISCS_RADIUS, DISCS_PER_IMAGE = 96, 9, 8


def segcli(*arguments: object) -> str:
    command = [sys.executable, "-P", "-m", "segcli", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def _history(device: str, *arguments: object) -> list[dict[str, float]]:
    """Trains, and returns the figures of each validation."""
    with tempfile.TemporaryDirectory() as folder:
        segcli("train", f"device={device}", *arguments, "--out", run := Path(folder, "run"))
        return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def converge(device: str, data: Path) -> None:
    """The paper's rate never decays, so its validation scores swing. Its training loss must settle lower."""
    history = _history(device, "--data", data, "experiment=paper_basic", "train.time=7m")
    first, last = history[0]["train_loss"], history[-1]["train_loss"]
    best = max(line["mean_iou"] for line in history)
    print(f"Training loss: {first:.3f}, and {last:.3f} at step {history[-1]['step']}. Best mIoU: {best:.3f}.")
    assert last < first / 2, "the loss did not halve"


def train_as_on_cpu(device: str, data: Path) -> None:
    # Unless it is stated, a GPU enlarges the batch.
    settings = "model=mini", "train.max_steps=400", "train.batch_size=8"
    here, on_cpu = (_history(name, "--data", data, *settings)[-1]["mean_iou"] for name in (device, "cpu"))
    print(f"mIoU after the same steps: {here:.3f} on {device}, and {on_cpu:.3f} on the CPU.")
    assert abs(here - on_cpu) < 0.04, "that is more than rounding and other crops explain"


def train_mini(device: str) -> None:
    history = _history(device, "train.max_steps=200")
    first, last = history[0]["train_loss"], history[-1]["loss"]
    print(f"Mean training loss up to the first validation: {first:.3f}. Last validation loss: {last:.3f}.")
    assert last < first, "the loss did not fall"


def segment_shapes(device: str, steps: int = 600, settings: tuple[str, ...] = DEFAULT_MODEL) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        write_data(Path(scratch, "data"), train_images=32, val_images=4)
        score = _train_to_predict(Path(scratch), device, steps, settings, "mean_iou")
    assert score > 0.5, "the model has not learnt the shapes"


def count_discs(device: str, steps: int = 600, settings: tuple[str, ...] = DEFAULT_MODEL) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        _write_discs(Path(scratch, "data"), {"train": 32, "val": 4})
        score = _train_to_predict(Path(scratch), device, steps, settings, "object_f1", "--objects")
        with Path(scratch, "results/objects/objects.csv").open(encoding="utf-8-sig") as table:
            count = len(list(csv.DictReader(table)))
    print(f"predict finds {count} of {4 * DISCS_PER_IMAGE} discs.")
    # Connected parts would give half as many.
    assert score > 0.75 and 0.75 < count / (4 * DISCS_PER_IMAGE) < 1.25, "touching discs are not told apart"


def _train_to_predict(
    folder: Path, device: str, steps: int, settings: tuple[str, ...], score: str, *flags: str
) -> float:
    """Trains, resumes, scores and predicts. Returns the `score`, which must be the CPU's too."""
    data, run, results = (folder / name for name in ("data", "run", "results"))
    segcli(
        "train", "--data", data, "--out", run, f"device={device}", f"train.max_steps={steps // 2}", *settings
    )
    resumed = json.loads(segcli("train", "--out", run, "--resume", f"train.max_steps={steps}", "--json"))
    assert resumed["step"] == steps, f"the resumed run ended at step {resumed['step']}"
    here, on_cpu = (
        json.loads(segcli("eval", run, f"device={name}", "--json", *flags))[score] for name in (device, "cpu")
    )
    print(f"{score}: {here:.3f} on {device}, and {on_cpu:.3f} on the CPU.")
    assert abs(here - on_cpu) < 0.02, "the devices score differently"
    segcli("predict", run, data / "images/val", "--out", results, "--device", device, *flags)
    assert len(list(results.glob("*.png"))) == len(list((data / "images/val").iterdir())), "masks are missing"
    return float(here)


def _write_discs(root: Path, counts: dict[str, int]) -> None:
    """A pair of overlapping discs in each quarter, with masks of object numbers."""
    random, grid = np.random.default_rng(0), np.moveaxis(np.mgrid[:DISCS_SIDE, :DISCS_SIDE], 0, -1)
    quarters = DISCS_SIDE * (0.25 + 0.5 * np.array([[0, 0], [0, 1], [1, 0], [1, 1]]))
    for split, count in counts.items():
        for index in range(count):
            middles, angles = quarters + random.uniform(-5, 5, (4, 2)), random.uniform(0, np.pi, 4)
            arms = 0.85 * DISCS_RADIUS * np.stack([np.sin(angles), np.cos(angles)], 1)
            centres = random.permutation(np.concatenate([middles - arms, middles + arms]))
            distances = np.linalg.norm(grid[:, :, None] - centres, axis=-1) / DISCS_RADIUS
            nearest = distances.min(-1)
            image = np.where(nearest < 1, 220 - 90 * nearest**2, 40) + random.normal(0, 6, nearest.shape)
            mask = np.where(nearest < 1, distances.argmin(-1) + 1, 0)
            for kind, array in (("images", image.clip(0, 255)), ("masks", mask)):
                (folder := root / kind / split).mkdir(parents=True, exist_ok=True)
                Image.fromarray(array.astype(np.uint8)).save(folder / f"{index:03}.png")
