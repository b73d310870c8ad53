"""CVAT's own XML, "CVAT for images"."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np

from segcli.config.data import DataConfig
from segcli.data import painting
from segcli.data.decoding import Decoding
from segcli.data.labels.tables import ClassTable, Row, clean_name, parse_color
from segcli.data.masks import RawMask
from segcli.data.pairing.finding import Finding, Pair
from segcli.data.pairing.tree import Tree, parts_of
from segcli.data.pairing.words import split_of
from segcli.data.textfiles import head, read_text
from segcli.errors import UserError

Shape = tuple[str, dict[str, str]]


@dataclass(frozen=True)
class CvatLabels:
    files: tuple[str]
    signature: str
    image: dict[str, str]
    shapes: list[Shape]

    def read(self, size: tuple[int, int], how: Decoding) -> RawMask:
        where = f"{self.files[0]}, image {self.signature}"
        with painting.malformed(where):
            painting.check_stated_size(where, self.image.get("height"), self.image.get("width"), size)
            patches = [_draw(kind, fields, size) for kind, fields in self.shapes if kind != "tag"]
        remarks = ["Lines, points and skeletons cover no area and are left out"] * (None in patches)
        return painting.paint([patch for patch in patches if patch], size, remarks)


def _draw(kind: str, fields: dict[str, str], size: tuple[int, int]) -> painting.Patch | None:
    name = clean_name(fields["label"])
    if kind == "polygon":
        return painting.polygons(name, [re.split("[,;]", fields["points"])], size)
    if kind == "mask":
        top, left, height, width = (int(fields[key]) for key in ("top", "left", "height", "width"))
        if not (0 < height <= size[0] + 1 and 0 < width <= size[1] + 1):
            raise ValueError("a mask is larger than its image")
        covered = painting.from_runs([int(run) for run in fields["rle"].split(",")], height * width)
        return painting.Patch(name, covered.reshape(height, width), top, left)
    if kind == "box":
        corners = painting.box_corners(*(float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr")))
        outline = np.array(corners).view(complex)
    elif kind == "ellipse":
        x, y, across, down = (float(fields[key]) for key in ("cx", "cy", "rx", "ry"))
        angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
        outline = x + across * np.cos(angles) + 1j * (y + down * np.sin(angles))
    else:
        return None
    turn = np.exp(1j * np.radians(float(fields.get("rotation", 0))))
    return painting.polygons(name, [((outline - outline.mean()) * turn + outline.mean()).view(float)], size)


def _parse(path: str) -> ElementTree.Element:
    text = read_text(path).lstrip()
    if "<!ENTITY" in text:
        raise UserError(f"{path}: defines XML entities, which CVAT never writes. Export it again.")
    try:
        return ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise UserError(f"{path}: not valid XML ({error}). Export it again.") from None


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    rows: dict[str, Row] = {}
    for file in tree.annotation_files(".xml"):
        if "<annotations" not in head(tree.path(file)):
            continue
        root = _parse(tree.path(file))
        for label in root.iterfind("meta//labels/label"):
            if name := (label.findtext("name") or "").strip():
                rows.setdefault(name, Row(clean_name(name), color=parse_color(label.findtext("color"))))
        finding.table = ClassTable(tuple(rows.values()), file) if rows else None
        for element in root.iterfind("image"):
            written = element.get("name", "")
            image = tree.locate(written, file)
            if image is None:
                finding.orphans.append(written)
                continue
            shapes = [(child.tag, child.attrib) for child in element]
            split = split_of(element.get("subset", "")) or split_of(parts_of(image)[0])
            finding.pairs.append(
                Pair(image, CvatLabels((tree.path(file),), written, element.attrib, shapes), split)
            )
    return finding
