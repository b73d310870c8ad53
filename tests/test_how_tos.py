"""Runs the commands of the how-tos on generated data."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import shapely.geometry
from skimage.measure import label

import segcli
from tests.conftest import TINY
from tests.data.helpers import save
from tests.labelling.test_audit import ENCODER
from tests.objects.helpers import disc, placed, rows, touching_pairs

DOCS = Path(__file__).parents[1] / "docs"
CENTRES = [(12, 12), (36, 14), (22, 36)]


def scene(seed):
    """Three bright discs of about 113 pixels."""
    random = np.random.default_rng(seed)
    mask = sum(disc(*(centre + random.integers(-3, 4, 2)), 6, (48, 48)) for centre in CENTRES).astype(
        np.uint8
    )
    return random.integers(0, 90, (48, 48, 3), dtype=np.uint8) + mask[..., None] * 150, mask


@pytest.fixture
def follow(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(page, steps=80):
        blocks = re.findall(
            r"^```sh\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
        )
        for line in "".join(blocks).splitlines():
            program, command, *arguments = shlex.split(line, comments=True)
            quick = {"train": [*TINY, f"train.max_steps={steps}", "train.lr=0.01"], "audit": ENCODER}
            done = cli(command, *arguments, *quick.get(command, []))
            assert (program, done.code) == ("segcli", 0), f"{line}\n{done.err}"

    return run


def write_set(root, splits, name, suffix=".png", **options):
    for number, split in enumerate(splits):
        image, mask = scene(number)
        save(Path(root, split, "images", f"{number}{suffix}"), image, **options)
        save(Path(root, split, "masks", f"{number}.png"), mask)
    save(Path(root, "classes.txt"), f"background\n{name}\n")


def test_counting_defects(follow):
    write_set("parts", ["train"] * 6 + ["val", "test"] * 2, "pore")
    save(Path("new-parts/a.png"), scene(99)[0])
    follow("how-to/defects.md")
    assert [row["count"] for row in rows("results/objects/summary.csv")] == ["3"]


def test_measuring_in_micrometres(follow):
    calibration = {"imagej": True, "resolution": (2, 2), "metadata": {"unit": "um"}}
    write_set("micrographs", [""] * 9, "cell", ".tif", **calibration)
    save(Path("slides/a.tif"), scene(99)[0], **calibration)
    follow("how-to/micrographs.md")
    found = rows("results/objects/objects.csv")
    assert [(float(row["area"]), row["unit"]) for row in found] == [
        (pytest.approx(113 / 4, rel=0.25), "um")
    ] * 3


def test_counting_cells(follow):
    for seed in range(15):
        images, masks = zip(*(touching_pairs(4 * seed + part) for part in range(1 + seed % 4)), strict=True)
        numbers = label(np.hstack(masks))
        shuffled = np.append(0, np.random.default_rng(seed).permutation(numbers.max()) + 1)
        save(Path(f"cells/images/{seed}.png"), np.hstack(images))
        save(Path(f"cells/masks/{seed}.png"), shuffled[numbers].astype(np.uint8))
    image, numbers = touching_pairs(99)
    save(Path("slides/a.png"), image)
    follow("how-to/cells.md", steps=300)
    found = [(float(row["area"]), float(row["mean_1"])) for row in rows("results/objects/objects.csv")]
    assert found == [pytest.approx(((numbers > 0).sum() / 6, image[numbers > 0].mean()), rel=0.2)] * 6


def test_mapping(follow):
    outlines = []
    for number in range(8):
        image, mask = scene(number)
        save(Path(f"aerial/{number}.tif"), image, extratags=placed(1, (500_000 + 48 * number, 4_000_000)))
        squares = [
            shapely.box(x, -y - 1, x + 1, -y)
            for y, x in np.argwhere(mask) + np.array([-4_000_000, 500_000 + 48 * number])
        ]
        outlines += shapely.union_all(squares).geoms
    features = [
        {"type": "Feature", "properties": {"class": "tree"}, "geometry": shapely.geometry.mapping(shape)}
        for shape in outlines
    ]
    save(Path("aerial/labels.geojson"), {"type": "FeatureCollection", "features": features})
    save(Path("scene.tif"), scene(99)[0], extratags=placed(1))
    follow("how-to/maps.md")
    found = json.loads(Path("results/geojson/scene.geojson").read_text())["features"]
    frame = shapely.box(500_000, 4_000_000 - 48, 500_048, 4_000_000)
    assert [frame.contains(shapely.geometry.shape(feature["geometry"])) for feature in found] == [True] * 3


def test_from_strokes_to_a_small_model(follow, monkeypatch):
    masks = {}
    for number in range(26):
        image, mask = scene(number)
        # Turned, so that they are no near-duplicates of each other.
        image, masks[f"{number}.png"] = (
            np.roll(np.rot90(each, number), 5 * (number // 4), 1) for each in (image, mask)
        )
        save(Path(f"photos/{number}.png"), image)

    def label_six(actions, *_):
        """Stands in for the browser, which has its own tests. Every second image gets only strokes."""
        for number, name in enumerate([name for name in masks if name not in actions.store.complete][:6]):
            classes = np.array([*map(actions.store.value_of, ("background", "disc"))], np.uint8)[masks[name]]
            classes[np.arange(48) % 8 > 1] *= number % 2
            drawn = {"classes": classes, "complete": bool(number % 2)}
            actions.store.edit(name, name, lambda labels, drawn=drawn: vars(labels).update(drawn))
        actions.store.ownership.release()
        raise SystemExit

    monkeypatch.setattr("segcli.labelling.page.server.serve", label_six)
    follow("how-to/afternoon.md")
    assert len(list(Path("photos-labels/masks").iterdir())) == 12
    image, mask = scene(99)
    found = segcli.load("runs/small/model-int8-mask.onnx").predict(image)
    assert found[mask == 1].mean() > 0.8 > 0.2 > found[mask == 0].mean()
