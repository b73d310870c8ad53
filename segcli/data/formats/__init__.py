"""The registry of label formats. Each is a module here, and a line in FORMATS."""

from collections.abc import Callable
from dataclasses import dataclass

from segcli.config.data import DataConfig
from segcli.data.formats import cityscapes, coco, cvat, folders, labelme, lists, voc, yolo
from segcli.data.pairing.finding import Finding
from segcli.data.pairing.tree import Tree


@dataclass(frozen=True)
class Format:
    name: str
    """The value of data.layout."""
    find: Callable[[Tree, DataConfig], Finding]
    drawn: bool = False
    """Whether the labels are shapes, rather than mask files."""


# In the order in which they are tried.
FORMATS = {
    format.name: format
    for format in (
        Format("cityscapes", cityscapes.find),
        Format("voc", voc.find),
        Format("lists", lists.find),
        Format("folders", folders.find),
        Format("coco", coco.find, drawn=True),
        Format("labelme", labelme.find, drawn=True),
        Format("cvat", cvat.find, drawn=True),
        Format("yolo", yolo.find, drawn=True),
    )
}
