"""CVAT's own XML, "CVAT for images" and "CVAT for video"."""

import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from segcli.data.classes.tables import Row, clean_name, parse_color
from segcli.data.formats import records
from segcli.data.formats.painting import Document, Drawn, Options, Shapes
from segcli.data.formats.records import Kind, MalformedError, Patch, Shape, Size, geometry, record, typed
from segcli.data.io.decoding import Decoding

SIGN = re.compile("<annotations")
_KINDS: dict[str, Kind] = {"polygon": "polygon", "polyline": "line", "points": "points"}
Elements = list[tuple[str, dict[str, str]]]
"""The tag and the attributes of each shape."""


def draw(image: tuple[str | None, str | None, Elements], size: Size, how: Decoding) -> Iterator[Drawn]:
    height, width, elements = image
    records.check_stated_size(height, width, size)
    for tag, fields in elements:
        if tag != "tag":
            labelled = record(fields, label=str, z_order=0)
            shape = _shape(records.class_name(labelled.label), tag, fields, size)
            shape.layer = labelled.z_order
            yield shape


def _shape(name: str, tag: str, fields: dict[str, str], size: Size) -> Shape | Patch:
    if tag in _KINDS:
        return Shape(name, _KINDS[tag], [re.split("[,;]", geometry(fields, points=str).points)])
    if tag == "mask":
        mask = geometry(fields, rle=str, top=int, left=int, height=int, width=int)
        if not (0 < mask.height <= size[0] + 1 and 0 < mask.width <= size[1] + 1):
            raise MalformedError("a mask is larger than its image")
        covered = records.from_runs(mask.rle.split(","), mask.height * mask.width)
        return Patch(name, covered.reshape(mask.height, mask.width), mask.top, mask.left)
    if tag == "box":
        box = geometry(fields, xtl=float, ytl=float, xbr=float, ybr=float, rotation=0.0)
        corners = records.box_corners(box.xtl, box.ytl, box.xbr, box.ybr)
        return Shape(name, "box", [records.turned(corners, box.rotation)])
    if tag == "ellipse":
        oval = geometry(fields, cx=float, cy=float, rx=float, ry=float, rotation=0.0)
        points = records.ellipse(oval.cx, oval.cy, oval.rx, oval.ry)
        return Shape(name, "polygon", [records.turned(points, oval.rotation)])
    if tag in ("cuboid", "skeleton"):
        return records.left_out(tag)
    raise MalformedError(f"unknown shape <{tag}>")


def _frames(root: Element, max_frames: int) -> dict[tuple[str, int], Elements]:
    """The shapes of each subset's frames. A video's tracks are written out for every frame."""
    frames: dict[tuple[str, int], Elements] = defaultdict(list)
    for track in root.iterfind("track"):
        for shape in track:
            shapes = frames[track.get("subset", ""), typed(int, shape.get("frame"), "frame")]
            if shape.get("outside") != "1":
                shapes.append((shape.tag, {"label": track.get("label", ""), **shape.attrib}))
    if len({subset for subset, _ in frames}) == 1:
        stated = {field.tag: field.text.strip() for field in root.iterfind("meta/*/*") if field.text}
        stated |= re.findall(r"(\w+)=(\w+)", stated.get("frame_filter", ""))
        video, subset = geometry(stated, size=0, start_frame=0, step=1), next(iter(frames))[0]
        # Frames that no track passes through show only background.
        for index in range(min(video.size, max_frames)):
            frames.setdefault((subset, video.start_frame + index * video.step), [])
    return frames


def read(path: str, options: Options) -> Document:
    root, document = records.read_xml(path), Document()
    for label in root.iterfind("meta//labels/label"):
        if name := (label.findtext("name") or "").strip():
            document.classes.append(Row(clean_name(name), color=parse_color(label.findtext("color"))))

    def add(name: str, subset: str, height: str | None, width: str | None, elements: Elements) -> None:
        # A project's export has a folder for each subset, and the same names may occur in each.
        references = [f"images/{subset}/{name}", name] if subset else [name]
        document.entries.append(Shapes((path,), draw, (height, width, elements), references, subset))

    for image in root.iterfind("image"):
        elements = [(child.tag, child.attrib) for child in image]
        add(image.get("name", ""), image.get("subset", ""), image.get("height"), image.get("width"), elements)
    height, width = (root.findtext(f"meta//original_size/{side}") for side in ("height", "width"))
    for (subset, number), elements in _frames(root, options.max_frames).items():
        add(f"frame_{number:06}", subset, height, width, elements)
    document.is_complete = root.find("track") is not None
    return document
