"""Readers of annotation files. Each gives a file's shapes, and knows nothing of the folder around it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from segcli.data.formats import (
    aperio,
    cellpose,
    coco,
    cvat,
    geojson,
    imagej,
    label_studio,
    labelme,
    matlab,
    run_length_csv,
    via,
    yolo,
)
from segcli.data.formats.painting import Document, Options, one_image
from segcli.data.io.text import head


@dataclass(frozen=True)
class Format:
    name: str
    """The value of data.layout."""
    title: str
    suffixes: tuple[str, ...]
    is_one: Callable[[str], object]
    """Tells from the start of a file whether it is of this format."""
    read: Callable[[str, Options], Document]
    settings: tuple[str, ...] = ()
    """Of the keys that only some layouts have, those that this one has."""
    class_titles: tuple[str, ...] = ()
    """Attributes that name the class in this format, besides the common ones."""
    names_images: bool = False
    """Whether a file lists its images. Otherwise it labels one, and is named after it."""


_JSON, _LINES, _NAMED = (".json",), ("line_width",), ("line_width", "class_from")
_Listing = partial(Format, names_images=True)
# The more particular sign comes first.
FORMATS = {
    entry.name: entry
    for entry in (
        Format(
            "labelme", "LabelMe JSON", _JSON, labelme.SIGN.search, partial(one_image, labelme.draw), _LINES
        ),
        _Listing("via", "VIA JSON", _JSON, via.SIGN.search, via.read, _NAMED, ("name", "type", "*")),
        _Listing(
            "labelstudio", "Label Studio JSON", _JSON, label_studio.SIGN.search, label_studio.read, _LINES
        ),
        Format("geojson", "GeoJSON", (".geojson", ".json"), geojson.SIGN.search, geojson.read, _NAMED),
        _Listing("coco", "COCO JSON", _JSON, coco.SIGN.search, coco.read),
        _Listing("cvat", "CVAT XML", (".xml",), cvat.SIGN.search, cvat.read, _LINES),
        Format("aperio", "Aperio XML", (".xml",), aperio.SIGN.search, aperio.read, _NAMED),
        Format("yolo", "YOLO", (".txt",), yolo.SIGN.search, yolo.read),
        _Listing(
            "rle",
            "run-length CSV",
            (".csv", ".tsv"),
            run_length_csv.is_table_of_runs,
            run_length_csv.read,
            ("run_order", "class_from"),
            run_length_csv.CLASS_TITLES,
        ),
        Format("imagej", "ImageJ ROI", (".roi", ".zip"), imagej.SIGN.match, imagej.read, _NAMED),
        Format("cellpose", "Cellpose", (".npy",), cellpose.SIGN.search, partial(one_image, cellpose.draw)),
        Format("matlab", "MATLAB", (".mat",), lambda start: True, partial(one_image, matlab.draw)),
    )
}
SUFFIXES = frozenset(suffix for entry in FORMATS.values() for suffix in entry.suffixes)


def format_of(path: str) -> Format | None:
    fitting = [entry for entry in FORMATS.values() if path.lower().endswith(entry.suffixes)]
    start = head(path, 1 << 16 if path.lower().endswith(("json", ".xml")) else 4096) if fitting else ""
    return next((entry for entry in fitting if entry.is_one(start)), None)
