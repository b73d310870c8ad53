"""COCO JSON: polygons and both run-length forms."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.tables import ClassTable, Row, clean_name
from segcli.data.formats import painting
from segcli.data.io import seals
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import read_json
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.layouts.words import split_of
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

Owners = dict[str, dict[str | None, painting.Shapes]]
"""For each image and split, its labels."""
SIGN = re.compile(r'^\W*\{.*"(file_name|category_id)"\s*:', re.DOTALL)
_KEYS = re.compile(r'"(images|annotations|categories|licenses|info)"\s*:')


def draw(
    record: tuple[Any, Any, list[tuple[str, Any, Any, bool]], seals.Seal | None],
    size: painting.Size,
    how: Decoding,
) -> Iterator[painting.Patch | seals.Seal]:
    """`record` is the height and width, each object's class, outline, box and `iscrowd`, and the seal."""
    if record[3] is not None:
        yield record[3]
    painting.check_stated_size(record[0], record[1], size)
    for name, shape, box, crowd in record[2]:
        if isinstance(shape, dict):
            painting.check_stated_size(shape["size"][0], shape["size"][1], size)
            yield replace(painting.run_lengths(name, shape["counts"], size), one_object=not crowd)
        elif shape:
            yield painting.polygons(name, shape if isinstance(shape[0], list) else [shape], size, how)
        elif box:
            left, top, width, height = map(float, box)
            yield painting.box(name, painting.box_corners(left, top, left + width, top + height), size, how)


def digest(objects: Iterable[tuple[str, Any]]) -> str:
    """Of each object's class and segmentation."""
    return seals.shapes_digest(
        (f"{name} {shape['counts']}", [])
        if isinstance(shape, dict)
        else (name, np.hstack([[], *(shape or [])]))
        for name, shape in objects
    )


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    files = tree.files_like(_KEYS, ".json")
    # The official download labels the same photos for several tasks.
    if any(tree.files[file][1].startswith("instances_") for file in files):
        files = [f for f in files if not re.match("captions_|person_keyp|stuff_|panoptic_", tree.files[f][1])]
    categories: dict[str, float] = {}
    owners: Owners = defaultdict(dict)
    used = []
    # A file of everything, left beside the files of its splits, adds only what they lack.
    for file in sorted(files, key=lambda file: _split(file) is None):
        try:
            with painting.malformed(tree.path(file)):
                before = len(finding.pairs)
                _read(tree, file, finding, categories, owners)
                used += [file] * (len(finding.pairs) > before)
        except UserError as error:
            finding.notes.problems.append(str(error))
    if used:
        finding.table = ClassTable(
            tuple(Row(name) for name in sorted(categories, key=categories.__getitem__)), used[0]
        )
        finding.notes.guesses.append(f"The labels are the objects in {some(used)} (data.masks).")
    return finding


def _split(file: str) -> str | None:
    folder, stem, _ = parts_of(file)
    return split_of(stem) or split_of(folder)


def _id(value: Any) -> str:
    """The same for 7, 7.0 and "7"."""
    return str(value).strip().removesuffix(".0")


def _read(tree: Tree, file: str, finding: Finding, categories: dict[str, float], owners: Owners) -> None:
    document = read_json(tree.path(file))
    if not isinstance(document, dict) or not document.get("annotations") or "images" not in document:
        return
    if not any(item.get("segmentation") for item in document["annotations"]):
        if any("bbox" in item for item in document["annotations"]):
            raise UserError(
                f"{tree.path(file)}: holds boxes but no outlines. Export it for segmentation, "
                "or choose other files with data.masks."
            )
        return
    names = {_id(category["id"]): clean_name(category["name"]) for category in document["categories"]}
    objects = defaultdict(list)
    for item in document["annotations"]:
        if (category := _id(item["category_id"])) not in names:
            raise UserError(
                f"{tree.path(file)}: an object has category_id {category}, which `categories` lacks."
            )
        shape = item.get("segmentation"), item.get("bbox"), bool(item.get("iscrowd"))
        objects[_id(item["image_id"])].append((names[category], *shape))
    # Roboflow adds the project itself as a category, the parent of the real ones.
    parents = {c.get("supercategory") for c in document["categories"] if c.get("supercategory") != c["name"]}
    parents -= {name for group in objects.values() for name, *_ in group}
    for number, label in names.items():
        if label not in parents:
            categories.setdefault(label, int(number) if number.isdigit() else float("inf"))
    ids = [_id(image["id"]) for image in document["images"]]
    if len(set(ids)) < len(ids):
        raise UserError(f"{tree.path(file)}: several images have the same id. Give each its own.")
    if strays := objects.keys() - set(ids):
        lost = counted(len(strays), "image id")
        finding.notes.warnings.append(
            f"{file} has objects for {lost} that it does not list: {some(sorted(strays))}."
        )
    for number, image in zip(ids, document["images"], strict=True):
        try:
            name = tree.locate(image["file_name"], file)
        except UserError as error:
            finding.notes.problems.append(str(error))
            continue
        if name is None:
            finding.orphans.append(image["file_name"])
            continue
        split = _split(file) or split_of(parts_of(name)[0])
        if _split(file) is None and any(_split(tree.relative(o.files[0])) for o in owners[name].values()):
            continue
        seal = None
        if seals.KEY in image:
            stored = {"classes": [], **document.get(seals.KEY, {}), **image[seals.KEY]}
            seal = seals.Seal.read(stored, digest(entry[:2] for entry in objects[number]))
        record = image.get("height"), image.get("width"), objects[number], seal
        labels = painting.Shapes((tree.path(file),), draw, record, image["file_name"], number)
        first = owners[name].setdefault(split, labels)
        if first is labels:
            finding.pairs.append(Sample(name, labels, split))
        elif sorted(map(repr, first.record[2])) != sorted(map(repr, objects[number])):
            raise UserError(
                f"{tree.path(file)}: labels {name}, and {tree.relative(first.files[0])} labels it otherwise. "
                "Choose a file with data.masks."
            )
