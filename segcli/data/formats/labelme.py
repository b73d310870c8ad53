"""LabelMe JSON: a file of shapes for each image."""

import base64
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from segcli.config.data import DataConfig
from segcli.data.classes.tables import clean_name, is_background
from segcli.data.formats import painting
from segcli.data.io import seals
from segcli.data.io.decoding import Decoding, decode
from segcli.data.io.images import bands_of
from segcli.data.io.text import read_json
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.layouts.words import split_of
from segcli.data.samples import Sample
from segcli.errors import UserError

SIGN = re.compile(r'"(shapes|imageData|imagePath)"\s*:')
# As LabelMe's own converters draw them.
_LINE_WIDTH = 10
_POINT_RADIUS = 5


def draw(path: str, size: painting.Size, how: Decoding) -> Iterator[painting.Patch | seals.Seal]:
    document = read_json(path)
    painting.check_stated_size(document.get("imageHeight"), document.get("imageWidth"), size)
    if sealed := seals.KEY in document:
        approved = (document.get("flags") or {}).get(seals.CHECKED) is True
        yield seals.Seal.read(document[seals.KEY], digest(document["shapes"]), approved)
    layer = 0
    for shape in document["shapes"]:
        if sealed and shape.get("shape_type") == "polygon" and len(shape["points"]) < 3:
            shape["points"] *= 3  # LabelMe drops the repeated corners of a predicted pixel or line.
        patch = _draw(shape, size, path, how)
        # A background shape is LabelMe's eraser: it covers all that was drawn before it.
        erases = is_background(patch.name) and how.revision > 1
        patch.layer, layer = layer + erases, layer + 2 * erases
        patch.group = shape.get("group_id")
        yield patch


def digest(shapes: list[dict[str, Any]]) -> str:
    return seals.shapes_digest((shape["label"], shape["points"]) for shape in shapes)


def _draw(shape: dict[str, Any], size: tuple[int, int], path: str, how: Decoding) -> painting.Patch:
    name, kind = clean_name(shape["label"]), shape.get("shape_type") or "polygon"
    points = painting.points_of(shape["points"], size)
    if kind == "mask":
        covered = bands_of(decode(path, how, base64.b64decode(shape["mask"])))[..., 0] > 0
        return painting.Patch(name, covered, int(points[0, 1]), int(points[0, 0]))
    radius = float(np.hypot(*(points[1] - points[0]))) if kind == "circle" else _POINT_RADIUS
    line_width, remark = how.line_width or _LINE_WIDTH, painting.outside_remark(points, size)
    painting.check_length([points])
    top, left, height, width = painting.bounds(points, size, margin=radius + line_width)
    points = points - (left, top)
    canvas = Image.new("L", (width, height))
    pen, outline = ImageDraw.Draw(canvas), points.ravel().tolist()
    if kind == "rectangle":
        pen.rectangle([*points.min(0), *points.max(0)], fill=1, outline=1)
        remark = remark or "Rectangles are filled"
    elif kind in ("circle", "point", "points"):
        for centre in points[:1] if kind == "circle" else points:
            pen.ellipse([*(centre - radius), *(centre + radius)], fill=1, outline=1)
    elif kind in ("line", "linestrip"):
        pen.line(outline, fill=1, width=line_width)
        remark = remark or painting.line_remark(line_width, how)
    elif kind not in ("polygon", "rotation", "oriented_rectangle"):
        raise ValueError(f"unknown shape_type {kind}")
    elif len(points) >= 3:
        pen.polygon(outline, fill=1, outline=1)
    else:
        remark = "Polygons of fewer than three points cover no pixel"
    stroke_of = name if kind in ("point", "points", "line", "linestrip") else ""
    return painting.Patch(name, np.asarray(canvas) > 0, top, left, remark=remark, stroke_of=stroke_of)


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    files = tree.annotation_files(".json")
    shaped = set(tree.files_like(SIGN, ".json"))
    for file in files if shaped else []:
        folder, stem, _ = tree.files[file]
        # imagePath goes stale when files are renamed, so the image beside the file comes first.
        beside = [image for image in tree.same_stem(stem) if tree.files[image][0] == folder]
        if file not in shaped and not beside:
            continue
        try:
            image = beside[0] if len(beside) == 1 else _named_image(tree, file)
        except UserError as error:
            finding.notes.problems.append(str(error))
            continue
        if image is None:
            finding.orphans.append(file)
        else:
            split = split_of(parts_of(image)[0]) or split_of(folder)
            finding.pairs.append(
                Sample(image, painting.Shapes((tree.path(file),), draw, tree.path(file)), split)
            )
    return finding


def _named_image(tree: Tree, file: str) -> str | None:
    """The image that the file names, or else the file itself if it holds a copy."""
    document = read_json(tree.path(file))
    with painting.malformed(tree.path(file)):
        copy = file if document.get("imageData") else None
        try:
            return (
                tree.locate(document.get("imagePath") or "", file)
                or tree.locate(tree.files[file][1], file)
                or copy
            )
        except UserError:
            if copy is None:
                raise
            return copy
