"""A checkpoint of the first reading rules keeps the labels and splits that it was trained on."""

from dataclasses import replace

from segcli.config.data import DataConfig
from segcli.data import DataSpec
from segcli.data.dataset import _read
from tests.data.helpers import block, photo, pixels_of, read, save, sizes, stripes, write_pairs, write_photos
from tests.data.test_shapes import POINTS, cvat_image


def first_spec(root, **settings):
    """The spec as such a checkpoint stores it: without a revision."""
    spec = replace(read(root, **settings).spec, revision=1)
    stored = replace(spec, fingerprint=_read(DataConfig(root=str(root)), spec)[0].fingerprint).to_json()
    del stored["revision"]
    return DataSpec.from_json(stored)


def test_its_own_shapes_keep_their_order_and_other_data_is_read_as_stated(tmp_path):
    shapes = f'<polygon label="fruit" {POINTS} z_order="0"/>'
    shapes += '<polygon label="leaf" points="7,0;27,0;27,12;7,12" z_order="1"/>'
    spec = first_spec(cvat_image(tmp_path, shapes))
    assert pixels_of(read(tmp_path, spec))["fruit"] == 100
    save(tmp_path / "images/p0.png", photo(5))
    assert pixels_of(read(tmp_path, spec))["fruit"] == 50


def test_class_folders_stay_merged(tmp_path):
    save(tmp_path / "masks/cat/p0.png", block())
    save(tmp_path / "masks/dog/p1.png", block(side=5))
    spec = first_spec(write_photos(tmp_path), class_from="values")
    assert pixels_of(read(tmp_path, spec)) == {"background": 1411, "foreground": 125}


def test_a_lone_scene_stays_whole(tmp_path):
    spec = first_spec(write_pairs(tmp_path, [stripes([0, 1], (40, 520))]))
    assert sizes(read(tmp_path)) == {"train": 1, "val": 1}
    assert sizes(read(tmp_path, spec)) == {"train": 1}
