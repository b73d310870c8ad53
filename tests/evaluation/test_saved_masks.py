import numpy as np
import pytest
from PIL import Image

from segcli.data.classes.colors import default_color
from segcli.errors import UserError
from segcli.evaluation.saved_masks import pair_files

TRUTH = np.repeat(np.arange(3), 4)[None].repeat(8, 0)
PREDICTED = np.minimum(TRUTH, 1)
CONFUSION = [[64, 0, 0], [0, 64, 0], [0, 64, 0]]


def save(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.asarray(pixels, np.uint8)).save(path)


@pytest.fixture
def score(cli, tmp_path):
    def run(labels, predicted, *arguments, name="{}.png"):
        for index, stem in enumerate("ab"):
            save(tmp_path / f"data/images/{stem}.png", np.full((8, 12, 3), index))
            save(tmp_path / f"data/masks/{stem}.png", np.array(labels)[TRUTH])
            save(tmp_path / "predicted" / name.format(stem), predicted)
        return cli("eval", tmp_path / "predicted", "--data", tmp_path / "data", "--json", *arguments)

    return run


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ([0, 1, 2], [0, 1, 2]),
        ([0, 100, 200], [0, 1, 2]),
        ([0, 100, 200], [0, 100, 200]),
        ([0, 1, 2], [(0, 0, 0), (1, 1, 1), (2, 2, 2)]),
        ([0, 1, 2], [default_color(index) for index in range(3)]),
        ([(0, 0, 9), (0, 90, 0), (90, 0, 0)], [(0, 0, 9), (0, 90, 0), (90, 0, 0)]),
    ],
)
def test_indices_labels_and_colours_are_told_apart(score, labels, values):
    done = score(labels, np.array(values)[PREDICTED], name="{}_pred.png")
    assert done.json()["confusion"] == CONFUSION
    assert "Reading the masks" in done.err


def test_values_that_could_mean_two_things_need_the_flag(score):
    arguments = [1, 2, 3], PREDICTED + 1, "data.ignore=0"
    assert "--mask-values indices or labels" in score(*arguments).err
    assert score(*arguments, "--mask-values", "labels").json()["confusion"] == CONFUSION


@pytest.mark.parametrize(
    ("predicted", "name", "message"),
    [
        (PREDICTED[:4], "{}.png", "a.png is 12×4, but images/a.png is 12×8"),
        (PREDICTED * 255, "{}.png", "64 labelled pixels no class"),
        (PREDICTED, "a.png", "no mask for 1 of the 2 images, such as images/b.png"),
    ],
)
def test_unusable_masks_are_refused(score, predicted, name, message):
    done = score([0, 1, 2], predicted, name=name)
    assert (done.code, message in done.err) == (2, True), done.err


@pytest.mark.parametrize("files", [["p/x.png", "q/x.png"], ["p__images__x.png", "q__images__x.png"]])
def test_equal_stems_are_paired_by_their_folders(tmp_path, files):
    for file in files:
        save(tmp_path / file, TRUTH)
    assert pair_files(tmp_path, ["q/images/x.jpg", "p/images/x.jpg"]) == [tmp_path / f for f in files[::-1]]
    with pytest.raises(UserError, match="could be the mask"):
        pair_files(tmp_path, ["r/images/x.jpg"])
    (tmp_path / files[1]).unlink()
    with pytest.raises(UserError, match="fits both"):
        pair_files(tmp_path, ["q/images/x.jpg", "p/images/x.jpg"])
