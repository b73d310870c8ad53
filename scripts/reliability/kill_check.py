"""Kill a training with SIGKILL at random moments, and fail unless it ends exactly as one never stopped.

Every other kill is aimed at a file that is being written. Each restart draws a new number of loader workers.
"""

import argparse
import json
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from scripts.reliability.processes import Child, wait_until
from segcli import checkpoint, cli
from segcli.data import shapes
from segcli.files import PARTIAL_PREFIX

SETTINGS = (
    *("model=mini", "model.widths=[8,16]", "device=cpu", "augment.rotate=true", "loss.num_gradients=500"),
    *("train.batch_size=3", "train.crop=32", "train.accumulate=2", "train.average=0.9"),
    *("train.max_steps=120", "train.val_every=10", "train.save_every=3"),
)


def differences(run: Path, reference: Path) -> list[str]:
    """What differs between two runs: bits of their checkpoints, or any metric but the time."""
    found = []
    for name in (checkpoint.BEST, checkpoint.LAST):
        ours, theirs = (_bits(checkpoint.load(folder / name)) for folder in (run, reference))
        found += [f"{name}: {key}" for key in sorted(ours | theirs) if ours.get(key) != theirs.get(key)]
    if _metrics(run) != _metrics(reference):
        found.append("metrics.jsonl")
    if sorted(path.name for path in run.iterdir()) != sorted(path.name for path in reference.iterdir()):
        found.append("the list of files")
    return found


def _bits(saved: checkpoint.Checkpoint) -> dict[str, object]:
    tensors = saved.weights | saved.training
    return {"step": saved.step} | {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def _metrics(run: Path) -> list[dict[str, object]]:
    return [json.loads(line) | {"seconds": 0} for line in (run / "metrics.jsonl").read_text().splitlines()]


def _partial_files(run: Path) -> set[Path]:
    return set(run.glob(f"{PARTIAL_PREFIX}*"))


def _start(run: Path, settings: Sequence[str], workers: int) -> Child:
    """Once the run has begun, `--resume` gets no setting but the number of workers."""
    given = ["--resume"] if (run / "config.yaml").exists() else settings
    return Child(cli.main, ["train", f"--out={run}", *given, f"train.workers={workers}"])


def _finish(run: Path, settings: Sequence[str]) -> None:
    with _start(run, settings, 0) as child:
        if child.wait():
            raise RuntimeError(f"The training failed:\n{child.output}")


def _kill_once(run: Path, settings: Sequence[str], delay: float, aimed: bool, workers: int) -> str | None:
    """Where the kill landed, or None if the run came to its end first."""
    old = _partial_files(run)
    with _start(run, settings, workers) as child:
        deadline = time.monotonic() + delay
        wait_until(lambda: time.monotonic() > deadline or not child.running(), "the moment", 0.001)
        if aimed:
            wait_until(lambda: _partial_files(run) - old or not child.running(), "a write", 0.0002)
        child.kill()
        if child.wait() == 0:
            return None
        if child.wait() != -signal.SIGKILL:
            raise RuntimeError(f"The training failed:\n{child.output}")
        wait_until(lambda: not child.session(), "the loader processes to end")
        began = "\nrun  " in child.output
    for name in (checkpoint.BEST, checkpoint.LAST):
        if (run / name).exists():
            checkpoint.load(run / name)
    if partial := _partial_files(run) - old:
        return "while writing a checkpoint" if partial.pop().suffix == ".safetensors" else "in another write"
    return "while training or validating" if began else "during set-up"


def check(scratch: Path, kills: int, seed: int, extra: Sequence[str] = ()) -> tuple[Counter[str], list[str]]:
    """Where the kills landed, and what differs from the run that was left alone."""
    settings = [f"--data={shapes.write_folder(scratch / 'data', 20, 48)}", *SETTINGS, *extra]
    with Child(int) as warm_up:  # so that the imports do not count as the run's time
        warm_up.wait()
    started = time.monotonic()
    _finish(scratch / "reference", settings)
    duration = time.monotonic() - started

    chance, runs = random.Random(seed), [scratch / "run-1"]
    landed: Counter[str] = Counter()
    while landed.total() < kills:
        delay, aimed = chance.uniform(0, duration / 2), landed.total() % 2 == 1
        if place := _kill_once(runs[-1], settings, delay, aimed, chance.randrange(3)):
            landed[place] += 1
        else:
            runs.append(scratch / f"run-{len(runs) + 1}")
            duration *= 0.9  # the reference may have been slowed down by other work
    _finish(runs[-1], settings)
    return landed, [f"{run.name}: {what}" for run in runs for what in differences(run, scratch / "reference")]


def main() -> int:
    parser = argparse.ArgumentParser("scripts/kill-check", description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0, help="for the moments and the numbers of workers")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="passed to `segcli train`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="segcli-kills-") as scratch:
        landed, found = check(Path(scratch), options.kills, options.seed, options.settings)
        runs = len(list(Path(scratch).glob("run-*")))
    print(f"{landed.total()} kills over {runs} runs:")
    for place, count in landed.most_common():
        print(f"{count:5} {place}")
    if found:
        print("FAILED. These differ from the run that was never stopped:", *found, sep="\n  ")
        return 1
    print("Weights, optimiser state and metrics are bit-identical to those of a run that was never stopped.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
