"""Times `segcli label` in Chromium, on generated 512×512 images, from an empty cache of features.

python -m scripts.benchmarks.labelling            # 40 images, of which 20 get strokes
python -m scripts.benchmarks.labelling --large    # 10,000 files, of which the first has 24 megapixels
"""

import os
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from PIL import Image, ImageDraw, ImageFilter

from scripts.benchmarks.browser import Painter, chromium, server

THINKING_SECONDS = 0.5  # between a person's actions
LOOKING_SECONDS = 2.0  # at the prediction, before Next


def stones(seed: int, size: tuple[int, int] = (512, 512)) -> Image.Image:
    """Pebbles on sand. One lies at the centre, and none along the top."""
    random, (width, height) = np.random.default_rng(seed), size
    sand = random.normal(0, 14, (height // 2, width // 2, 1)) + np.array([196, 180, 150])
    picture = Image.fromarray(sand.clip(0, 255).astype(np.uint8)).resize(size)
    for x, y in [*random.uniform((0.05, 0.3), (0.95, 0.95), (11, 2)), (0.5, 0.5)]:
        across, down = random.uniform(0.055, 0.1, 2) * height
        box = np.array([x * width - across, y * height - down, x * width + across, y * height + down])
        colour = random.integers(60, 110) + random.integers(0, 25, 3)
        for inset in np.linspace(0, 0.8 * min(across, down), 12):
            shade = tuple(int(value + 1200 * inset**0.5 / height**0.5 / 6) for value in colour)
            ImageDraw.Draw(picture).ellipse((box + inset * np.array([1, 1, -1, -1])).tolist(), shade)
    return picture.filter(ImageFilter.GaussianBlur(0.8))


def measure(folder: Path, images: int) -> dict[str, list[float]]:
    seconds = defaultdict(list)
    with chromium() as browser:
        page, began = browser.new_page(viewport={"width": 1280, "height": 720}), time.perf_counter()
        environment = os.environ | {"SEGCLI_CACHE_DIR": str(folder.with_name("cache"))}
        with server(folder, "--classes", "background,stone", env=environment) as (process, address):
            user = Painter(page, address)
            seconds["command to image"].append(time.perf_counter() - began)

            def stroke(key: str, height: float) -> float:
                time.sleep(THINKING_SECONDS)
                user.drag(key, [(x, height) for x in np.linspace(0.46, 0.54, 8)])
                return user.seconds("pointerup", "prediction", after="strokeAnswer")

            for number in range(images):
                stroke("1", 0.05), stroke("2", 0.5)
                user.predicted()
                if number == 0:
                    seconds["command to first prediction"].append(time.perf_counter() - began)
                    seconds["brush to prediction, first image"] += [
                        stroke("1", y) for y in (0.08, 0.11, 0.14)
                    ]
                time.sleep(LOOKING_SECONDS)
                page.keyboard.press("n")
                seconds["Next to image"].append(user.seconds("keydown", "picture"))
                seconds["Next to its prediction"].append(
                    user.seconds("keydown", "prediction", "pictureAnswer")
                )
            heights = np.linspace(0.03, 0.15, 10).tolist()
            seconds[f"brush to prediction, {images} painted"] += [stroke("1", y) for y in heights]
            page.keyboard.press("2")
            for number in range(6):
                user.drag("o", [(0.5 + number / 200, 0.5)])
                spent = user.seconds("pointerup", "labels", after="outlineAnswer")
                seconds["click to outline" if number else "first outline, with loading"].append(spent)
                time.sleep(THINKING_SECONDS)
            print(f"The server holds {psutil.Process(process.pid).memory_info().rss / 1e9:.2f} GB.")
    return seconds


def main(large: bool) -> None:
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "stones")).mkdir()
        for number in range(10_000 if large else 40):
            if number < 40:
                stones(number, (6000, 4000) if large and not number else (512, 512)).save(
                    folder / f"{number:05}.jpg"
                )
            else:
                os.link(folder / f"{number % 39 + 1:05}.jpg", folder / f"{number:05}.jpg")
        for name, values in measure(folder, 2 if large else 20).items():
            print(f"{name}: median {median(values):.2f} s, max {max(values):.2f} s, of {len(values)}")


if __name__ == "__main__":
    main("--large" in sys.argv)
