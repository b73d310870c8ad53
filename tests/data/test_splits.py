"""Drawing the validation split."""

import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

from segcli.data import lookalikes
from tests.data.helpers import (
    block,
    image_of,
    mask_of,
    photo,
    read,
    refusal,
    said,
    save,
    sizes,
    stripes,
    write_pairs,
)

MASK = stripes([0, 1])


@pytest.fixture(scope="module")
def forty(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("forty"), [MASK] * 40)


def held_out(root, **settings):
    return [int(name[-7:-4]) for name in read(root, **settings).splits["val"].names]


def test_the_split_is_the_same_on_every_machine(forty):
    assert held_out(forty) == [2, 5, 7, 9, 12, 22, 28, 32]
    assert held_out(forty, split_seed=1) != held_out(forty)


def test_added_files_move_no_others(forty, tmp_path):
    grown = write_pairs(tmp_path, [MASK] * 70)
    assert [number for number in held_out(grown) if number < 40] == held_out(forty)


def test_most_of_a_handful_of_images_train(tmp_path):
    write_pairs(tmp_path, [MASK] * 3)
    assert {len(held_out(tmp_path, split_seed=seed, val_share=0.4)) for seed in range(8)} == {1}


def test_the_share(forty):
    assert sizes(read(forty, val_share=0)) == {"train": 40}
    assert set(held_out(forty)) < set(held_out(forty, val_share=0.5))


def test_folds_validate_on_every_image_once(forty):
    folds = [held_out(forty, fold=fold, folds=4) for fold in range(4)]
    assert sorted(number for fold in folds for number in fold) == list(range(40))
    assert [len(fold) for fold in folds] == [10] * 4


@pytest.mark.parametrize("seed", range(6))
def test_groups_twins_and_rare_classes(tmp_path, seed):
    masks = [stripes([0, 1, 2])] * 2 + [stripes([0, 3])] + [MASK] * 13
    write_pairs(tmp_path, masks, [photo(min(n, 3 + n % 7)) if n > 9 else photo(n) for n in range(16)])
    dataset = read(tmp_path, split_seed=seed)
    train, val = (dataset.splits[name] for name in ("train", "val"))
    assert train.class_pixels.any(0).all() and val.class_pixels.any(0).tolist() == [True, True, True, False]
    contents = [{split.load(n)[0].numpy().tobytes() for n in range(len(split))} for split in (train, val)]
    assert not contents[0] & contents[1]


@pytest.mark.parametrize("settings", [{"split_seed": 0}, {"split_seed": 1}, {"fold": 1, "folds": 2}])
def test_groups_stay_on_one_side(forty, settings):
    numbers = held_out(forty, groups=r"(\d\d)\d\.png", **settings)
    assert len(numbers) == 10 * len({number // 10 for number in numbers}) < 40


def test_impossible_groups_and_folds(forty):
    assert "does not match images/010.png" in refusal(forty, groups="/00")
    assert "4 groups cannot fill 5 folds" in refusal(forty, groups=r"\d\d", fold=0)


def test_given_splits_are_kept_unless_overridden(tmp_path):
    for n, split in enumerate(["train"] * 6 + ["val"] * 2 + ["test"]):
        save(tmp_path / f"{split}/images/{n}.png", photo(n))
        save(tmp_path / f"{split}/masks/{n}.png", MASK)
    assert sizes(read(tmp_path)) == {"train": 6, "val": 2, "test": 1} and not read(tmp_path).warnings
    assert sizes(read(tmp_path, val_share=0)) == {"train": 8, "test": 1}
    assert sizes(read(tmp_path, fold=0, folds=2)) == {"train": 4, "val": 4, "test": 1}
    shutil.copy(tmp_path / "train/images/0.png", tmp_path / "val/images/6.png")
    assert said(read(tmp_path).warnings, "both train and val", "train/images/0.png and val/images/6.png")


def test_one_or_two_images(tmp_path):
    assert sizes(read(write_pairs(tmp_path, [MASK]))) == {"train": 1}
    assert sizes(read(write_pairs(tmp_path, [MASK] * 2))) == {"train": 1, "val": 1}


def scene(seed, shift=0):
    """A smooth picture, as a camera that has moved by `shift` pixels sees it."""
    wide = Image.fromarray(photo(seed, (6, 9))).resize((150, 100), Image.Resampling.BICUBIC)
    return np.asarray(wide)[:96, shift : shift + 128]


@pytest.mark.parametrize("seed", range(3))
def test_frames_and_resaved_copies_stay_on_one_side(tmp_path, seed):
    for n in range(8):
        copies = {"a.png": scene(n), "b.png": scene(n, 1), "c.jpg": scene(n)[::2, ::2]}
        for name, image in copies.items():
            save(tmp_path / f"images/{n}{name}", image)
            save(tmp_path / f"masks/{n}{name[0]}.png", stripes([0, 1], image.shape[:2]))
    dataset = read(tmp_path, split_seed=seed)
    held = [name[7] for name in dataset.splits["val"].names]
    assert len(held) == 3 * len(set(held)) and not dataset.warnings


def test_a_given_split_that_leaks_near_duplicates(tmp_path):
    for name, image in (
        ("train/images/a", scene(0)),
        ("val/images/b", scene(0, 1)),
        ("val/images/c", scene(1)),
    ):
        save(tmp_path / f"{name}.png", image)
        save(tmp_path / f"{name.replace('images', 'masks')}.png", stripes([0, 1], image.shape[:2]))
    assert said(read(tmp_path).warnings, "val/images/b.png like train/images/a.png", "data.exclude")
    cured = read(tmp_path, exclude="val/images/b.png")
    assert cured.splits["val"].names == ["val/images/c.png"] and not cured.warnings


def test_one_video_is_validated_on_its_end(tmp_path):
    write_pairs(tmp_path, [stripes([0, 1], (96, 128))] * 10, [scene(0, n) for n in range(10)])
    assert held_out(tmp_path) == [8, 9]


def test_near_duplicates_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(lookalikes, "_BLOCK", 32)
    random = np.random.default_rng(0)
    pictures = random.random((100, 16, 16))
    both = np.concatenate([pictures, pictures + random.normal(0, 0.02, pictures.shape)])
    found = {
        tuple(sorted(members))
        for members in lookalikes.near_duplicates(list(map(lookalikes.thumbnail, both)))
    }
    assert found == {(n, n + 100) for n in range(100)}


def test_a_stack_is_an_image_for_each_page(tmp_path):
    pages = np.stack([photo(n)[..., 0] for n in range(10)])
    save(tmp_path / "train-volume.tif", pages)
    save(tmp_path / "train-labels.tif", np.stack([block(n) for n in range(10)]))
    dataset = read(tmp_path)
    np.testing.assert_array_equal(image_of(dataset, 7)[..., 0], pages[7])
    np.testing.assert_array_equal(mask_of(dataset, 7), block(7))
    assert held_out(tmp_path) == [9, 10] and held_out(tmp_path, fold=1) == [7, 8]


def test_one_scene_is_cut_into_blocks(tmp_path):
    image, mask = photo(0, (520, 515)), stripes([0, 1, 0, 1], (520, 515))
    save(tmp_path / "x_S2Hand.tif", image)
    save(tmp_path / "x_LabelHand.tif", mask)
    dataset = read(tmp_path)
    assert sizes(dataset) == {"train": 3, "val": 1}
    for whole, part in ((image, image_of), (mask, mask_of)):
        rows = [np.hstack([part(dataset, n), part(dataset, n + 1)]) for n in (0, 2)]
        np.testing.assert_array_equal(np.vstack(rows), whole)
    assert len(pickle.dumps(dataset.splits["val"])) < 10_000
    assert read(tmp_path, dataset.spec).fingerprint == dataset.fingerprint
    assert read(tmp_path, val_share=0).everything.sizes == [(520, 515)]
