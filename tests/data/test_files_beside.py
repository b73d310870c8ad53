"""What public sets and tools keep beside their labels, and which of it may stop a run."""

import numpy as np
import pytest
from scipy.io import savemat

from tests.data.helpers import block, photo, pixels_of, read, refusal, said, save, sizes, write_photos
from tests.data.test_formats import BIG, coco
from tests.data.test_guards import six_pairs
from tests.data.test_shapes import RINGS, feature


def runs(flat):
    edges = np.flatnonzero(np.diff(np.r_[0, flat, 0])) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


@pytest.mark.parametrize("order", ["F", "C"])
def test_run_lengths_that_repeat_the_masks_are_skipped(tmp_path, order):
    def write(shift):
        rows = [f"00{n},{runs(block(n + shift * (n == 4)).ravel(order))}" for n in range(6)]
        return save(six_pairs(tmp_path) / "train.csv", "\n".join(["id,rle_mask", *rows])).parent

    assert said(read(write(0)).guesses, "Skipped", "train.csv", "data.layout")
    assert "two sets of labels" in refusal(write(3))


def test_cellposes_own_file_holds_over_its_exports(tmp_path):
    for n in range(4):
        cells = block(n) + block(18, n, 6, 2)
        save(tmp_path / f"a{n}.png", photo(n))
        save(tmp_path / f"a{n}_cp_masks.png", cells)
        save(tmp_path / f"a{n}_flows.tif", photo(n)[..., 0].astype(np.float32))
        save(tmp_path / f"a{n}_cp_outlines.txt", "2,2,11,2,11,11,2,11")
        np.save(tmp_path / f"a{n}_seg.npy", {"masks": cells})
    for layout in ("auto", "cellpose"):
        dataset = read(tmp_path, layout=layout, unpaired="background")
        assert dataset.layout == "cellpose" and len(dataset.everything) == 4
    np.save(tmp_path / "a1_seg.npy", {"masks": block(1)})
    assert "two sets of labels" in refusal(tmp_path)


def test_outlines_with_classes_are_no_copy_of_plain_masks(tmp_path):
    document = coco(["000.png"], [(7, [[2, 2, 7, 2, 7, 12, 2, 12]]), (90, [[7, 2, 10, 2, 10, 12, 7, 12]])])
    save(six_pairs(tmp_path) / "coco.json", document)
    assert "two sets of labels" in refusal(tmp_path)
    save(tmp_path / "coco.json", coco(["000.png"], [(7, [[0, 2, 10, 2, 10, 12, 0, 12]])]))
    assert read(tmp_path).layout == "folders"
    (tmp_path / "coco.json").rename(tmp_path / "test.json")
    assert "two sets of labels" in refusal(tmp_path)  # It holds an image out.
    (tmp_path / "test.json").unlink()
    save(tmp_path / "coco.json", coco(["000.png"], [(7, [BIG])]))
    assert "two sets of labels" in refusal(tmp_path)


def test_notes_and_metadata_draw_no_stop(tmp_path):
    for file, content in {
        "notes.txt": "We split the sample in 2 and imaged 1, 3, 4 and 5 on day 0.",
        "output.txt": "".join(f"epoch {n} train loss 3 val acc 7\n" for n in range(6)),
        "remarks.csv": "id,annotation\n"
        + "".join(f"00{n},{'blood test' if n else 'dev stage'}\n" for n in range(6)),
        "meta/000.json": {"gps": {"coordinates": [12.3, 45.6, 100]}, "time": "2020-01-02 10:11:12"},
        "counts.csv": "split,count\nval,2\ntest,1",
        "wells.csv": "file,condition\n"
        + "".join(f"00{n}.png,{'test' if n % 2 else 'control'}\n" for n in range(6)),
        "dataset.json": {"labels": {"background": 0, "gland": 1}},
    }.items():
        save(tmp_path / file, content)
    savemat(six_pairs(tmp_path) / "images/000.mat", {"frame": np.zeros((3, 4))})
    dataset = read(tmp_path)
    assert pixels_of(dataset)["gland"] == 600 and "test" not in dataset.splits
    assert said(dataset.guesses, "No labels or splits are taken from 6 files")


@pytest.mark.parametrize(
    "content",
    [
        {f"00{n}": "test" if n > 3 else "train" for n in range(6)},
        [{"file": f"00{n}.png", "split": "test" if n > 3 else "train"} for n in range(6)],
    ],
)
def test_splits_in_records(tmp_path, content):
    save(six_pairs(tmp_path) / "meta.json", content)
    assert sizes(read(tmp_path))["test"] == 2


def test_a_column_that_flags_test_images_stops_the_run(tmp_path):
    save(
        six_pairs(tmp_path) / "meta.csv",
        "image,is_test\n" + "".join(f"00{n}.png,{n > 3}\n" for n in range(6)),
    )
    assert "meta.csv seems to give the images splits" in refusal(tmp_path)


def test_qupaths_plane(tmp_path):
    shape = feature(RINGS)
    shape["geometry"]["plane"] = {"c": -1, "z": 0, "t": 0}
    save(write_photos(tmp_path, 1) / "p0.geojson", shape)
    assert len(pixels_of(read(tmp_path))) == 2
    shape["geometry"]["plane"]["z"] = 2
    save(tmp_path / "p0.geojson", shape)
    assert "shapes of a stack" in refusal(tmp_path)


def test_an_aperio_layer_named_by_its_attribute(tmp_path):
    corners = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in ((2, 2), (12, 2), (12, 12), (2, 12)))
    layer = '<Annotation Id="1" Name=""><Attributes><Attribute Name="Epithelial"/></Attributes>'
    region = f"<Regions><Region><Vertices>{corners}</Vertices></Region></Regions>"
    save(write_photos(tmp_path, 1) / "p0.xml", f"<Annotations>{layer}{region}</Annotation></Annotations>")
    assert pixels_of(read(tmp_path))["Epithelial"] == 100


def test_an_emptied_annotation_file_stops_the_run(tmp_path):
    save(write_photos(tmp_path) / "val.json", coco(["p0.png"], [(7, [BIG])]))
    save(tmp_path / "train.json", "")
    assert "train.json is empty" in refusal(tmp_path)


def test_a_whole_download_of_the_cell_tracking_challenge(tmp_path):
    for n in range(8):
        sequence, frame = divmod(n, 4)
        save(tmp_path / f"0{sequence}/t00{frame}.tif", photo(n))
        for name in ["ST/SEG/man_seg", "ERR_SEG/mask", "GT/TRA/man_track"] + ["GT/SEG/man_seg"] * (frame < 2):
            save(tmp_path / f"0{sequence}_{name}00{frame}.tif", block(n))
    assert len(read(tmp_path).everything) == 4
    assert len(read(tmp_path, masks="*_ST").everything) == 8
