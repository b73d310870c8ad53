"""A simulated user paints on the largest mistake, with segcli's page and with ilastik's method.

python -m scripts.scoring.painting DATA    # DATA holds the folders of runs.yaml
"""

import json
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from skimage.feature import multiscale_basic_features
from skimage.measure import label
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import jaccard_score

from scripts.scoring.plots import BLUE, BOTTOM, ORANGE, TOP, WIDTH, _frame, _svg, _text
from scripts.scoring.results import read_runs
from scripts.scoring.strokes import stroke_in
from segcli.config import Config, compose
from segcli.data import Split, open_dataset
from segcli.labelling.page.learner import Learner
from segcli.report.charts import Axis

RESULTS, PLOT = Path(__file__).with_name("painting.jsonl"), Path(__file__).parents[2] / "docs/painting.svg"
SETS, SCORED_AFTER = ("CamVid", "leaves"), (5, 10, 20, 40, 100, 200)
STROKES_PER_IMAGE, SCORED_IMAGES = 5, 20
# ilastik's number of trees scores. A smaller forest shows the user the mistakes, as it is refitted so often.
TREES, GUIDING_TREES = 100, 10
SCORED_PIXELS = np.s_[::3, ::3]  # An odd step favours no method's own grid.
Example = tuple[np.ndarray, np.ndarray]  # RGB, and classes from 1, with 0 for void


class Page:
    name = "segcli label"

    def __init__(self, config: Config, size: tuple[int, int], classes: int) -> None:
        self.learner, self.classes = Learner(config, size), classes
        self.features = self.learner.tiles

    def learn(self, number: int, tiles: list, strokes: np.ndarray, scoring: bool) -> None:
        self.learner.see(str(number), tiles, strokes)
        self.learner.fit(self.classes, str(number))

    def predict(self, tiles: list, strokes: np.ndarray) -> np.ndarray:
        found = self.learner.predict(tiles, strokes)
        return strokes if found is None else found

    def test(self, tiles: list, size: tuple[int, ...]) -> np.ndarray:
        return self.predict(tiles, np.zeros(size, np.uint8))[SCORED_PIXELS]


class Forest:
    name = "random forest"

    def __init__(self) -> None:
        self.painted: dict[int, Example] = {}

    def features(self, pixels: np.ndarray) -> np.ndarray:
        return multiscale_basic_features(pixels, channel_axis=-1, workers=1)

    def learn(self, number: int, features: np.ndarray, strokes: np.ndarray, scoring: bool) -> None:
        self.painted[number] = features[strokes > 0], strokes[strokes > 0]
        self.forest = RandomForestClassifier(TREES if scoring else GUIDING_TREES, random_state=0)
        self.forest.fit(*map(np.concatenate, zip(*self.painted.values(), strict=True)))

    def predict(self, features: np.ndarray, strokes: np.ndarray) -> np.ndarray:
        return np.where(strokes > 0, strokes, self._classify(features))

    def test(self, features: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
        return self._classify(features[SCORED_PIXELS])

    def _classify(self, features: np.ndarray) -> np.ndarray:
        return self.forest.predict(features.reshape(-1, features.shape[2])).reshape(features.shape[:2])


def curve(
    method: Any, pool: Sequence[Example], scored: Sequence[Example], steps: Sequence[int]
) -> Iterator[tuple[int, float]]:
    random, painted = np.random.default_rng(0), 0
    features_of = cache(lambda index: method.features(scored[index][0]))
    for number, (pixels, truth) in enumerate(pool):
        features, strokes = method.features(pixels), np.zeros_like(truth)
        for _ in range(STROKES_PER_IMAGE):
            found = method.predict(features, strokes) if painted else strokes
            if painted == 1:  # With one class, the page shows nothing, and a forest shows that class.
                found = np.full_like(truth, strokes.max())
            mistakes = label(truth * (found != truth))
            stroke = stroke_in(mistakes == np.bincount(mistakes[mistakes > 0]).argmax(), random)
            strokes[stroke], painted = truth[stroke], painted + 1
            method.learn(number, features, strokes, scoring=painted in steps)
            if painted in steps:
                answers = [method.test(features_of(i), each[1].shape) for i, each in enumerate(scored)]
                truths = [each[1][SCORED_PIXELS] for each in scored]
                yield painted, mean_iou(np.stack(truths), np.stack(answers))
            if painted == max(steps):
                return


def mean_iou(truth: np.ndarray, found: np.ndarray) -> float:
    truth, found = truth[truth > 0], found[truth > 0]
    return float(jaccard_score(truth, found, labels=np.unique(truth), average="macro"))


def examples(split: Split, indices: np.ndarray) -> list[Example]:
    pairs = map(split.load, indices.tolist())
    return [(image.permute(1, 2, 0).numpy(), (mask + 1).numpy().astype(np.uint8)) for image, mask in pairs]


def prepared(name: str, data: Path, split: str) -> tuple[Page, list[Example], list[Example]]:
    """Random training images to paint, and evenly spaced ones of `split` to score."""
    data_set = read_runs()[0][name]
    config = compose(["model=dinov2", "device=cpu", *data_set.settings], data_dir=data / data_set.folder)
    dataset = open_dataset(config.data)
    train, held_out = dataset.splits["train"], dataset.splits[split]
    pool = examples(
        train, np.random.default_rng(0).permutation(len(train))[: max(SCORED_AFTER) // STROKES_PER_IMAGE]
    )
    scored = examples(held_out, np.linspace(0, len(held_out) - 1, SCORED_IMAGES).astype(int))
    return Page(config, train.sizes[0], len(dataset.spec.classes)), pool, scored


def plot(rows: list[dict]) -> Iterator[str]:
    for panel, data in enumerate(SETS):
        own = [row for row in rows if row["data"] == data]
        x = Axis.covering(0, max(SCORED_AFTER), 55 + panel * WIDTH // 2, (panel + 1) * WIDTH // 2 - 20)
        scores = [100 * row["miou"] for row in own]
        y = Axis.covering(min(scores), max(scores), BOTTOM, TOP)
        yield from _frame(x, x.ticks, y, f"{data}: test mIoU", "Strokes")
        for number, (method, colour) in enumerate([(Page.name, BLUE), (Forest.name, ORANGE)]):
            points = [
                f"{x.place(r['strokes'])},{y.place(100 * r['miou'])}" for r in own if r["method"] == method
            ]
            yield f'<polyline points="{" ".join(points)}" fill="none" stroke="{colour}" stroke-width="2"/>'
            yield _text(x.end - 4, BOTTOM - 28 + 18 * number, method, "end", colour)


def main(data: Path) -> None:
    rows = []
    for name in SETS:
        page, pool, scored = prepared(name, data, "test")
        for method in (page, Forest()):
            for strokes, miou in curve(method, pool, scored, SCORED_AFTER):
                rows.append({"data": name, "method": method.name, "strokes": strokes, "miou": round(miou, 4)})
                print(rows[-1], flush=True)
    RESULTS.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    PLOT.write_text(_svg(plot(rows)), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
