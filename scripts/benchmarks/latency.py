"""The time from a 360×480 image to its full-size mask, as a ratio to YOLO26n-sem's in the same run.

    scripts/benchmark latency [MODEL ...] [--out latency.jsonl]

A MODEL is a run, a checkpoint, an ONNX export, or a model's name, which is built untrained. By default,
every model is timed. YOLO26n-sem is built untrained too, and needs the `yolo` extra.
"""

import argparse
import json
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

from scripts.benchmarks.runtimes import RUNTIMES, Run
from segcli import checkpoint, console, onnx_file
from segcli.config import compose
from segcli.config.cards import cards
from segcli.data import DataSpec, shapes
from segcli.errors import UserError
from segcli.export import int8, onnx_format
from segcli.export.onnx_edits import end_in_mask
from segcli.export.onnx_ops import OPSET
from segcli.export.tracing import quietly
from segcli.prediction.predictor import is_onnx

HEIGHT, WIDTH, CLASSES = 360, 480, 11
PEER, PEER_HEIGHT = "YOLO26n-sem", 384  # It takes only multiples of 32.
QUANTISED = ("mini", "mobile", "resnet18")  # The others are too slow for a small machine even in int8.
WARMING_SECONDS = 0.1


class Contender(NamedTuple):
    model: str
    precision: str
    file: Path


def export_peer(folder: Path) -> Contender:
    """As Ultralytics exports it: of a fixed size, with batch norm folded, and ending in the mask."""
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(folder)
    )
    from ultralytics.nn.tasks import SemanticSegmentationModel

    model = (
        SemanticSegmentationModel("yolo26n-sem.yaml", nc=CLASSES, verbose=False).eval().fuse(verbose=False)
    )
    head, file = model.model[-1], folder / "peer.onnx"
    head.export, head.format = True, "onnx"
    with quietly():
        example = (torch.zeros(1, 3, PEER_HEIGHT, WIDTH),)
        torch.onnx.export(
            model, example, file, input_names=[onnx_file.INPUT], opset_version=OPSET, dynamo=False
        )
    return Contender(PEER, "float32", file)


def untrained(name: str, images: torch.Tensor) -> checkpoint.Checkpoint:
    config = compose([f"model={name}", "model.pretrained=false"])
    spec = DataSpec(tuple(map(str, range(CLASSES))), ((0, 0, 0),) * CLASSES, 3, (128,) * 3, (64,) * 3)
    model = checkpoint.build_model(config, spec, pretrained=False)
    with torch.no_grad():
        model(
            images[..., :96, :96]
        )  # Batch norm's statistics move, so that no bias is 0 and can be left out.
    return checkpoint.Checkpoint(config, spec, model.state_dict())


def export_ours(source: str, file: Path, images: torch.Tensor, any_size: bool) -> Iterator[Contender]:
    """An ONNX file is timed as it is, but for ending in a mask."""
    if is_onnx(Path(source)):
        given = onnx_file.load(source)
        shutil.copyfile(given.path, file)
        if given.output != onnx_file.MASK:
            end_in_mask(file)
        yield Contender(
            given.path.name, "int8" if b"DequantizeLinear" in file.read_bytes() else "float32", file
        )
        return
    loaded = untrained(source, images) if source in cards() else checkpoint.load(source)
    if loaded.spec.channels != 3:
        raise UserError(f"{source} does not take RGB images. Time it with `segcli export`.")
    onnx_format.write(loaded, file, {}, None if any_size else (HEIGHT, WIDTH))
    end_in_mask(file)
    yield Contender(loaded.config.model.title, "float32", file)
    if loaded.config.model.name in QUANTISED:
        quantised = Path(shutil.copyfile(file, file.with_suffix(".int8.onnx")))
        int8.quantise(quantised, partial(images.split, 1))  # The ranges do not change the time.
        yield Contender(loaded.config.model.title, "int8", quantised)


def segment(contender: Contender, run: Run, photo: np.ndarray) -> np.ndarray:
    """From H×W×3 bytes to H×W classes."""
    image = photo.transpose(2, 0, 1)[None]
    if contender.model != PEER:
        return run(image.astype(np.float32, order="C"))[0]
    padded = np.zeros((1, 3, PEER_HEIGHT, WIDTH), np.float32)
    np.multiply(image, np.float32(1 / 255), out=padded[:, :, :HEIGHT])
    return run(padded)[0, :HEIGHT]


def warm_seconds(run: Run, photo: np.ndarray) -> float:
    """The time of the last of a few calls. The earlier ones refill the caches that other models emptied."""
    end = time.perf_counter() + WARMING_SECONDS
    while True:
        started = time.perf_counter()
        run(photo)
        if (finished := time.perf_counter()) > end:
            return finished - started


def measure(contenders: list[Contender], runtime: str, photo: np.ndarray, turns: int) -> list[dict[str, Any]]:
    """The contenders take turns. The first is the one that the ratios refer to."""
    runs = [partial(segment, each, RUNTIMES[runtime](each.file)) for each in contenders]
    assert all(run(photo).shape == (HEIGHT, WIDTH) for run in runs)
    times = [[warm_seconds(run, photo) for run in runs] for _ in range(turns)]
    seconds, processor = np.median(times, axis=0).tolist(), torch.cpu.get_capabilities()["cpu_name"]
    return [
        {
            "model": contender.model,
            "precision": contender.precision,
            "runtime": runtime,
            "milliseconds": round(1000 * own, 2),
            "ratio": round(own / seconds[0], 3),
            "megabytes": round(contender.file.stat().st_size / 1e6, 2),
            "processor": f"{processor} with {torch.backends.cpu.get_cpu_capability()}",
            "threads": torch.get_num_threads(),
        }
        for contender, own in zip(contenders, seconds, strict=True)
    ]


def print_table(by_runtime: list[list[dict[str, Any]]]) -> None:
    print("| Model | Precision | MB |", *(f"{runtime}, ms | Ratio |" for runtime in RUNTIMES))
    print("|---|---|--:|" + "--:|--:|" * len(RUNTIMES))
    for rows in zip(*by_runtime, strict=True):
        first = rows[0]
        name = first["model"] if first["model"] == PEER else f"`{first['model']}`"
        times = (f"{row['milliseconds']:.1f} | {row['ratio']:.2f} |" for row in rows)
        print(f"| {name} | {first['precision']} | {first['megabytes']:.1f} |", *times)
    print(f"\n{first['processor']}, threads: {first['threads']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(cards()), metavar="MODEL")
    parser.add_argument("--threads", type=int, default=2, help="default: 2")
    parser.add_argument("--turns", type=int, default=9, help="of which the median counts (default: 9)")
    parser.add_argument("--any-size", action="store_true", help="export without --size 360x480")
    parser.add_argument("--out", type=Path, help="write the rows to this file, as JSON lines")
    arguments = parser.parse_args()
    if find_spec("ultralytics") is None:
        raise UserError(f"{PEER} needs ultralytics, which is under the AGPL: pip install -e '.[yolo]'")
    torch.set_num_threads(arguments.threads)
    photos = np.stack([shapes.draw(index, WIDTH)[0][:HEIGHT] for index in range(2)])
    images = torch.from_numpy(photos).permute(0, 3, 1, 2).float().contiguous()

    with TemporaryDirectory() as folder:
        contenders = [export_peer(Path(folder))]
        for number, source in enumerate(arguments.models):
            console.note(f"Exporting {source}")
            contenders += export_ours(source, Path(folder, f"{number}.onnx"), images, arguments.any_size)
        console.note("Timing")
        by_runtime = [measure(contenders, runtime, photos[0], arguments.turns) for runtime in RUNTIMES]
    print_table(by_runtime)
    if arguments.out:
        lines = (f"{json.dumps(row)}\n" for rows in by_runtime for row in rows)
        arguments.out.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        raise SystemExit(f"error: {error}") from None
