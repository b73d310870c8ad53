"""Trains and scores one run, from an empty cache."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from PIL import Image

import segcli
from scripts.scoring.results import DataSet, Result, Row
from scripts.scoring.strokes import draw_strokes
from scripts.scoring.table import AREA, CALIBRATION, COUNT, INT8, OBJECT_F1, SCORES
from scripts.scoring.watershed import score_watershed
from segcli import checkpoint
from segcli.config import compose
from segcli.data import Split, open_dataset
from segcli.evaluation import evaluate
from segcli.evaluation.objects import Matching, ObjectScores
from segcli.features.cache import serve_from_cache
from segcli.models.vit import cpu_has_bfloat16

PEERS = ("unet", "fpn")


def measure(row: Row, seed: int, data_set: DataSet, data: Path, out: Path, release: Path | None) -> Result:
    folder = _folder(row, data_set, data, out)
    config = compose(_settings(row, seed, data_set), data_dir=folder)
    dataset, peak_gb, run = open_dataset(config.data), None, run_folder(row.name, seed, out)
    if row.model == "watershed":
        f1, error = score_watershed(dataset.splits["train"], dataset.splits["test"], data_set.objects or 1)
        return Result(
            row.name, seed, *machine(), 0, None, "test", {OBJECT_F1: round(f1, 4), COUNT: round(error, 4)}
        )
    features, spec = None, dataset.spec
    model: torch.nn.Module
    if row.model in PEERS:
        from scripts.scoring.peers import train_peer

        model, steps = train_peer(row.model, config, dataset)
    else:
        peak_gb = train(row, seed, data_set, data, out, release)
        model, steps = (ours := checkpoint.load(run).model), checkpoint.load(run / checkpoint.LAST).step
        spec = replace(spec, scale=checkpoint.load(run).spec.scale)  # The objects' sizes may have chosen it.
        ours.prefer_16_bits(bfloat16=False)  # as `eval` does
        serve_from_cache(ours)  # Several rows score the same images with the same encoder.
        if (chosen := checkpoint.load(run).config.model).patch:
            features = f"{str(chosen.encoder).split('_')[1]}, {chosen.patch}"
    split = "test" if "test" in dataset.splits else "val"
    images = dataset.splits[split]
    objects = ObjectScores(images, Matching())
    observe = objects.add if data_set.objects else None
    found = evaluate(model, images, spec, None, device=torch.device("cpu"), observe=observe)
    scores = {name: round(getattr(found, name), 4) for name in SCORES}
    scores[CALIBRATION] = round(found.confidence.error, 4)
    if row.int8:
        quantised = segcli.load(segcli.load(run).export(int8=True))
        scores[INT8] = round(quantised.evaluate(folder, split)["mean_iou"], 4)
    if data_set.objects:
        of_class = objects.of_class(data_set.objects)
        scores[OBJECT_F1], scores[AREA] = round(of_class["objects"]["f1"], 4), round(of_class["area_bias"], 4)
        scores[COUNT] = round(of_class["count_bias"], 4)
    return Result(row.name, seed, *machine(), steps, peak_gb, split, scores, bool(release), features)


def machine() -> tuple[str, str]:
    """The processor, and the version of torch."""
    name, vectors = torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()
    cpu = f"{name} with {vectors}{' and bfloat16' * cpu_has_bfloat16()}, {torch.get_num_threads()} threads"
    return cpu, torch.__version__.partition("+")[0]


def train(row: Row, seed: int, data_set: DataSet, data: Path, out: Path, release: Path | None) -> float:
    """Returns the peak of resident memory, in GB."""
    folder, settings = _folder(row, data_set, data, out), _settings(row, seed, data_set)
    run = run_folder(row.name, seed, out)
    shutil.rmtree(run, ignore_errors=True)
    if data_set.strokes:
        whole = open_dataset(compose(settings, data_dir=folder).data).splits["train"]
        folder = _in_strokes(whole, out / f"{row.data} drawn", data_set.strokes)
        settings += ["data.partial=true", "data.ignore=auto"]
    settings += [f"--teacher={run_folder(row.teacher, 0, out)}"] if row.teacher else []
    settings += [f"--unlabelled={data / data_set.folder / 'train'}"] * row.unlabelled
    arguments = [f"--data={folder}", f"--out={run}", f"model={row.model}", *settings]
    with TemporaryDirectory() as cache:
        command = [sys.executable, "-P", "-m", "segcli", "train", "device=cpu", *arguments]
        code = {"PYTHONPATH": str(release or Path(segcli.__file__).parents[1]), "SEGCLI_CACHE_DIR": cache}
        process = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | code)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This run failed: segcli train {' '.join(arguments)}")
    return round(usage.ru_maxrss * 1024 / 1e9, 2)


def run_folder(row: str, seed: int, out: Path) -> Path:
    return out / "-".join([*(word.lstrip("-") for word in row.split()), str(seed)])


def _settings(row: Row, seed: int, data_set: DataSet) -> list[str]:
    return [*data_set.settings, *row.settings, f"train.time={row.time}", f"seed={seed}"]


def _folder(row: Row, data_set: DataSet, data: Path, out: Path) -> Path:
    whole = data / data_set.folder
    return _thinned(whole, data_set.every, out / row.data) if data_set.every > 1 else whole


def _thinned(source: Path, every: int, target: Path) -> Path:
    """A copy of a data folder, with few of its training images and all of its test images."""
    shutil.rmtree(target, ignore_errors=True)
    for pattern, step in {"train*/**/": every, "test*/**/": 1}.items():
        for folder in source.glob(pattern):
            copy = target / folder.relative_to(source)
            copy.mkdir(parents=True, exist_ok=True)
            for file in sorted(filter(Path.is_file, folder.iterdir()))[::step]:
                shutil.copy(file, copy)
    return target


def _in_strokes(split: Split, target: Path, per_class: int) -> Path:
    shutil.rmtree(target, ignore_errors=True)
    random = np.random.default_rng(0)
    for index, name in enumerate(split.names):
        image, mask = split.load(index)
        pictures = {
            "images": image.permute(1, 2, 0).numpy(),
            "masks": draw_strokes(mask.numpy(), random, per_class),
        }
        for kind, pixels in pictures.items():
            (target / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(target / kind / f"{Path(name).stem}.png")
    return target
