"""Label Studio's JSON export: polygons, brush strokes, ellipses, rectangles and points."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.tables import clean_name
from segcli.data.formats import painting
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_json
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import split_of
from segcli.wording import counted, some

SIGN = re.compile(r'^\W*\[.*"(annotations|completions)"\s*:\s*\[', re.DOTALL)
_SHAPES = ("polygon", "brush", "magicwand", "rectangle", "ellipse", "keypoint")


def draw(results: list[dict[str, Any]], size: painting.Size, how: Decoding) -> Iterator[painting.Patch]:
    # A region is several results with one id: its shape, and any labels or choices that have own controls.
    labels = {result.get("id"): result["value"]["labels"] for result in results if result["type"] == "labels"}
    drawn = {result.get("id") for result in results if result["type"].removesuffix("labels") in _SHAPES}
    for result in results:
        kind = result["type"].removesuffix("labels")
        if kind in _SHAPES:
            painting.check_stated_size(result.get("original_height"), result.get("original_width"), size)
            names = result["value"].get(f"{kind}labels") or labels.get(result.get("id")) or []
            patch = _draw(clean_name(names[0] if names else "object"), kind, result["value"], size, how)
            if patch.name and len(names) > 1:
                patch.remark = "Of a region's several labels, the first is its class"
            elif patch.name and not names:
                patch.remark = "Regions without a label are read as the class `object`"
            yield patch
        elif "original_width" in result and not (result.get("id") and result["id"] in drawn):
            yield painting.left_out(result["type"])


def _draw(name: str, kind: str, value: dict[str, Any], size: painting.Size, how: Decoding) -> painting.Patch:
    across, down = size[1] / 100, size[0] / 100  # Coordinates are percentages.
    if kind == "polygon":
        points = np.array(value["points"], float).reshape(-1, 2) * (across, down)
        return painting.polygons(name, [points], size, how)
    if kind in ("brush", "magicwand"):
        alpha = _unpack(value["rle"], 4 * size[0] * size[1])[3::4].reshape(size)
        return painting.cropped(name, alpha > alpha.max() // 2)
    # This is a rectangle's top left corner and an ellipse's centre, and each turns about it.
    x, y, degrees = value["x"] * across, value["y"] * down, value.get("rotation") or 0
    if kind == "keypoint":
        return painting.dots(name, "keypointlabels", [x, y], size, how)
    if kind == "ellipse":
        outline = painting.ellipse(x, y, value["radiusX"] * across, value["radiusY"] * down)
        return painting.polygons(name, [painting.turned(outline, degrees)], size, how)
    corners = painting.box_corners(x, y, x + value["width"] * across, y + value["height"] * down)
    return painting.box(name, painting.turned(corners, degrees, (x, y)), size, how)


def _unpack(packed: list[int], length: int) -> np.ndarray:
    """The RGBA bytes of a brush layer.

    The bits give their number, the size of a value and four sizes for a run's length. Each run then says
    whether one value repeats, which size its length has, that length, and its value or values.
    """
    bits, position = (np.unpackbits(np.frombuffer(bytes(list(packed)), np.uint8)) + ord("0")).tobytes(), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("a brush stroke is cut short")
        return int(bits[position - count : position], 2)

    if take(32) != length:
        raise ValueError("a brush stroke was drawn on an image of another size")
    value_bits, length_bits = take(5) + 1, [take(4) + 1 for _ in range(4)]
    values = bytearray()
    while len(values) < length:
        repeats, count = take(1), take(length_bits[take(2)]) + 1
        values += (
            bytes([take(value_bits)]) * count if repeats else bytes(take(value_bits) for _ in range(count))
        )
    return np.frombuffer(values, np.uint8)[:length]


def _image(task: dict[str, Any], tree: Tree, file: str) -> tuple[str, str | None]:
    """What the task calls its image, and that file. The project chooses the name of the field."""
    texts = [
        text
        for key, text in sorted(task["data"].items(), key=lambda item: item[0] != "image")
        if isinstance(text, str)
    ]
    references = [text.partition("?d=")[2] or text.partition("?")[0] for text in texts]
    found = ((reference, tree.locate(reference, file)) for reference in references)
    return next((pair for pair in found if pair[1]), ("".join(references[:1]), None))


def _authority(annotation: dict[str, Any]) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""


def find(tree: Tree, config: DataConfig) -> Finding:
    finding, disputed = Finding(), []
    for file in tree.files_like(SIGN, ".json"):
        with painting.malformed(tree.path(file)):
            for number, task in enumerate(read_json(tree.path(file))):
                annotations = task.get("annotations") or task.get("completions") or []
                if done := [entry for entry in annotations if not entry.get("was_cancelled")]:
                    written, image = _image(task, tree, file)
                    disputed += [image] if image and len(done) > 1 else []
                    results = max(reversed(done), key=_authority)["result"]
                    labels = painting.Shapes((tree.path(file),), draw, results, written, str(number))
                    finding.add(image, written, labels, split_of(file))
    if disputed:
        finding.notes.warnings.append(
            "Of several annotations, the ground truth or else the latest is used: "
            f"{counted(len(disputed), 'image')} ({some(disputed, 3)})."
        )
    return finding
