"""Trains and scores one run, from an empty cache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from scripts.scoring.results import DataSet, Result, Row
from scripts.scoring.table import OBJECT_F1, SCORES
from segcli import checkpoint
from segcli.config import compose
from segcli.data import open_dataset
from segcli.evaluation import evaluate
from segcli.evaluation.objects import Matching, ObjectScores
from segcli.training.learning.learner import cpu_has_bfloat16

PEERS = ("unet", "fpn")


def measure(row: Row, seed: int, data_set: DataSet, data: Path, out: Path) -> Result:
    folder = data / data_set.folder
    if data_set.every > 1:
        folder = _thinned(folder, data_set.every, out / row.data)
    settings = [*data_set.settings, *row.settings, f"train.time={row.time}", f"seed={seed}"]
    config = compose(settings, data_dir=folder)
    dataset, peak_gb = open_dataset(config.data), None
    if row.model in PEERS:
        from scripts.scoring.peers import train_peer

        peer, steps = train_peer(row.model, config, dataset)
    else:
        run = out / "-".join([*row.name.split(), str(seed)])
        shutil.rmtree(run, ignore_errors=True)
        peak_gb = _train([f"--data={folder}", f"--out={run}", f"model={row.model}", *settings])
        steps = checkpoint.load(run / checkpoint.LAST).step
    model = peer if row.model in PEERS else checkpoint.load(run).model
    split = "test" if "test" in dataset.splits else "val"
    images = dataset.splits[split]
    objects = ObjectScores(images, Matching())
    observe = objects.add if data_set.objects else None
    found = evaluate(model, images, dataset.spec, None, device=torch.device("cpu"), observe=observe)
    scores = {name: round(getattr(found, name), 4) for name in SCORES}
    if data_set.objects:
        scores[OBJECT_F1] = round(
            objects.of_class(dataset.spec.classes.index(data_set.objects))["objects"]["f1"], 4
        )
    name, vectors = torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()
    cpu = f"{name} with {vectors}{' and bfloat16' * cpu_has_bfloat16()}, {torch.get_num_threads()} threads"
    return Result(row.name, seed, cpu, torch.__version__.partition("+")[0], steps, peak_gb, split, scores)


def _train(arguments: list[str]) -> float:
    """Returns the peak of resident memory, in GB."""
    with TemporaryDirectory() as cache:
        command = [sys.executable, "-P", "-m", "segcli", "train", "device=cpu", *arguments]
        process = subprocess.Popen(command, stdout=sys.stderr, env=os.environ | {"SEGCLI_CACHE_DIR": cache})
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This run failed: segcli train {' '.join(arguments)}")
    return round(usage.ru_maxrss * 1024 / 1e9, 2)


def _thinned(camvid: Path, every: int, target: Path) -> Path:
    """A copy of a folder in CamVid's layout, with few of its training images and all of its test images."""
    shutil.rmtree(target, ignore_errors=True)
    for name, step in {"train": every, "trainannot": every, "test": 1, "testannot": 1}.items():
        (target / name).mkdir(parents=True)
        for file in sorted((camvid / name).iterdir())[::step]:
            shutil.copy(file, target / name)
    return target
