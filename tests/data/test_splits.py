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


def test_the_stated_share_is_held_out_and_an_added_file_moves_at_most_one(tmp_path):
    before = set()
    for count in range(5, 32):
        now = set(held_out(write_pairs(tmp_path, [MASK] * count)))
        assert len(now) == round(count / 5) and len((now ^ before) - {count - 1}) <= 1
        before = now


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
    dataset = read(tmp_path)
    assert sizes(dataset) == {"train": 5, "val": 2, "test": 1}
    assert said(dataset.guesses, "Left out of training", "1 image (train/images/0.png)")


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


def given(root, **images):
    for name, image in images.items():
        split, stem, suffix = name.split("_")
        save(root / f"{split}/images/{stem}.{suffix}", np.ascontiguousarray(image))
        save(root / f"{split}/masks/{stem}.png", stripes([0, 1], image.shape[:2]))
    return root


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(
    "change", [np.copy, np.fliplr, np.flipud, np.rot90, lambda image: np.rot90(image, 3)[::-1]]
)
@pytest.mark.parametrize("split", ["val", "test"])
def test_a_copy_of_a_held_out_image_does_not_train(tmp_path, split, change, suffix):
    others = {"train_b_png": scene(1), "train_c_png": scene(2), "val_d_png": scene(3)}
    root = given(tmp_path, **{f"train_a_{suffix}": change(scene(0)), f"{split}_e_png": scene(0)}, **others)
    assert read(root).splits["train"].names == ["train/images/b.png", "train/images/c.png"]


def test_parts_in_one_fixture_are_no_copies(tmp_path):
    parts = [scene(0).copy() for _ in range(8)]
    for number, part in enumerate(parts):
        part[10 * number : 10 * number + 4, 60:64] = 0
    root = given(tmp_path, **{f"{'train' if n < 6 else 'val'}_{n}_png": part for n, part in enumerate(parts)})
    dataset = read(root)
    assert sizes(dataset) == {"train": 6, "val": 2} and len(dataset.unlearnt(dataset.splits["val"])) == 2


def test_frames_of_several_fixed_cameras_are_no_copies(tmp_path):
    frames = {}
    for number in range(12):
        frame = frames[f"{'train' if number < 8 else 'val'}_{number}_png"] = scene(number % 4).copy()
        frame[7 * number : 7 * number + 3, 60:63] = 255 * (frame[7 * number, 60].mean() < 128)
    assert sizes(read(given(tmp_path, **frames))) == {"train": 8, "val": 4}


def test_other_frames_of_a_scene_stay_in_their_given_splits(tmp_path):
    root = given(
        tmp_path, train_a_png=scene(0), train_b_png=scene(1), val_c_png=scene(0, 2), val_d_png=scene(2)
    )
    assert sizes(read(root)) == {"train": 2, "val": 2}
    assert said(read(root).warnings, "1 image (train/images/a.png)", "data.exclude")
    assert not read(root, exclude="val/images/c.png").warnings


def test_a_validation_split_that_repeats_the_training_images_is_drawn_anew(tmp_path):
    root = given(tmp_path, **{f"{split}_{n}_png": scene(n) for n in range(5) for split in ("train", "val")})
    assert sizes(read(root)) == {"train": 4, "val": 1}


def test_mirrored_and_turned_copies_stay_on_one_side(tmp_path):
    images = [
        np.ascontiguousarray(turn(photo(n))) for n in range(10) for turn in (np.copy, np.fliplr, np.rot90)
    ]
    write_pairs(tmp_path, [stripes([0, 1], image.shape[:2]) for image in images], images)
    numbers = held_out(tmp_path)
    assert len(numbers) == 6 and len({number // 3 for number in numbers}) == 2


def test_roboflow_copies_of_a_validation_photo_do_not_train(tmp_path):
    for number, (split, stem) in enumerate([("train", "a"), ("train", "b"), ("valid", "a")]):
        save(tmp_path / f"{split}/images/{stem}_png.rf.{number:032}.png", photo(number))
        save(tmp_path / f"{split}/masks/{stem}_png.rf.{number:032}.png", MASK)
    assert [name[13] for name in read(tmp_path).splits["train"].names] == ["b"]


def test_one_video_is_validated_on_its_end(tmp_path):
    write_pairs(tmp_path, [stripes([0, 1], (96, 128))] * 10, [scene(0, n) for n in range(10)])
    assert held_out(tmp_path) == [8, 9]


def test_near_duplicates_are_found_across_blocks(monkeypatch):
    monkeypatch.setattr(lookalikes, "_BLOCK", 64)
    random = np.random.default_rng(0)
    pictures = random.random((100, 16, 16))
    both = np.concatenate([pictures, pictures + random.normal(0, 0.02, pictures.shape)])
    both[100:] = both[100:, ::-1].transpose(0, 2, 1)
    found = {tuple(members) for members in lookalikes.near_duplicates(list(map(lookalikes.thumbnail, both)))}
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
