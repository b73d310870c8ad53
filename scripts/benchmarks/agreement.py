"""How closely a run's ONNX export follows `segcli predict` on the run's validation images.

    scripts/benchmark agreement RUN [--images 20] [--openvino]

Each image is also tried "flat": overexposed and with black bars, so that large regions hold one value and
every pooling window in them is a tie.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import Tensor

from scripts.benchmarks.runtimes import in_openvino
from segcli import checkpoint
from segcli.data import DataSpec, Split, open_dataset
from segcli.evaluation.counting import confusion_matrix
from segcli.evaluation.scores import mean_of_known, ratio
from segcli.export import export
from segcli.prediction import Options, Segmenter, open_model


def flatten(image: Tensor, spec: DataSpec) -> Tensor:
    flat = (image.float() * 2).clamp(max=spec.pixel_max).to(image.dtype)
    bar = max(1, image.shape[1] // 8)
    flat[:, :bar] = flat[:, -bar:] = 0
    return flat


def with_openvino(path: Path, like: Segmenter) -> Segmenter:
    run = in_openvino(path)
    return replace(like, network=replace(like.network, run=lambda image: run(image.float().numpy())))


def measure(
    runtimes: dict[str, Segmenter], split: Split, label: str, change: Callable[[Tensor], Tensor]
) -> None:
    classes = len(split.spec.classes)
    confusions = {name: np.zeros((classes, classes), np.int64) for name in runtimes}
    equal: dict[str, list[float]] = {name: [] for name in runtimes}
    for index in range(len(split)):
        image, truth = split.load(index)
        masks = {name: runtime.mask(change(image)) for name, runtime in runtimes.items()}
        for name, mask in masks.items():
            confusions[name] += confusion_matrix(truth, mask, classes)
            equal[name].append(float((mask == masks["predict"]).double().mean()))
    pixels = np.prod(split.sizes, axis=1)
    for name, confusion in confusions.items():
        correct = confusion.diagonal()
        mean_iou = mean_of_known(ratio(correct, confusion.sum(0) + confusion.sum(1) - correct))
        share = np.average(equal[name], weights=pixels)
        print(
            f"{label:<10} {name:<12} {100 * mean_iou:7.3f} {share:13.4%} {min(equal[name]):12.4%}", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=int, help="use this many, evenly spread (default: all)")
    parser.add_argument("--openvino", action="store_true", help="run the file in OpenVINO too")
    arguments = parser.parse_args()

    loaded = checkpoint.load(arguments.run)
    split = open_dataset(loaded.config.data, loaded.spec).splits["val"]
    count = min(arguments.images or len(split), len(split))
    split = split.subset([index * len(split) // count for index in range(count)])
    with tempfile.TemporaryDirectory() as folder:
        path = export(loaded, Path(folder)).path
        runtimes = {
            "predict": open_model(loaded.path, "cpu", Options()),
            "onnxruntime": open_model(path, "cpu", Options()),
        }
        if arguments.openvino:
            runtimes["OpenVINO"] = with_openvino(path, runtimes["onnxruntime"])
        megabytes = path.stat().st_size / 1e6
        print(f"{loaded.config.model.name}, step {loaded.step}, images: {count}, {megabytes:.1f} MB")
    print(f"{'images':<10} {'runtime':<12} {'mIoU':>7} {'equal pixels':>13} {'worst image':>12}")
    measure(runtimes, split, "as stored", lambda image: image)
    measure(runtimes, split, "flat", lambda image: flatten(image, loaded.spec))


if __name__ == "__main__":
    main()
