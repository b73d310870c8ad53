"""The files of ImageJ, ImageScope, Cellpose and MATLAB, and geometry that other formats state."""

import json
import os

import numpy as np
import pytest
from roifile import ROI_OPTIONS, ROI_TYPE, ImagejRoi, roiwrite
from scipy.io import savemat

from segcli.data.formats import geojson, imagej
from tests.data.helpers import block, mask_of, photo, pixels_of, read, refusal, said, save, write_photos
from tests.data.test_formats import BIG, coco
from tests.data.test_shapes import POINTS, RINGS, SQUARE, WITH_HOLE, cvat, feature

TOUCHING = block(dtype=np.uint16) + block(12, 2, 5, 7, np.uint16)


def objects_of(dataset):
    return len(np.unique(dataset.everything.samples[0].objects(dataset.spec))) - 1


def polygon_roi(shift=0, name="0007-0007"):
    roi = ImagejRoi.frompoints(np.add(SQUARE, (shift, 0)), name=name)
    roi.roitype = ROI_TYPE.POLYGON
    return roi


def write_rois(path, *rois):
    path.parent.mkdir(parents=True, exist_ok=True)
    roiwrite(path, rois if path.suffix == ".zip" else rois[0], mode="w")


@pytest.mark.parametrize(
    "file", ["images/p0.zip", "images/p0_rois.zip", "images/RoiSet.zip", "rois/p0/a.zip"]
)
def test_a_set_of_rois(tmp_path, file):
    write_rois(tmp_path / file, polygon_roi(), polygon_roi(10, "0007-0017"))
    dataset = read(write_photos(tmp_path, 1))
    np.testing.assert_array_equal(mask_of(dataset), block() + block(12))
    assert objects_of(dataset) == 2


def test_single_rois_and_their_names(tmp_path):
    write_rois(tmp_path / "rois/p0/a.roi", polygon_roi(name="cat-1"))
    write_rois(tmp_path / "rois/p0/b.roi", polygon_roi(10, "dog"))
    assert "data.class_from=name" in refusal(write_photos(tmp_path, 1))
    assert pixels_of(read(tmp_path, class_from="name")) == {"background": 568, "cat": 100, "dog": 100}


def test_predicted_rois_are_known_until_they_are_saved_again(tmp_path):
    path = write_photos(tmp_path, 1) / "imagej/p0.zip"
    write_rois(path, polygon_roi(name="1 class 2"))
    imagej.add_seal(path, ["background", "class 2"])
    save(tmp_path / "masks/p0.png", block(side=5))
    dataset = read(tmp_path)
    assert pixels_of(dataset)["foreground"] == 25 and said(dataset.guesses, "uncorrected", "imagej/p0.zip")
    write_rois(path, polygon_roi(name="1 class 2"))
    assert "data.layout=imagej" in refusal(tmp_path)
    assert pixels_of(read(tmp_path, layout="imagej"))["class 2"] == 100


def test_composite_and_oval_rois(tmp_path):
    steps = [
        n for ring in RINGS for i, point in enumerate(ring[:-1]) for n in (min(i, 1), *point, *[4] * (i == 3))
    ]
    ring = ImagejRoi(roitype=ROI_TYPE.RECT, name="1", left=2, top=2, right=12, bottom=12)
    ring.multi_coordinates, ring.shape_roi_size = np.array(steps, np.float32), len(steps)
    oval = ImagejRoi(roitype=ROI_TYPE.OVAL, name="2", left=16, top=2, right=30, bottom=12)
    write_rois(tmp_path / "images/p0.zip", ring, oval)
    mask = mask_of(read(write_photos(tmp_path, 1)))
    np.testing.assert_array_equal(mask[:, :16], WITH_HOLE[:, :16])
    assert mask[:, 16:].sum() == pytest.approx(np.pi * 7 * 5, abs=4)


def test_rois_that_cannot_be_drawn_as_stated(tmp_path):
    first, second = polygon_roi(), polygon_roi(10, "2")
    first.z_position, second.z_position = 1, 2
    write_rois(write_photos(tmp_path, 1) / "images/p0.zip", first, second)
    assert "several slices" in refusal(tmp_path)
    first.options |= ROI_OPTIONS.SPLINE_FIT
    write_rois(tmp_path / "images/p0.zip", first)
    assert "spline" in refusal(tmp_path)
    save(tmp_path / "images/p0.zip", (tmp_path / "images/p0.zip").read_bytes()[:70])
    assert "p0.zip: malformed" in refusal(tmp_path)


def region(points, kind=0, negative=0):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}" Z="0"/>' for x, y in points)
    return (
        f'<Region Type="{kind}" NegativeROA="{negative}" Zoom="0.5"><Vertices>{vertices}</Vertices></Region>'
    )


def test_aperio_holes_ellipses_and_rulers(tmp_path):
    layers = {
        "gland": region(RINGS[1], negative=1) + region(SQUARE) + region([(0, 20), (30, 20)], 4),
        "nucleus": region([(16, 2), (30, 12)], 2),
    }
    body = "".join(
        f'<Annotation Id="1" Name="{n}"><Regions>{r}</Regions></Annotation>' for n, r in layers.items()
    )
    save(write_photos(tmp_path, 1) / "xml/p0.xml", f"<Annotations>{body}</Annotations>")
    dataset = read(tmp_path)
    np.testing.assert_array_equal(mask_of(dataset) == 1, WITH_HOLE)
    assert pixels_of(dataset)["nucleus"] == pytest.approx(np.pi * 7 * 5, abs=4)


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("masks", [TOUCHING, np.asfortranarray(TOUCHING), TOUCHING[None].astype(">u4")])
def test_cellpose_files_are_read_without_running_them(tmp_path, masks):
    saved = {"masks": masks, "diameter": np.float64(9), "filename": MakesFolder(tmp_path / "ran")}
    np.save(write_photos(tmp_path, 1) / "images/p0_seg.npy", saved)
    dataset = read(tmp_path)
    np.testing.assert_array_equal(mask_of(dataset), TOUCHING > 0)
    assert objects_of(dataset) == 2 and not (tmp_path / "ran").exists()
    np.save(tmp_path / "images/p0_seg.npy", {"masks": MakesFolder(tmp_path / "ran")})
    assert "p0_seg.npy: malformed" in refusal(tmp_path) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("variables", "pixels"),
    [
        ({"groundTruth": {"Segmentation": block() + 1, "Boundaries": block(side=2)}}, [668, 100]),
        ({"groundTruth": np.array([{"Segmentation": block()}, {"Segmentation": block(side=2)}])}, [668, 100]),
        ({"mask": block().astype(float), "centres": np.ones((3, 2))}, [668, 100]),
        ({"inst_map": TOUCHING}, [643, 125]),
        ({"inst_map": TOUCHING, "type_map": block() + block(12, 2, 5, 3)}, [643, 100, 25]),
        ({"inst_map": TOUCHING, "id": [[7], [1]], "class": [[1], [2]]}, [643, 25, 100]),
    ],
)
def test_matlab(tmp_path, variables, pixels):
    savemat(write_photos(tmp_path, 1) / "p0.mat", variables)
    assert list(pixels_of(read(tmp_path)).values()) == pixels


def test_matlab_arrays_that_leave_a_doubt(tmp_path):
    savemat(write_photos(tmp_path, 1) / "p0.mat", {"cells": block(), "nuclei": block(side=3)})
    assert said([refusal(tmp_path)], "p0.mat", "cells", "nuclei", "`Segmentation`")


def test_a_box_that_cvat_turned(tmp_path):
    document = coco(["p0.png"], [(7, [[0, 0, 2, 0, 2, 2, 0, 2]]), (90, [])])
    document["annotations"][1] |= {"bbox": [6, 10, 20, 4], "attributes": {"occluded": False, "rotation": 90}}
    save(write_photos(tmp_path, 1) / "coco.json", document)
    rows, columns = np.nonzero(mask_of(read(tmp_path)) == 2)
    assert (rows.min(), rows.max(), columns.min(), columns.max(), len(rows)) == (2, 21, 14, 17, 80)


def test_every_tenth_frame_of_a_video(tmp_path):
    for n in range(5, 45, 10):
        save(tmp_path / f"images/frame_{n:06}.PNG", photo(n))
    task = "<size>4</size><start_frame>5</start_frame><frame_filter>step=10</frame_filter>"
    cvat(
        tmp_path, f'<meta><task>{task}</task></meta><track label="car"><polygon frame="15" {POINTS}/></track>'
    )
    dataset = read(tmp_path)
    assert dataset.everything.class_pixels[:, 1].tolist() == [0, 100, 0, 0]
    assert not said(dataset.warnings, "Left out")


def test_one_name_under_two_ids(tmp_path):
    save(write_photos(tmp_path, 1) / "coco.json", coco(["p0.png", "p0.png"], [(7, [BIG])]))
    assert "lists p0.png twice, under the ids 0 and 1" in refusal(tmp_path)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_class_that_was_edited_in_a_gis_counts(tmp_path, as_text):
    features = [feature(RINGS + 12 * n, classification={"name": "roof"}, **{"class": "roof"}) for n in (0, 1)]
    seal = {"classes": ["background", "pool", "roof"], "digest": geojson.digest(features)}
    features[1]["properties"]["class"] = "pool"
    for each in features if as_text else ():
        each["properties"]["classification"] = json.dumps(each["properties"]["classification"])
    save(write_photos(tmp_path, 1) / "p0.geojson", {"features": features, "segcli": seal})
    dataset = read(tmp_path)
    assert pixels_of(dataset) == {"background": 576, "pool": 96, "roof": 96}
    assert not dataset.everything.samples[0].mask.untouched
