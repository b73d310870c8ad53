"""ImageJ's ROIs: a set that the ROI Manager saved as a ZIP file, or a single .roi file."""

import io
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from segcli.data.formats import records
from segcli.data.formats.painting import Document, Drawn, Options, one_image
from segcli.data.formats.records import MalformedError, Shape, Size, UnusableError
from segcli.data.io import seals
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_bytes
from segcli.data.limits import MAX_ANNOTATION_BYTES

SIGN = re.compile(r"Iout|PK\x03\x04.{0,300}?\.roi", re.DOTALL)
# ImageJ names a ROI by its place, as in 0012-0034, and numbers the namesakes.
_NUMBERING = "-_ 0123456789"


def _digest(archive: zipfile.ZipFile) -> str:
    return seals.shapes_digest((str(member.CRC), []) for member in archive.infolist())


def add_seal(path: Path, classes: Sequence[str]) -> None:
    """Marks a set of ROIs as a prediction. ImageJ drops the mark when it saves the set."""
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = json.dumps({seals.KEY: seals.stamp(_digest(archive), classes)}).encode()


def _load(path: str) -> tuple[list[Any], seals.Seal | None]:
    from roifile import ImagejRoi

    content = read_bytes(path, MAX_ANNOTATION_BYTES)
    try:
        if path.lower().endswith(".roi"):
            return [ImagejRoi.frombytes(content)], None
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = [m for m in archive.infolist() if re.search(r"(^|/)[^./][^/]*\.roi$", m.filename)]
            if sum(member.file_size for member in members) > MAX_ANNOTATION_BYTES:
                raise ValueError(f"it unpacks to over {MAX_ANNOTATION_BYTES >> 20:,} MiB")
            seal = None
            if archive.comment.startswith(f'{{"{seals.KEY}"'.encode()):
                seal = records.seal_of(json.loads(archive.comment)[seals.KEY], _digest(archive))
            return [ImagejRoi.frombytes(archive.read(member)) for member in members], seal
    except Exception as error:  # Neither library has one exception for damage.
        raise MalformedError(error) from None


def _attributes(roi: Any) -> dict[str, Any]:
    attributes = {"name": roi.name.rstrip(_NUMBERING), "group": f"group {roi.group}"}
    predicted = re.fullmatch(r"\d+ (.+)", roi.name)  # segcli names a ROI by its number and its class.
    return attributes | {"class": predicted[1]} if predicted else attributes


def draw(path: str, size: Size, how: Decoding) -> Iterator[Drawn]:
    rois, seal = _load(path)
    if seal is not None:
        yield seal
    if how.page is not None:
        rois = [
            roi for roi in rois if (roi.t_position or roi.z_position or roi.position) in (0, how.page + 1)
        ]
    elif any(len({getattr(roi, axis) for roi in rois} - {0}) > 1 for axis in ("z_position", "t_position")):
        raise UnusableError(
            "holds the ROIs of several slices. Save each slice, and its ROIs, as its own file."
        )
    for number, roi in enumerate(rois):
        for shape in _shapes(roi):
            shape.attributes, shape.group = _attributes(roi), number
            yield shape


def _shapes(roi: Any) -> Iterator[Shape]:
    import shapely
    from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE

    is_note = roi.subtype in (ROI_SUBTYPE.TEXT, ROI_SUBTYPE.ARROW, ROI_SUBTYPE.IMAGE)
    if is_note or roi.roitype == ROI_TYPE.ANGLE:
        return
    if roi.rounded_rect_arc_size or roi.options & ROI_OPTIONS.SPLINE_FIT:
        raise UnusableError(
            f"the ROI {roi.name} is a spline or has rounded corners. Apply Edit > Selection > Interpolate."
        )
    left, top, right, bottom = roi.left, roi.top, roi.right, roi.bottom
    if roi.widthd and roi.heightd:
        left, top, right, bottom = roi.xd, roi.yd, roi.xd + roi.widthd, roi.yd + roi.heightd
    if roi.multi_coordinates is not None:
        try:
            rings = [records.points_of(ring) for ring in roi.coordinates(multi=True)]
        except (NotImplementedError, RuntimeError, IndexError):
            raise UnusableError("holds a composite ROI with curves. Save the ROIs as a mask.") from None
        # What lies within an odd number of a composite's rings is inside.
        areas = [shapely.Polygon(ring).buffer(0) for ring in rings if len(ring) >= 3]
        yield from records.shapes_of(reduce(shapely.symmetric_difference, areas, shapely.Polygon()))
    elif roi.roitype == ROI_TYPE.OVAL:
        centre = (left + right) / 2, (top + bottom) / 2
        yield Shape("", "polygon", [records.ellipse(*centre, (right - left) / 2, (bottom - top) / 2)])
    elif roi.roitype == ROI_TYPE.RECT:
        yield Shape("", "box", [records.box_corners(left, top, right, bottom)])
    elif roi.roitype in (ROI_TYPE.LINE, ROI_TYPE.POLYLINE, ROI_TYPE.FREELINE):
        yield Shape("", "line", [roi.coordinates()])
    else:
        yield Shape("", "points" if roi.roitype == ROI_TYPE.POINT else "polygon", [roi.coordinates()])


def read(path: str, options: Options) -> Document:
    rois, seal = _load(path)
    attributes = [_attributes(roi) for roi in rois]
    return one_image(draw, path, options, attributes=attributes, untouched=bool(seal and seal.untouched))
