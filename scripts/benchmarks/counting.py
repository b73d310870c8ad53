"""From a 512×512 image to its objects, beside the untrained network of Cellpose 3 alone.

pip install --no-deps --target cellpose3 'cellpose<4'
PYTHONPATH=cellpose3 scripts/benchmark counting IMAGE runs/small runs/small/model-int8.onnx
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from cellpose.resnet_torch import CPnet
from PIL import Image
from torch.utils.mkldnn import to_mkldnn

import segcli

SIDE, ROUNDS = 512, 9


def cellpose_networks() -> dict[str, Callable[[], object]]:
    """Its default on a CPU is the first. The image passes whole, which is less work than its tiles are."""
    plain, fast = (CPnet([2, 32, 64, 128, 256], 3, sz=3, mkldnn=mkldnn).eval() for mkldnn in (False, True))
    image = torch.rand(1, 2, SIDE, SIDE)
    return {"Cellpose 3, MKL-DNN": partial(to_mkldnn(fast), image), "Cellpose 3": partial(plain, image)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image", help="of the kind that the models have learnt; it is mirrored out or cut")
    parser.add_argument("models", nargs="+", help="runs or ONNX files that tell objects apart")
    arguments = parser.parse_args()
    pixels = np.atleast_3d(np.asarray(Image.open(arguments.image)))
    pixels = np.pad(pixels, [(0, SIDE), (0, SIDE), (0, 0)], "symmetric")[:SIDE, :SIDE]
    ours = {model: partial(segcli.load(model, device="cpu").numbers, pixels) for model in arguments.models}
    contenders = cellpose_networks() | ours
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with torch.no_grad():
        for _ in range(ROUNDS):
            for name, run in contenders.items():
                started = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(each) for name, each in times.items()}
    peer = min(seconds for name, seconds in medians.items() if name not in ours)
    print("| | Objects | Milliseconds | Times as fast as the faster Cellpose |\n|---|--:|--:|--:|")
    for name, seconds in medians.items():
        objects = ours[name]().max() if name in ours else ""
        print(f"| {name} | {objects} | {1000 * seconds:.0f} | {peer / seconds:.1f} |")


if __name__ == "__main__":
    main()
