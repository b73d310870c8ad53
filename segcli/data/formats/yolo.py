"""YOLO polygons: a text file for each image, with a class number and an outline on each line."""

import re
from collections.abc import Iterator
from hashlib import sha1

import numpy as np

from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles
from segcli.data.classes.table_search import chosen_table, find_table
from segcli.data.classes.tables import ClassTable, Row, is_background
from segcli.data.formats import painting
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import head, lines_of, read_lines
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.keys import match_to_images
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.layouts.ultralytics import read_project
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted

SIGN = re.compile(r"^\d+( +[01]?\.\d+){6}")
_OBJECT = re.compile(r"\s*\d+(\.0*)?([\s,]+[-+.\deE]+){4,}\s*")


def draw(record: tuple[str, dict[int, str]], size: painting.Size, how: Decoding) -> Iterator[painting.Patch]:
    path, names = record
    for number, line in enumerate(read_lines(path), 1):
        if fields := _fields(line):
            with painting.malformed(f"{path}, line {number}"):
                yield _object([float(field) for field in fields], names, size, how)


def _object(fields: list[float], names: dict[int, str], size: painting.Size, how: Decoding) -> painting.Patch:
    category, *outline = fields
    if not category.is_integer() or category < 0 or (names and category not in names):
        raise ValueError(f"class {category:g} is not in the class table")
    if len(outline) < 4 or len(outline) % 2:
        raise ValueError("expected a class, then x and y for each point")
    if max(map(abs, outline)) > 2:
        raise ValueError("coordinates must be fractions of the image's size, not pixels")
    name = names.get(int(category), f"class {category:g}")
    if len(outline) == 4:
        x, y, width, height = outline
        corners = painting.box_corners(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        return painting.box(name, np.reshape(corners, (-1, 2)) * size[::-1], size, how)
    return painting.polygons(name, [np.reshape(outline, (-1, 2)) * size[::-1]], size, how)


def _fields(line: str) -> list[str]:
    return [] if line.lstrip().startswith("#") else line.replace(",", " ").split()


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    texts = tree.annotation_files(".txt")
    named = [file for file in texts if tree.same_stem(tree.files[file][1])]
    matches = match_to_images(tree, named) if named else []
    outlines = _first_outline([tree.path(match.mask.file) for match in matches])
    if outlines is None:
        return finding
    project = read_project(tree)
    # After its box, a pose has x, y and a visibility of 0, 1 or 2 for each key point.
    flags = {field.rstrip("0").rstrip(".") if "." in field else field for field in outlines[7::3]}
    has_flags = len(outlines) % 3 == 2 and "2" in flags and flags <= {"0", "1", "2"}
    if tree.revision > 1 and (project.pose_file or has_flags):
        raise UserError(
            f"{tree.path(project.pose_file or matches[0].mask.file)}: these are YOLO pose labels, which hold "
            "key points but no outlines. Export the labels for segmentation."
        )
    names, finding.table = _class_names(tree, config)
    signature = sha1(ascii(names).encode()).hexdigest()
    for match in matches:
        label, (image, *others) = match.mask, match.images
        if others:
            finding.notes.problems.append(
                f"{tree.path(label.file)} fits {image.file} and {others[0].file}. Choose with data.images."
            )
        source = painting.Shapes(
            (tree.path(label.file),), draw, (tree.path(label.file), names), settings=signature
        )
        finding.pairs.append(
            Sample(
                image.file, source, project.split_of(image.file) or image.folder.split or label.folder.split
            )
        )
    if tree.revision > 1:
        _add_backgrounds(tree, finding)
    matched = {match.mask.file for match in matches}
    label_folders = {match.mask.folder.path for match in matches}
    lone = [file for file in texts if file not in matched and tree.files[file][0] in label_folders]
    finding.orphans = [file for file in lone if _OBJECT.match(head(tree.path(file), 200))]
    return finding


def _add_backgrounds(tree: Tree, finding: Finding) -> None:
    """In this format, an image without objects needs no label file."""
    splits = {tree.files[pair.name][0]: pair.split for pair in finding.pairs}
    paired = {pair.name for pair in finding.pairs}
    unwanted = {parts_of(file)[1] for file in tree.excluded if file.endswith(".txt")}
    beside = [file for file in tree.images if tree.files[file][0] in splits]
    lone = [file for file in beside if file not in paired and tree.files[file][1] not in unwanted]
    finding.pairs += [Sample(file, MaskFiles(()), splits[tree.files[file][0]]) for file in lone]
    if lone:
        finding.notes.guesses.append(
            f"Used as pure background, as YOLO does: {counted(len(lone), 'image')} "
            "without a label file (data.empty)."
        )


def _first_outline(paths: list[str]) -> list[str] | None:
    boxes = None
    for path in paths:
        for line in lines_of(head(path)):
            if _OBJECT.fullmatch(line):
                if len(_fields(line)) > 5:
                    return _fields(line)
                boxes = boxes or path
    if boxes:
        raise UserError(
            f"{boxes}: these YOLO labels hold boxes but no outlines. Export them for segmentation."
        )
    return None


def _class_names(tree: Tree, config: DataConfig) -> tuple[dict[int, str], ClassTable | None]:
    """Class numbers are named by the data's own table or, failing that, by the user's."""
    try:
        is_off = str(config.classes).lower() == "none"
        table = None if is_off else find_table(tree.root, tree.files, Notes(), by_content=False)
    except UserError:
        if config.classes == "auto":
            raise
        table = None
    if table is None and (table := chosen_table(config, tree.root)):
        table = ClassTable(
            table.rows[is_background(table.rows[0].name) and not table.has_values :], table.source
        )
    if table is None:
        return {}, None
    names = {
        value: row.name for value, row in zip(table.values(), table.rows, strict=True) if value is not None
    }
    return names, ClassTable(tuple(Row(names[value]) for value in sorted(names)), table.source)
