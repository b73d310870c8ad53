"""COCO JSON: polygons and both run-length forms."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from segcli.data.classes.tables import Row
from segcli.data.formats import records
from segcli.data.formats.painting import Document, Drawn, Options, Shapes
from segcli.data.formats.records import MalformedError, Shape, Size, UnusableError, geometry, record
from segcli.data.io import seals
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_json
from segcli.wording import counted, some

SIGN = re.compile(r'"(images|annotations|categories|licenses|info)"\s*:')
_COMPRESSED_RUNS = re.compile(r"(?:[P-o]{0,6}+[0-O])*+")


@dataclass(eq=False)
class Objects:
    """Those of one image. Two files that agree give equal ones."""

    annotations: list[tuple[str, dict[str, Any]]]
    """Each one's class, and its fields."""
    size: tuple[Any, Any] = (None, None)
    seal: seals.Seal | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Objects) and self._outlines() == other._outlines()

    def _outlines(self) -> list[str]:
        return sorted(
            repr((name, item.get("segmentation") or item.get("bbox"))) for name, item in self.annotations
        )


def draw(objects: Objects, size: Size, how: Decoding) -> Iterator[Drawn]:
    if objects.seal is not None:
        yield objects.seal
    records.check_stated_size(*objects.size, size)
    for name, item in objects.annotations:
        if item.get("segmentation"):
            outline = geometry(item, segmentation=list | dict, iscrowd=None)
            if isinstance(shape := outline.segmentation, dict):
                yield replace(records.cropped(name, _covered(shape, size)), one_object=not outline.iscrowd)
            else:
                yield Shape(name, "polygon", _polygons(shape))
        elif item.get("bbox"):
            # CVAT writes the rotation, in degrees about the centre, among the attributes.
            attributes = item["attributes"] if isinstance(item.get("attributes"), dict) else {}
            box = geometry(attributes | item, bbox=list, rotation=0.0)
            corner, sides = _pair(records.points_of(box.bbox), "bbox")
            corners = records.box_corners(*corner, *corner + sides)
            yield Shape(name, "box", [records.turned(corners, box.rotation) if box.rotation else corners])


def _pair(values: Any, name: str) -> tuple[Any, Any]:
    if len(values) != 2:
        raise MalformedError(f"'{name}' has the wrong number of values")
    return values[0], values[1]


def _covered(segmentation: dict[str, Any], size: Size) -> np.ndarray:
    runs = record(segmentation, size=list, counts=list | str)
    records.check_stated_size(*_pair(runs.size, "size"), size)
    if not isinstance(runs.counts, str):
        return records.from_runs(runs.counts, size[0] * size[1]).reshape(size[::-1]).T
    if not _COMPRESSED_RUNS.fullmatch(runs.counts):
        raise MalformedError("the compressed run lengths are damaged")
    from pycocotools import mask as coco_mask

    encoded = {"size": list(size), "counts": runs.counts.encode()}
    with suppress(ValueError):
        covered = coco_mask.decode(encoded)
        if covered.max() <= 1 and np.count_nonzero(covered) == coco_mask.area(encoded):
            return covered.view(bool)
    raise MalformedError("the run lengths do not add up to the image's size")


def digest(objects: Iterable[tuple[str, Any]]) -> str:
    """Of each object's class and segmentation."""
    return seals.shapes_digest(
        (f"{name} {shape.get('counts')}", [])
        if isinstance(shape, dict)
        else (name, np.hstack([[], *(records.points_of(p).ravel() for p in _polygons(shape))]))
        for name, shape in objects
    )


def _polygons(shape: Any) -> list[Any]:
    return shape if isinstance(shape, list) and shape and isinstance(shape[0], list) else [shape or []]


def _id(value: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")


def read(path: str, options: Options) -> Document:
    raw = read_json(path)
    if not isinstance(raw, dict) or not isinstance(raw.get("annotations"), list) or "images" not in raw:
        return Document()
    annotations = [item if isinstance(item, dict) else {} for item in raw["annotations"]]
    if not any(item.get("segmentation") for item in annotations):
        if any("bbox" in item for item in annotations):
            raise records.NoOutlinesError(
                f"{path}: holds boxes but no outlines. Export it for segmentation, "
                "or choose other files with data.masks."
            )
        return Document()
    file, document = record(raw, images=list, categories=list, segcli={}), Document()
    categories = [record(item, id=object, name=object, supercategory=None) for item in file.categories]
    names = {_id(category.id): records.class_name(category.name) for category in categories}
    if len(names) < len({(_id(category.id), str(category.name)) for category in categories}):
        raise UnusableError("several categories have the same id. Give each its own.")
    by_image = defaultdict(list)
    for item in annotations:
        if (category := _id(item.get("category_id"))) not in names or "image_id" not in item:
            lacking = f"category_id {category}, which `categories` lacks"
            lacking = lacking if "image_id" in item else "no image_id"
            raise UnusableError(f"an object has {lacking}. Mend the file or export it again.")
        by_image[_id(item["image_id"])].append((names[category], item))
    # Roboflow adds the project itself as a category, the parent of the real ones.
    parents = {str(c.supercategory) for c in categories if c.supercategory != c.name}
    parents -= {name for group in by_image.values() for name, _ in group}
    document.classes = [
        Row(name, int(key) if key.isdecimal() else None) for key, name in names.items() if name not in parents
    ]
    images: dict[str, Any] = {}
    first_of_name: dict[str, tuple[str, Objects]] = {}
    for item in file.images:
        image = record(item, id=object, file_name=str, height=None, width=None, segcli={})
        if (other := images.setdefault(key := _id(image.id), image)) is not image:
            raise UnusableError(
                f"{other.file_name} and {image.file_name} have the same id, {key}. Give each its own."
            )
        objects = Objects(by_image.pop(key, []), (image.height, image.width))
        if image.segcli:
            drawn = digest((name, item.get("segmentation")) for name, item in objects.annotations)
            objects.seal = records.seal_of({"classes": [], **file.segcli, **image.segcli}, drawn)
        first_key, first = first_of_name.setdefault(image.file_name, (key, objects))
        if first is not objects and first != objects:
            raise UnusableError(
                f"lists {image.file_name} twice, under the ids {first_key} and {key}, with other objects. "
                "If they are two images, give each its own file_name. Otherwise, keep one id."
            )
        document.entries.append(Shapes((path,), draw, objects, [image.file_name]))
    document.untouched = all(o.seal and o.seal.untouched for _, o in first_of_name.values())
    if by_image:
        document.guesses.append(
            f"Skipped: the objects of {counted(len(by_image), 'image id')} that {path} does not list "
            f"({some(sorted(by_image))})."
        )
    return document
