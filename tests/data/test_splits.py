"""Drawing the validation split."""

import shutil

import pytest

from tests.data.helpers import photo, read, refusal, said, save, sizes, stripes, write_pairs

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
