"""Seconds and peak memory of each command and Python function as a whole process, beside a release's.

    scripts/benchmark commands --release ../segcli-0.1.0 --data CamVid --work /tmp/commands --only export eval

Both sides take turns on checkpoints that the release trained. A command that is given the data starts from
an empty cache. Any other finds the scan of the data there, as it would after training. Needs Linux.
"""

import argparse
import compileall
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
IMAGES, MEGAPIXELS = 100, 12
# Long enough that their masks hold objects in realistic numbers.
MODELS = {
    "mobile": "train --data data --out mobile --time 20s model=mobile",
    "dinov2": "train --data data --out dinov2 --time 20s model=dinov2",
    "mobile.onnx": "export mobile --out mobile.onnx",
}
CASES = {
    "check": "check --data data",
    "train": "train --data data --out out/run model=mobile train.max_steps=50",
    "info": "info mobile",
    "compare": "compare mobile dinov2",
    "predict": "predict mobile images/000.jpg --out out",
    "predict-onnx": "predict mobile.onnx images/000.jpg --out out",
    "predict-dinov2": "predict dinov2 images/000.jpg --out out",
    "folder": "predict mobile images --out out",
    "folder-onnx": "predict mobile.onnx images --out out",
    "objects": "predict mobile images --objects --out out",
    "large": "predict mobile large.jpg --out out",
    "large-dinov2": "predict dinov2 large.jpg --out out",
    "eval": "eval mobile",
    "eval-dinov2": "eval dinov2",
    "tune": "tune mobile --class {target} --recall 0.5 --out out/tuned.safetensors",
    "suggest": "suggest mobile images",
    "audit": "audit --data data",
    "export": "export mobile --out out/model.onnx",
    "export-dinov2": "export dinov2 --out out/model.onnx",
    "py-check": "segcli.check('data')",
    "py-train": "segcli.train('data', out='out/run', settings={{'model': 'mobile', 'train.max_steps': 50}})",
    "py-predict": "segcli.load('mobile').predict('images/000.jpg')",
    "py-predict-onnx": "segcli.load('mobile.onnx').predict('images/000.jpg')",
    "py-objects": "[*map(segcli.load('mobile').objects, glob('images/*'))]",
    "py-large": "segcli.load('mobile').predict('large.jpg')",
    "py-eval": "segcli.load('mobile').evaluate()",
    "py-export": "segcli.load('mobile').export('out/model.onnx')",
}


def write_inputs(work: Path, data: Path | None) -> str:
    """Whichever of the data, the folder and the large image are missing. Gives a class to tune."""
    from PIL import Image

    from scripts.benchmarks.tiling import mosaic
    from scripts.generated_data import write_data
    from segcli.config.data import DataConfig
    from segcli.data import open_dataset

    if not (work / "data").exists():
        (work / "data").symlink_to(data.resolve()) if data else write_data(work / "data", IMAGES, IMAGES)
    elif data and not data.samefile(work / "data"):
        sys.exit(f"{work} was made from other data than {data}. Choose another --work.")
    split = open_dataset(DataConfig(root=str(work / "data"))).splits["train"]
    if not (work / "large.jpg").exists():
        (work / "images").mkdir(exist_ok=True)
        for number, index in zip(range(IMAGES), cycle(range(len(split)))):
            pixels = split.load(index)[0].permute(1, 2, 0).squeeze(2).numpy()
            Image.fromarray(pixels).save(work / f"images/{number:03}.jpg", quality=92)
        mosaic(sorted(work.glob("images/*")), MEGAPIXELS).save(work / "large.jpg", quality=92)
    return split.spec.classes[1]


def run(code: Path, case: str, work: Path, cache: Path) -> tuple[float, float]:
    """The seconds and the peak in GB of one process that runs the segcli in `code`."""
    script = f"import segcli; from glob import glob; {case}"
    command = [sys.executable, "-P", *(["-c", script] if "(" in case else ["-m", "segcli", *case.split()])]
    variables = os.environ | {"PYTHONPATH": str(code), "SEGCLI_CACHE_DIR": str(cache)}
    with (work / "log.txt").open("w") as log:
        began = time.perf_counter()
        process = subprocess.Popen(command, cwd=work, env=variables, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
    if process.returncode:
        sys.exit(f"`{case}` failed in {code}:\n{(work / 'log.txt').read_text()}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def measure(code: Path, case: str, work: Path, scanned: Path) -> tuple[float, float]:
    shutil.rmtree(work / "out", ignore_errors=True)
    (work / "out").mkdir()
    if "data" not in case:
        shutil.copytree(scanned, work / "out/cache")
    return run(code, case, work, work / "out/cache")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--release", type=Path, required=True, help="a checkout with its kernels built")
    parser.add_argument("--data", type=Path, help="8-bit images with labels (default: generated shapes)")
    parser.add_argument("--work", type=Path, help="keeps the inputs and models here, and uses those it finds")
    parser.add_argument("--only", nargs="*", choices=CASES, default=CASES, metavar="CASE", help="%(choices)s")
    parser.add_argument("--runs", type=int, default=1, help="of each case, for the median")
    options = parser.parse_args()
    sides = options.release.resolve(), ROOT
    for code in sides:  # As pip would have.
        if not (code / "segcli/__main__.py").is_file():
            parser.error(f"{code} is not a checkout of segcli.")
        compileall.compile_dir(code / "segcli", quiet=1)
    with tempfile.TemporaryDirectory(prefix="segcli-commands-") as scratch:
        (work := (options.work or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        # A child's peak memory starts at its parent's, so this process stays without torch.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            target = process.submit(write_inputs, work, options.data).result()
        scans = {code: Path(scratch, f"cache-{number}") for number, code in enumerate(sides)}
        for code, cache in scans.items():
            run(code, CASES["check"], work, cache)
        for name, command in MODELS.items():
            if not (work / name).exists():
                measure(sides[0], command, work, scans[sides[0]])
        print("| | Release, s | Now, s | Speed | Release, GB | Now, GB | Memory |\n|---|" + "--:|" * 6)
        for case in (CASES[name].format(target=target) for name in options.only):
            turns = [[measure(code, case, work, scans[code]) for code in sides] for _ in range(options.runs)]
            (before, old_peak), (now, peak) = np.median(turns, axis=0)
            speed = f"{before:.2f} | {now:.2f} | {before / now:.2f}×"
            print(
                f"| `{case}` | {speed} | {old_peak:.2f} | {peak:.2f} | {peak / old_peak:.2f}× |", flush=True
            )


if __name__ == "__main__":
    main()
