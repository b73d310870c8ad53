"""Objects as ImageJ's ROIs, which cover exactly their pixels."""

from pathlib import Path

import numpy as np
import roifile
import shapely

from segcli.data import class_names
from segcli.data.formats.imagej import add_seal
from segcli.objects.annotations import Annotated
from segcli.objects.outlines import outline

# The steps of a Java path.
MOVE, LINE, CLOSE = 0, 1, 4


def write_rois(path: Path, image: Annotated) -> None:
    """A ZIP for the ROI Manager. Each ROI is named by its number and its class."""
    found, rois = image.measured, []
    for place, index in enumerate(found.classes.tolist()):
        shape = outline(found.runs, place)
        rings = [shapely.get_coordinates(ring)[:-1] for ring in shapely.get_rings(shapely.get_parts(shape))]
        roi = roifile.ImagejRoi.frompoints(
            rings[0].astype(int), name=f"{place + 1} {image.spec.classes[index]}"
        )
        roi.roitype, roi.stroke_color = roifile.ROI_TYPE.TRACED, bytes([255, *image.spec.colors[index]])
        roi.left, roi.top, roi.right, roi.bottom = map(int, shape.bounds)
        if len(rings) > 1:  # Only a composite ROI has holes, or several parts.
            roi.multi_coordinates = np.concatenate([_path(ring) for ring in rings], dtype=np.float32)
            roi.roitype, roi.n_coordinates = roifile.ROI_TYPE.RECT, 0
            roi.shape_roi_size = len(roi.multi_coordinates)
        rois.append(roi)
    roifile.roiwrite(path, rois, name=[f"{number:06}" for number in range(1, len(rois) + 1)], mode="w")
    add_seal(path, class_names(image.spec))


def _path(ring: np.ndarray) -> np.ndarray:
    return np.append(np.column_stack([[MOVE, *[LINE] * (len(ring) - 1)], ring]), CLOSE)
