"""Finds the class table: the one that `data.classes` gives, or one among the data's files."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from segcli.config.data import DataConfig
from segcli.data.classes.json_tables import HOLDERS, parse_json_table
from segcli.data.classes.public_tables import BY_FOLDER
from segcli.data.classes.tables import ClassTable, NotATableError, Row, class_key, parse_integer
from segcli.data.classes.text_tables import parse_text_table
from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.io.seals import CLASSES_HEADER
from segcli.data.io.text import head, read_json, read_lines, read_yaml
from segcli.data.limits import MAX_TABLE_BYTES
from segcli.data.notes import Notes
from segcli.errors import UserError
from segcli.files import expand_home

Files = dict[str, tuple[str, str, str]]

_YAML = (".yaml", ".yml")
_TEXT = (".csv", ".tsv", ".txt", ".names")
_SUFFIXES = (*_TEXT, ".json", *_YAML)
_SURE_NAMES = re.compile(
    r"(label)?class(es)?(dict(seg)?|names?|map|mapping|list|colou?rs?|table|ids?|info|index|indices)?"
    r"|label(map|colou?rs?)|id2label|objectinfo\d+|objclasstomachinecolor"
)
# Files with these names are as often something else, so they count only if they read as a table.
_LIKELY_NAMES = re.compile(
    r"(darknet|class)?labels?(names?|dict|list)?|codes|categories|category(ids?|names?)|names|obj"
    r"|.*colou?rmap|.*classes"
)
_HINT = re.compile("class|label|legend|categor|colou?r|palette", re.IGNORECASE)
_HELD_CLASSES = re.compile(rf'"({HOLDERS})"\s*:\s*[\[{{]')
_MAX_WORDS_IN_A_NAME = 6
_MAX_IN_A_FOLDER = 40
_HOLDER_NAMES = re.compile(r"dataset|meta|config")


def read_table(path: str, source: str | None = None, held: bool = False) -> ClassTable:
    suffix, source = Path(path).suffix.lower(), source or path
    if suffix == ".json":
        table = parse_json_table(read_json(path, MAX_TABLE_BYTES), source, held)
        is_supervisely = Path(path).stem == "obj_class_to_machine_color"
        if is_supervisely and all(row.color != (0, 0, 0) for row in table.rows):
            return ClassTable((Row("background", color=(0, 0, 0)), *table.rows), source)
        return table
    if suffix in _YAML:
        return parse_json_table(read_yaml(path), source, held)
    table = parse_text_table(read_lines(path, MAX_TABLE_BYTES), source)
    if Path(path).name.lower().startswith("objectinfo") and table.rows[0].value == 1:
        return ClassTable((Row("unlabeled", 0), *table.rows), source)  # As ADE20K's benchmark does.
    return table


def chosen_table(config: DataConfig, root: Path = Path()) -> ClassTable | None:
    """The table that the user gave, if any."""
    choice = config.classes
    if isinstance(choice, list | tuple | dict):
        return parse_json_table(choice if isinstance(choice, dict) else list(choice), "data.classes")
    if choice is None or str(choice).lower() in ("auto", "none"):
        return None
    for path in (expand_home(str(choice)), root / str(choice)):
        if os.path.isfile(path):  # noqa: PTH113 - Path raises on overlong names.
            return read_table(str(path))
    if "," in str(choice) and Path(str(choice)).suffix.lower() not in _SUFFIXES:
        return parse_json_table(str(choice).split(","), "data.classes")
    raise UserError(
        f"data.classes={choice} is no file, here or in {root}. Give a file, or a list such as [sky,road]."
    )


def find_table(root: Path, files: Files, notes: Notes, by_content: bool = True) -> ClassTable | None:
    """The table among the data's files. Where there are several, they must agree."""
    stems = {stem for _, stem, suffix in files.values() if suffix in IMAGE_SUFFIXES}
    folders = {folder for folder, _, _ in files.values()}
    files = {file: parts for file, parts in files.items() if parts[2] in _SUFFIXES and parts[1] not in stems}
    sure, likely, predicted, damaged = list[ClassTable](), list[ClassTable](), [], []
    for file, (_, stem, suffix) in files.items():
        name, path = re.sub(r"[\W_]", "", stem.lower()), str(root / file)
        is_sure = _SURE_NAMES.fullmatch(name) is not None
        is_holder = suffix in _YAML or (suffix == ".json" and _HOLDER_NAMES.fullmatch(name) is not None)
        held = not (is_sure or _LIKELY_NAMES.fullmatch(name))
        if held and not is_holder:
            continue
        is_sure |= suffix in _YAML and re.search(r"^names\s*:", head(path, 1 << 16), re.MULTILINE) is not None
        try:
            table = read_table(path, file, held)
        except UserError as error:
            if is_sure and not (suffix in _TEXT and _lists_images(head(path), stems)):
                hint = " data.classes=none reads the masks without it." * isinstance(error, NotATableError)
                raise UserError(f"{error}{hint}") from None
            if not held and not isinstance(error, NotATableError) and not _lists_images(head(path), stems):
                damaged.append(error)
            continue
        if suffix in _YAML and head(path).startswith(CLASSES_HEADER.strip()):
            predicted.append(replace(table, tentative=True))
            continue
        repetitive = not is_sure and 2 * len({row.name for row in table.rows}) < len(table.rows)
        if not repetitive and not (suffix in _TEXT and _lists_images(head(path), stems)):
            (sure if is_sure else likely).append(table)
    if tables := sure or likely:
        return _merge(tables)
    public = next((t for ending, t in BY_FOLDER.items() if any(f.endswith(ending) for f in folders)), None)
    others = {file: parts for file, parts in files.items() if all(file != t.source for t in predicted)}
    found = public or (_by_content(root, others, stems, damaged) if by_content else None)
    if damaged and not found:
        notes.doubt(
            f"A file that looks like a class table cannot be read. {damaged[0]}",
            {"if it is none": "data.classes=none"},
        )
    # What came with predictions lists a model's classes, which need not be the values of any mask.
    return found or max(predicted, key=lambda table: len(table.rows), default=None)


def _by_content(root: Path, files: Files, stems: set[str], damaged: list[UserError]) -> ClassTable | None:
    """A table under any other name. It may describe something else, so it yields to the labels."""
    crowds, tables = Counter(folder for folder, _, _ in files.values()), []
    for file, (folder, stem, suffix) in files.items():
        path, hinted = str(root / file), _HINT.search(stem) is not None
        if crowds[folder] > _MAX_IN_A_FOLDER:
            continue
        start = head(path)
        if _lists_images(start, stems) or re.search(r'"(annotations|images|shapes|geometry)"\s*:', start):
            continue
        try:
            table = read_table(path, file, held=not hinted)
        except UserError as error:
            if _HELD_CLASSES.search(start) or (hinted and not isinstance(error, NotATableError)):
                damaged.append(error)
            continue
        # Any text reads as a list of names, so it needs colours, or a telling name or heading.
        is_marked = hinted or table.has_colors or (table.has_values and _HINT.search(start))
        if suffix in _TEXT and not (is_marked and all(_is_name(row.name) for row in table.rows)):
            continue
        if len({row.name for row in table.rows}) == len(table.rows) > 1:
            tables.append(table)
    return replace(_merge(tables), tentative=True) if tables else None


def _is_name(text: str) -> bool:
    """As opposed to a number or a sentence."""
    return parse_integer(text) is None and len(text.split()) <= _MAX_WORDS_IN_A_NAME


def _lists_images(text: str, stems: set[str]) -> bool:
    """Whether this is a table of images and their classes, rather than of classes."""
    words = re.split(r"[\s,;\"']+", text)
    numbered = sum(word in stems and parse_integer(word) is None and not word.isalpha() for word in words)
    return numbered + sum(word.lower().endswith(tuple(IMAGE_SUFFIXES)) for word in words) > 1


def _merge(tables: list[ClassTable]) -> ClassTable:
    best, *others = sorted(tables, key=lambda t: (-t.has_values, -t.has_colors, -len(t.rows)))
    rows = list(best.rows)
    for other in others:
        by_color = best.has_colors and other.has_colors and not (best.has_values and other.has_values)
        ours = ClassTable(tuple(rows), best.source)
        keys = [[row.color for row in table.rows] if by_color else table.values() for table in (ours, other)]
        names = {key: row.name for key, row in zip(keys[0], rows, strict=True)}
        for key, row in zip(keys[1], other.rows, strict=True):
            if key in names and class_key(names[key]) != class_key(row.name):
                raise UserError(
                    f"{best.source} calls the label {key} {names[key]}, but {other.source} calls it "
                    f"{row.name}. Choose the right table with data.classes."
                )
            if key not in names and (by_color or other.has_values):
                rows.append(row)
    return ClassTable(tuple(rows), best.source)
