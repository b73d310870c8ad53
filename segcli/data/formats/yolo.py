"""YOLO polygons: a text file for each image, with a class number and an outline on each line."""

import posixpath
import re
from dataclasses import dataclass
from hashlib import sha1

import numpy as np

from segcli.config.data import DataConfig
from segcli.data import painting
from segcli.data.decoding import Decoding
from segcli.data.labels.table_search import chosen_table, find_table
from segcli.data.labels.tables import ClassTable, Row, is_background
from segcli.data.masks import RawMask
from segcli.data.pairing.finding import Finding, Pair
from segcli.data.pairing.keys import UNRELATED, Entry, Matcher, by_folder, describe_folders
from segcli.data.pairing.tree import Tree, selects
from segcli.data.pairing.words import SPLIT_WORDS
from segcli.data.textfiles import head, lines_of, read_lines, read_yaml
from segcli.errors import UserError

_OBJECT = re.compile(r"\s*\d+(\.0*)?([\s,]+[-+.\deE]+){4,}\s*")


@dataclass(frozen=True)
class YoloLabels:
    files: tuple[str]
    signature: str
    names: dict[int, str]

    def read(self, size: tuple[int, int], how: Decoding) -> RawMask:
        patches, remarks = [], []
        for number, line in enumerate(read_lines(self.files[0]), 1):
            if fields := _fields(line):
                with painting.malformed(f"{self.files[0]}, line {number}"):
                    patches.append(self._draw([float(field) for field in fields], size))
                remarks += [painting.BOXES_REMARK] * (len(fields) == 5)
        return painting.paint(patches, size, remarks)

    def _draw(self, fields: list[float], size: tuple[int, int]) -> painting.Patch:
        category, *outline = fields
        if not category.is_integer() or category < 0 or (self.names and category not in self.names):
            raise ValueError(f"class {category:g} is not in the class table")
        if len(outline) < 4 or len(outline) % 2:
            raise ValueError("expected a class, then x and y for each point")
        if max(map(abs, outline)) > 2:
            raise ValueError("coordinates must be fractions of the image's size, not pixels")
        if len(outline) == 4:
            x, y, width, height = outline
            outline = painting.box_corners(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        name = self.names.get(int(category), f"class {category:g}")
        return painting.polygons(name, [np.reshape(outline, (-1, 2)) * size[::-1]], size)


def _fields(line: str) -> list[str]:
    return [] if line.lstrip().startswith("#") else line.replace(",", " ").split()


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    texts = tree.annotation_files(".txt")
    images = [file for file in tree.images if selects(tree.chosen_images, file)]
    folders = describe_folders({tree.files[file][0] for file in texts + images}, frozenset())

    def entries(files: list[str]) -> list[Entry]:
        return [Entry(file, folders[tree.files[file][0]], *tree.files[file][1:]) for file in files]

    matcher = Matcher([entry for entry in entries(images) if entry.folder.role != "mask"], UNRELATED)
    named = entries([file for file in texts if tree.same_stem(tree.files[file][1])])
    matches = [match for group in by_folder(named).values() for match in matcher.match(group)]
    if not _has_outlines([tree.path(match.mask.file) for match in matches]):
        return finding
    names, finding.table = _class_names(tree, config)
    signature = sha1(ascii(names).encode()).hexdigest()
    splits = _splits_in_yaml(tree)
    for label, (image, *others), _ in matches:
        if others:
            finding.notes.problems.append(
                f"{tree.path(label.file)} fits {image.file} and {others[0].file}. Choose with data.images."
            )
        stated = (split for folder, split in splits if f"/{folder}/" in f"/{image.file}")
        source = YoloLabels((tree.path(label.file),), signature, names)
        finding.pairs.append(Pair(image.file, source, next(stated, image.folder.split or label.folder.split)))
    matched = {match.mask.file for match in matches}
    label_folders = {match.mask.folder.path for match in matches}
    lone = [file for file in texts if file not in matched and tree.files[file][0] in label_folders]
    finding.orphans = [file for file in lone if _OBJECT.match(head(tree.path(file), 200))]
    return finding


def _has_outlines(paths: list[str]) -> bool:
    boxes = None
    for path in paths:
        for line in lines_of(head(path)):
            if _OBJECT.fullmatch(line):
                if len(_fields(line)) > 5:
                    return True
                boxes = boxes or path
    if boxes:
        raise UserError(
            f"{boxes}: these YOLO labels hold boxes but no outlines. Export them for segmentation."
        )
    return False


def _class_names(tree: Tree, config: DataConfig) -> tuple[dict[int, str], ClassTable | None]:
    """Class numbers are named by the data's own table or, failing that, by the user's."""
    try:
        table = None if str(config.classes).lower() == "none" else find_table(tree.root, tree.files)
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


def _splits_in_yaml(tree: Tree) -> list[tuple[str, str]]:
    """The folders that a data.yaml gives each split. They are only compared with the files found."""
    splits: dict[str, str] = {}
    for file in tree.with_suffix(".yaml", ".yml"):
        if re.search(r"^\s*names\s*:", head(tree.path(file), 1 << 16), re.MULTILINE):
            document = read_yaml(tree.path(file))
            for key in ("train", "val", "valid", "test") if isinstance(document, dict) else ():
                value = document.get(key)
                for folder in value if isinstance(value, list) else [value]:
                    if isinstance(folder, str):
                        tail = re.sub(r"^(\.*/)+", "", posixpath.normpath(folder.replace("\\", "/")))
                        splits.setdefault(tail, SPLIT_WORDS[key])
    return sorted(splits.items(), key=lambda item: -len(item[0]))
