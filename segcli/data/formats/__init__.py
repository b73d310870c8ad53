"""The registry of label formats. Each is a module here, and a line in FORMATS."""

from collections.abc import Callable
from dataclasses import dataclass

from segcli.config.data import DataConfig
from segcli.data.formats import coco, cvat, geojson, label_studio, labelme, run_length_csv, via, yolo
from segcli.data.layouts import cityscapes, folders, lists, voc
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree


@dataclass(frozen=True)
class Format:
    name: str
    """The value of data.layout."""
    find: Callable[[Tree, DataConfig], Finding]
    title: str = ""
    """For a format of shapes, what its files are called. Formats of mask files have none."""
    suffixes: tuple[str, ...] = ()
    is_one: Callable[[str], object] = bool
    """Tells from the start of a file whether it is of this format."""
    settings: tuple[str, ...] = ("palette", "threshold", "class_from")
    """Of the keys that only some formats have, those that this one has."""
    revision: int = 1
    """The first revision of the reading rules that has the format."""


_JSON = (".json",)
_NAMED_LINES = ("line_width", "class_from")
# In the order in which they are tried.
FORMATS = {
    entry.name: entry
    for entry in (
        Format("cityscapes", cityscapes.find, settings=("palette",)),
        Format("voc", voc.find),
        Format("lists", lists.find, settings=("palette", "threshold")),
        Format("folders", folders.find),
        Format("coco", coco.find, "COCO JSON", _JSON, coco.SIGN.search, ()),
        Format("labelme", labelme.find, "LabelMe JSON", _JSON, labelme.SIGN.search, ("line_width",)),
        Format("cvat", cvat.find, "CVAT XML", (".xml",), cvat.SIGN.search, ("line_width",)),
        Format("yolo", yolo.find, "YOLO polygon", (".txt",), yolo.SIGN.search, ()),
        Format(
            "labelstudio",
            label_studio.find,
            "Label Studio JSON",
            _JSON,
            label_studio.SIGN.search,
            ("line_width",),
            2,
        ),
        Format("via", via.find, "VIA JSON", _JSON, via.SIGN.search, _NAMED_LINES, 2),
        Format(
            "geojson", geojson.find, "GeoJSON", (".geojson", ".json"), geojson.SIGN.search, _NAMED_LINES, 2
        ),
        Format(
            "rle",
            run_length_csv.find,
            "run-length CSV",
            (".csv", ".tsv"),
            run_length_csv.is_table_of_runs,
            ("run_order", "class_from"),
            2,
        ),
    )
}
