"""Trains each row for the same time, one after another, and prints its scores as a Markdown table."""

import argparse
import statistics
import subprocess
import sys
from pathlib import Path

import torch

from segcli import checkpoint
from segcli.config import compose
from segcli.data import open_dataset
from segcli.evaluation import Evaluation, evaluate

OURS = {
    "default": [],
    "mini-nll": ["model=mini", "loss=nll"],
    "mini-focal": ["model=mini", "loss=focal"],
    "basic": ["model=basic"],
}
PEERS = ("unet", "fpn")
TEST_SCORES = ("mean_iou", "pixel_accuracy", "mean_accuracy", "boundary_f1")


def run(row: str, seed: int, options: argparse.Namespace) -> tuple[int, dict[str, Evaluation]]:
    """The number of steps, and the scores on the validation and test splits that the data has."""
    settings = [*options.settings, f"train.time={options.time}", f"seed={seed}"]
    config = compose(settings, data_dir=options.data)
    dataset = open_dataset(config.data)
    if row in PEERS:
        from scripts.scoring.peers import train_peer

        peer, steps = train_peer(row, config, dataset)
    else:
        folder = options.out / f"{row}-{options.time}-{seed}"
        train = ["train", "--data", options.data, "--out", folder, *OURS[row], *settings]
        subprocess.run([sys.executable, "-P", "-m", "segcli", *train], check=True, stdout=sys.stderr)
        steps = checkpoint.load(folder / checkpoint.LAST).step
    model = peer if row in PEERS else checkpoint.load(folder).model
    return steps, {
        name: evaluate(model, split, dataset.spec, None, device=torch.device("cpu"), boundary=name == "test")
        for name, split in dataset.splits.items()
        if name != "train"
    }


def cell(results: list[dict[str, Evaluation]], split: str, score: str) -> str:
    """The mean over seeds, with the lowest and the highest."""
    values = [100 * getattr(result[split], score) for result in results if split in result]
    if not values:
        return "n/a"
    spread = f" ({min(values):.1f}–{max(values):.1f})" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.1f}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/accuracy", description=__doc__)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="for every row, such as data=camvid")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rows", nargs="+", choices=[*OURS, *PEERS], default=["default", *PEERS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--time", default="10m")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    options = parser.parse_args()
    print("| Row | Time | Seeds | Steps | Val mIoU | Test mIoU | G | C | BF |\n" + "|---" * 9 + "|")
    for row in options.rows:
        steps, results = zip(*(run(row, seed, options) for seed in options.seeds), strict=True)
        scores = [
            cell(list(results), "val", "mean_iou"),
            *(cell(list(results), "test", s) for s in TEST_SCORES),
        ]
        cells = [row, options.time, len(results), round(statistics.fmean(steps)), *scores]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
