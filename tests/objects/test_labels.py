"""What the labels of objects must hold for training and for scores."""

import json

import numpy as np
import pytest

from segcli.config.data import DataConfig
from segcli.data import IGNORE, open_dataset
from tests.data.helpers import save
from tests.objects.helpers import touching_pairs


@pytest.mark.parametrize("kinds", [["cell", "cell", "cell"], ["dead", "live", "live"]])
def test_outlines_of_some_objects_teach_the_background_around_them(tmp_path, kinds):
    shapes = [
        {"label": kind, "shape_type": "rectangle", "points": [[left, 10], [left + 10, 20]]}
        for kind, left in zip(kinds, (10, 20, 30), strict=True)
    ]
    for seed in range(3):
        save(tmp_path / f"{seed}.png", touching_pairs(seed)[0])
        document = {"imagePath": f"{seed}.png", "imageWidth": 64, "imageHeight": 64, "shapes": shapes}
        (tmp_path / f"{seed}.json").write_text(json.dumps(document), encoding="utf-8")
    config = DataConfig(root=str(tmp_path), partial=True)
    spec = open_dataset(config).spec
    assert spec.instances and spec.classes == ("background", *dict.fromkeys(kinds))
    for dataset in open_dataset(config), open_dataset(config, spec):
        mask = (split := dataset.splits["train"]).load(0)[1].numpy()
        assert mask[7:11, 15].tolist() == [IGNORE, 0, 0, 1]
        np.testing.assert_array_equal(np.bincount(mask[mask != IGNORE]), split.class_pixels[0])


def test_masks_of_classes_do_not_score_a_models_objects(tmp_path):
    for seed in range(9):
        image, numbers = touching_pairs(seed)
        folder = tmp_path / ["trained", "numbered", "plain"][seed % 3]
        save(folder / f"images/{seed}.png", image)
        save(
            folder / f"masks/{seed}.png", np.uint8(255) * (numbers > 0) if folder.name == "plain" else numbers
        )
    spec = open_dataset(DataConfig(root=str(tmp_path / "trained"), instances=True)).spec
    opened = (open_dataset(DataConfig(root=str(tmp_path / name)), spec) for name in ("numbered", "plain"))
    assert [dataset.spec.instances for dataset in opened] == [True, False]
