"""Peak memory, time per pixel, and agreement with the whole image, of `segcli predict` on large images.

    scripts/benchmark tiling RUN --images PHOTOS --megapixels 3 12 48
    scripts/benchmark tiling vgg16 --megapixels 48 -- --flip --probabilities

A model's name in place of RUN means an untrained one with 20 classes, which serves for memory and time.
What follows `--` goes to `segcli predict`. Each size runs in a fresh process. Needs Linux.
"""

import argparse
import contextlib
import itertools
import math
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from segcli import checkpoint, cli
from segcli.config import compose
from segcli.config.cards import cards
from segcli.data import DataSpec, shapes
from segcli.data.classes.colors import default_color
from segcli.prediction.inputs import images_in

CLASSES = 20


def untrained(name: str, path: Path) -> Path:
    config = compose([f"model={name}", "model.pretrained=false"])
    names, colors = tuple(map(str, range(CLASSES))), tuple(map(default_color, range(CLASSES)))
    spec = DataSpec(names, colors, 3, (128.0,) * 3, (64.0,) * 3)
    weights = checkpoint.build_model(config, spec, pretrained=False).state_dict()
    checkpoint.save(checkpoint.Checkpoint(config, spec, weights), path)
    return path


def mosaic(photos: list[Path], megapixels: float) -> Image.Image:
    """The photos side by side at their own scale, in a 4:3 picture."""
    height = round(math.sqrt(megapixels * 1e6 * 3 / 4))
    picture = Image.new("RGB", (height * 4 // 3, height))
    across, down = Image.open(photos[0]).size
    corners = itertools.product(range(0, picture.width, across), range(0, picture.height, down))
    for corner, photo in zip(corners, itertools.cycle(photos)):
        picture.paste(Image.open(photo), corner)
    return picture


def _predict_here(arguments: list[str]) -> tuple[float, float]:
    started = time.process_time()
    try:
        with contextlib.redirect_stdout(None):
            cli.main(["predict", *arguments])
    except SystemExit as ended:
        if ended.code:
            raise
    return time.process_time() - started, peak_gigabytes()


def peak_gigabytes() -> float:
    # Not getrusage, whose peak starts at that of the parent process.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


def predict(model: Path, image: Path, out: Path, options: list[str]) -> tuple[float, float, np.ndarray]:
    """The CPU seconds, the process's peak memory in GB, and the mask."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        arguments = [str(model), str(image), "--out", str(out), "--device", "cpu", *options]
        seconds, peak = process.submit(_predict_here, arguments).result()
    return seconds, peak, np.asarray(Image.open(out / f"{image.stem}.png"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--images", type=Path, help="photos for the mosaic (default: generated shapes)")
    parser.add_argument("--megapixels", type=float, nargs="+", default=[3, 12, 48])
    parser.add_argument("--whole-up-to", type=float, default=6, help="largest size to predict whole too")
    own = list(itertools.takewhile(lambda word: word != "--", sys.argv[1:]))
    arguments, options = parser.parse_args(own), sys.argv[len(own) + 2 :]

    with tempfile.TemporaryDirectory() as temporary:
        folder, model = Path(temporary), Path(arguments.model)
        if arguments.model in cards():
            model = untrained(arguments.model, folder / "model.safetensors")
        if arguments.images is None:
            shapes.write_folder(folder / "shapes", 50, 128)
        photos = images_in(arguments.images or folder / "shapes" / "images")
        print("megapixels  peak GB  CPU s/MP  whole: peak GB  CPU s/MP  equal pixels")
        for megapixels in arguments.megapixels:
            image = folder / f"{megapixels}.jpg"
            mosaic(photos, megapixels).save(image, quality=92)
            seconds, peak, tiled = predict(model, image, folder / "tiled", options)
            line = f"{megapixels:10g}  {peak:7.2f}  {seconds / megapixels:8.2f}"
            if megapixels <= arguments.whole_up_to:
                seconds, peak, whole = predict(model, image, folder / "whole", [*options, "--tile", "0"])
                line += f"  {peak:14.2f}  {seconds / megapixels:8.2f}  {np.mean(tiled == whole):12.4%}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
