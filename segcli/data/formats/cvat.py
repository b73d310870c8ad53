"""CVAT's own XML, "CVAT for images" and "CVAT for video"."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

from segcli.config.data import DataConfig
from segcli.data.classes.tables import ClassTable, Row, clean_name, parse_color
from segcli.data.formats import painting
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_text
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import split_of
from segcli.errors import UserError

SIGN = re.compile("<annotations")
Shape = tuple[str, dict[str, str]]


def draw(
    record: tuple[dict[str, str], list[Shape]], size: painting.Size, how: Decoding
) -> Iterator[painting.Patch]:
    image, shapes = record
    painting.check_stated_size(image.get("height"), image.get("width"), size)
    for kind, fields in shapes:
        if kind != "tag":
            patch = _draw(kind, fields, size, how)
            patch.layer = int(fields.get("z_order", 0)) if how.revision > 1 else 0
            yield patch


def _draw(kind: str, fields: dict[str, str], size: painting.Size, how: Decoding) -> painting.Patch:
    name, degrees = clean_name(fields["label"]), float(fields.get("rotation", 0))
    if kind == "polygon":
        return painting.polygons(name, [re.split("[,;]", fields["points"])], size, how)
    if kind == "polyline" and how.revision > 1:
        return painting.line(name, re.split("[,;]", fields["points"]), size, how)
    if kind == "points":
        return painting.dots(name, kind, re.split("[,;]", fields["points"]), size, how)
    if kind == "mask":
        top, left, height, width = (int(fields[key]) for key in ("top", "left", "height", "width"))
        if not (0 < height <= size[0] + 1 and 0 < width <= size[1] + 1):
            raise ValueError("a mask is larger than its image")
        covered = painting.from_runs([int(run) for run in fields["rle"].split(",")], height * width)
        return painting.Patch(name, covered.reshape(height, width), top, left)
    if kind == "box":
        corners = painting.box_corners(*(float(fields[key]) for key in ("xtl", "ytl", "xbr", "ybr")))
        return painting.box(name, painting.turned(corners, degrees), size, how)
    if kind == "ellipse":
        outline = painting.ellipse(*(float(fields[key]) for key in ("cx", "cy", "rx", "ry")))
        return painting.polygons(name, [painting.turned(outline, degrees)], size, how)
    return painting.left_out(kind)


def _images(root: ElementTree.Element, tree: Tree) -> Iterator[tuple[dict[str, str], list[Shape]]]:
    """Each image's attributes and shapes. A video's tracks are written out for every frame."""
    for element in root.iterfind("image"):
        yield element.attrib, [(child.tag, child.attrib) for child in element]
    frames: dict[tuple[str, int], list[Shape]] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            shapes = frames[track.get("subset", ""), int(shape.attrib["frame"])]
            if shape.get("outside") != "1":
                shapes.append((shape.tag, {"label": track.get("label", ""), **shape.attrib}))
    if len({subset for subset, _ in frames}) == 1:
        # Frames that no track passes through show only background.
        subset, count = next(iter(frames))[0], int(root.findtext("meta/*/size") or 0)
        for number in range(min(count, len(tree.images))):
            frames.setdefault((subset, number), [])
    size = {side: root.findtext(f"meta//original_size/{side}") or "" for side in ("height", "width")}
    for (subset, number), shapes in frames.items():
        yield {"name": f"frame_{number:06}", "subset": subset, **size}, shapes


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
    for file in tree.files_like(SIGN, ".xml"):
        root = _parse(tree.path(file))
        for label in root.iterfind("meta//labels/label"):
            if name := (label.findtext("name") or "").strip():
                rows.setdefault(name, Row(clean_name(name), color=parse_color(label.findtext("color"))))
        finding.table = ClassTable(tuple(rows.values()), file) if rows else None
        with painting.malformed(tree.path(file)):
            images = list(_images(root, tree))
        for attributes, shapes in images:
            written, subset = attributes.get("name", ""), attributes.get("subset", "")
            # A project's export has a folder for each subset, and the same names may occur in each.
            reference = f"images/{subset}/{written}" if subset and tree.revision > 1 else written
            image = tree.locate(reference, file) or tree.locate(written, file)
            labels = painting.Shapes((tree.path(file),), draw, (attributes, shapes), written, subset)
            finding.add(image, written, labels, split_of(subset))
    return finding
