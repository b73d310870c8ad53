"""A run's list, and what it and the models before it have learnt from."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from segcli.config.data import DataConfig
from segcli.data import DataSpec, open_dataset, unlabelled_samples, with_list
from segcli.errors import UserError
from tests.data.helpers import block, photo, read, said, save, sizes, stripes, write_pairs

MASK = stripes([0, 1])
PATIENT = r"patient_(\d+)"


def starting_from(root, *parents, **settings):
    return open_dataset(DataConfig(root=str(root), **settings), parents=parents)


def stored(spec):
    return DataSpec.from_json(json.loads(json.dumps(spec.to_json())))


def as_format_1(spec, remembers_validation=True):
    fields = {
        key: value for key, value in spec.to_json().items() if key not in ("listing", "learnt", "groups")
    }
    held_out = {"held_out": sorted(spec.validation_keys)} if remembers_validation else {}
    return DataSpec.from_json(fields | held_out | {"revision": 3, "uncorrected": False})


def patients(root, visits):
    for patient in range(6):
        for visit in visits:
            save(root / f"images/patient_{patient}_{visit}.png", photo(10 * patient + visit))
            save(root / f"masks/patient_{patient}_{visit}.png", MASK)
    return root


@pytest.fixture
def twelve(tmp_path):
    return write_pairs(tmp_path / "twelve", [MASK] * 12)


def test_a_run_keeps_the_splits_of_its_list(twelve):
    spec = read(twelve).spec
    assert stored(spec) == spec and not read(twelve, spec).changes
    other = tuple(row._replace(split="val" if n < 5 else "train") for n, row in enumerate(spec.listing))
    assert read(twelve, replace(spec, listing=other)).splits["val"].names == [row.name for row in other[:5]]


def test_changes_name_their_files(twelve):
    spec = read(twelve).spec
    save(twelve / "masks/001.png", block())
    save(twelve / "images/002.png", photo(99))
    (twelve / "images/003.png").rename(twelve / "images/new.png")
    (twelve / "masks/003.png").rename(twelve / "masks/new.png")
    assert read(twelve, spec).changes == (
        "1 image missing (images/003.png), 1 image new (images/new.png), 1 image with other pixels "
        "(images/002.png), 1 image with other labels (images/001.png by 001.png)"
    )


@pytest.mark.parametrize("exported", [False, True])
def test_moved_and_mirrored_training_images_are_known(twelve, tmp_path, exported):
    first = read(twelve)
    images = [np.ascontiguousarray(photo(12 - n)[:, ::-1]) for n in range(13)]
    other = read(
        write_pairs(tmp_path / "other", [MASK] * 13, images),
        stored(first.spec.for_export() if exported else first.spec),
    )
    unseen = {12, *(int(name[-7:-4]) for name in first.splits["val"].names)}
    assert {12 - int(name[-7:-4]) for name in other.unlearnt(other.everything).names} == unseen


def test_resized_training_images_are_known(tmp_path):
    def folder(name, side):
        images = [Image.fromarray(photo(n)).resize((203, 203), Image.Resampling.BICUBIC) for n in range(6)]
        images = [np.array(image.resize((side, side), Image.Resampling.BICUBIC)) for image in images]
        return write_pairs(tmp_path / name, [np.uint8(np.tri(side))] * 6, images)

    other = read(folder("resized", 150), stored(read(folder("first", 203), val_share=0).spec))
    assert len(other.unlearnt(other.everything)) == 0


@pytest.mark.parametrize("exported", [False, True])
def test_a_models_groups_hold_without_the_setting(tmp_path, exported):
    first = read(patients(tmp_path / "first", [0]), groups=PATIENT)
    spec = stored(first.spec.for_export() if exported else first.spec)
    later = read(patients(tmp_path / "later", [0, 1]), spec)
    assert {s.group for s in later.unlearnt(later.everything).samples} == {
        s.group for s in first.splits["val"].samples
    }


def test_an_export_holds_no_names_groups_or_thumbnails(tmp_path):
    spec = read(patients(tmp_path, [0]), groups=PATIENT).spec
    text = json.dumps(spec.for_export().to_json() | {"groups": None, "split_settings": ""})
    assert "patient" not in text and "group:" not in text and spec.learnt.thumbnails[0] not in text


@pytest.mark.parametrize("settings", [{}, {"fold": 0, "folds": 3}, {"split_seed": 3}])
def test_nothing_is_left_to_validate_on(twelve, settings):
    everything = read(twelve, val_share=0).spec
    with pytest.raises(UserError, match=r"No image is left to validate on.*12 images.*data.val_share=0"):
        starting_from(twelve, everything, **settings)
    assert sizes(starting_from(twelve, everything, val_share=0)) == {"train": 12}


def test_what_a_grandparent_learnt_is_not_validated_on(twelve, tmp_path):
    others = write_pairs(tmp_path / "others", [MASK] * 5, [photo(50 + n) for n in range(5)])
    parent = starting_from(others, read(twelve, val_share=0).spec).spec
    write_pairs(twelve, [MASK] * 17)
    dataset = starting_from(twelve, stored(parent))
    assert dataset.splits["val"].names[0] > "images/011.png" and len(dataset.splits["train"]) == 16


def test_a_given_validation_split_loses_what_was_learnt(twelve, tmp_path):
    for split, seeds in (("train", [20, 21]), ("val", [0, 22])):
        write_pairs(tmp_path / "given" / split, [MASK] * 2, list(map(photo, seeds)))
    dataset = starting_from(tmp_path / "given", read(twelve, val_share=0).spec)
    assert dataset.splits["val"].names == ["val/images/001.png"] and said(
        dataset.guesses, "Not validated on", "1 image"
    )


@pytest.mark.parametrize("again", [{"groups": PATIENT}, {}])
def test_groups_hold_for_a_later_round(tmp_path, again):
    first = read(patients(tmp_path / "a", [0]), groups=PATIENT)
    (held,) = first.splits["val"].names
    second = starting_from(patients(tmp_path / "b", [0, 1]), first.spec, **again)
    assert second.splits["val"].names == [held] and len(second.splits["train"]) == 10
    assert not any(name.startswith(held[:-5]) for name in second.splits["train"].names)
    visits = read(patients(tmp_path / "c", [2]), first.spec, groups=PATIENT)
    assert visits.unlearnt(visits.everything).names == [held.replace("_0.", "_2.")]


def test_groups_hold_for_unlabelled_images(tmp_path):
    dataset = read(patients(tmp_path / "a", [0]), groups=PATIENT)
    names = [f"patient_{patient}_1.png" for patient in range(6)]
    samples, _ = unlabelled_samples(patients(tmp_path / "b", [1]) / "images", names, dataset)
    assert {sample.group for sample in samples} == {
        sample.group for sample in dataset.splits["train"].samples
    }


def test_whole_labels_validate_before_strokes(twelve, monkeypatch):
    from segcli.data import dataset

    def with_strokes(*arguments, scanned=dataset.scanned):
        return [replace(sample, is_strokes=n > 4) for n, sample in enumerate(scanned(*arguments))]

    monkeypatch.setattr(dataset, "scanned", with_strokes)
    for seed in range(4):
        assert [s.is_strokes for s in read(twelve, split_seed=seed).splits["val"].samples] == [False] * 2


def test_a_run_of_format_1_gets_its_list_from_its_data(twelve):
    spec = read(twelve).spec
    recovered = with_list(as_format_1(spec), DataConfig(root=str(twelve)))
    assert (recovered.listing, recovered.learnt) == (spec.listing, spec.learnt)


def test_a_run_of_format_1_on_data_that_has_grown(twelve):
    first = read(twelve)
    shutil.copy(twelve / "masks/000.png", twelve / "masks/new.png")
    save(twelve / "images/new.png", photo(77))
    grown = read(twelve, as_format_1(first.spec))
    assert "changed" in grown.changes and grown.unlearnt(grown.everything).names == first.splits["val"].names


def test_groups_named_later_hold_for_what_a_parent_learnt(tmp_path):
    parent = read(patients(tmp_path / "first", [0]), val_share=0).spec
    save(tmp_path / "second/images/patient_9_0.png", photo(99))
    save(tmp_path / "second/masks/patient_9_0.png", MASK)
    child = starting_from(tmp_path / "second", parent, groups=PATIENT, val_share=0).spec
    later = read(patients(tmp_path / "third", [1]), child, groups=PATIENT)
    assert not len(later.unlearnt(later.everything))


def test_parts_under_fixed_cameras_are_no_twins(tmp_path):
    random = np.random.default_rng(0)
    for index in range(48):
        scene = np.kron(photo(index % 3, (16, 16)) // 2, np.ones((4, 4, 1), np.uint8))
        folder = tmp_path / ("train" if index < 42 else "val")
        save(folder / f"images/{index}.png", scene + random.integers(0, 2, scene.shape, np.uint8))
        save(folder / f"masks/{index}.png", stripes([0, 1], (64, 64)))
    assert sizes(read(tmp_path)) == {"train": 42, "val": 6}
