"""The list of samples as a CSV file: `check --save-list` writes it, and --data takes it."""

import csv
import hashlib
import io
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles
from segcli.data.formats import FORMATS, format_of, geojson
from segcli.data.formats.painting import Document, Shapes, joined
from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.layouts import annotations
from segcli.data.layouts.class_files import class_masks
from segcli.data.layouts.finding import Finding, part_name
from segcli.data.layouts.list_file import BACKGROUND, COLUMNS, MARK, SEPARATOR, ListRow, as_text, read_rows
from segcli.data.layouts.names import Names
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.samples import LabelSource, Sample
from segcli.errors import UserError
from segcli.files import atomic_write, expand_home


def save_list(samples: Sequence[Sample], root: str | Path, path: str | Path) -> None:
    """Writes a row for each sample. `root` is the folder, or the list, that they were found in."""
    path, root = expand_home(path), expand_home(root)
    if path.suffix.lower() != ".csv":
        raise UserError(f"{path}: the list is a CSV file. Give --save-list a name that ends in .csv.")
    if path.exists() and not _is_unedited(path):
        raise UserError(
            f"{path} exists, and is not a list as segcli saved it. Give --save-list another name."
        )

    def cell(*files: str | Path) -> str:
        return as_text(SEPARATOR.join(_relative(file, path.parent.resolve()) for file in files))

    folder = cell(root) if root.is_dir() else cell(*filter(None, [read_rows(root)[0].folder]))
    no_labels = BACKGROUND if any(sample.labels.files for sample in samples) else ""
    rows: list[tuple[str, ...]] = [COLUMNS]
    for sample in samples:
        images, labels, window = sample.images or (str(root / sample.name),), sample.labels, sample.window
        sidecars = geojson.sidecars(images[0]) if len(labels.files) > 1 else []
        files = cell(*(file for file in labels.files if file not in sidecars)) or no_labels
        texts = map(as_text, (sample.group, SEPARATOR.join(labels.file_classes), labels.image))
        page = "" if sample.page is None else str(sample.page + 1)
        block = "" if window is None else f"y{window[0].start}x{window[1].start}"
        rows.append((cell(*images), files, sample.split or "", *texts, page, block, folder))
    columns = [column for column in zip(*rows, strict=True) if column[0] in COLUMNS[:4] or any(column[1:])]
    titles, *lines = zip(*columns, strict=True)
    csv.writer(body := io.StringIO()).writerows([*line, ""] for line in lines)
    with atomic_write(path) as temporary:
        temporary.write_bytes(_marked(",".join(titles), body.getvalue()))


def _relative(file: str | Path, base: Path) -> str:
    with suppress(ValueError):  # It is on another drive.
        return Path(os.path.relpath(file, base)).as_posix()
    return Path(file).absolute().as_posix()


def _marked(header: str, body: str) -> bytes:
    """The title of a last, empty column holds a hash, by which an edit shows."""
    digest = hashlib.sha256(ascii((header, body)).encode()).hexdigest()[:12]
    return f"{header},{MARK}{digest}\r\n{body}".encode("utf-8-sig", "replace")


def _is_unedited(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    header, _, body = content.decode("utf-8-sig", "replace").partition("\r\n")
    return content == _marked(header.rpartition(",")[0], body)


def find(tree: Tree, config: DataConfig, detected: Finding) -> Finding:
    """`detected` is what the data's folder gives by itself. It knows the tables of public sets."""
    finding, rows = Finding(layout="list"), tree.rows
    known = {pair.labels.files: pair.labels for pair in detected.pairs}
    if any(row.labels in known for row in rows if row.labels):
        finding.table = detected.table
    if len(rows[0].images) > 1:
        same_bands = len(detected.band_names) == len(rows[0].images)
        finding.band_names = detected.band_names if same_bands else ()
    documents = _documents(tree, config, finding)
    users = Counter(path for _, labels in {(row.images, row.labels) for row in rows} for path in labels)
    are_objects = any(len(set(row.classes)) < len(row.classes) for row in rows)
    first: dict[str, ListRow] = {}
    for row in rows:
        name = tree.relative(row.images[0])
        name = name if row.page is None else part_name(name, f"{row.page + 1:04}")
        key = part_name(name, row.block) if row.block else name
        if first.setdefault(key, row) is not row:
            raise UserError(
                f"{row.where}: {key} is listed again. Give it one row, with {SEPARATOR} between its files."
            )
        if row.block:
            finding.blocks[key] = row.split, row.group
        if (row.block and first.setdefault(name, row) is not row) or not (row.labels or row.is_background):
            continue
        labels: LabelSource
        if row.labels and row.labels[0] in documents:
            parts = [_shapes(row, path, documents, users[path] == 1) for path in row.labels]
            labels = joined(parts, row.classes)
        elif (found := known.get(row.labels)) and found.file_classes == row.classes:
            labels = found
        elif row.classes:
            labels = class_masks(zip(row.classes, row.labels, strict=True), objects=are_objects)
        else:
            labels = MaskFiles(row.labels)
        split, group = (None, "") if row.block else (row.split, row.group)
        finding.pairs.append(Sample(name, labels, split, row.images, group, page=row.page))
    return finding


_Index = tuple[list[Shapes], Names]
"""A file's entries, and what it calls their images."""


def _documents(tree: Tree, config: DataConfig, finding: Finding) -> dict[str, _Index]:
    by_format, indices = defaultdict(list), dict[str, _Index]()
    rows = {path: row for row in tree.rows for path in row.labels}
    for path, row in rows.items():
        _, stem, suffix = parts_of(path)
        if suffix in IMAGE_SUFFIXES or stem == "label_names":
            continue
        if kind := FORMATS["yolo"] if suffix == ".txt" else format_of(path):
            by_format[kind.name].append(tree.relative(path))
        elif suffix != ".npy":
            raise UserError(f"{row.where}: {path} is neither a mask nor of a format that segcli reads.")
    for name, files in by_format.items():
        documents = annotations.read_documents(FORMATS[name], files, tree, config, finding)
        finding.raise_problems(20)
        for file in files:
            entries = documents.get(file, Document()).entries
            indices[tree.path(file)] = entries, Names(entry.image for entry in entries)
    return indices


def _shapes(row: ListRow, path: str, documents: dict[str, _Index], own: bool) -> Shapes:
    if path not in documents:
        raise UserError(f"{row.where}: a mask and an annotation file cannot label one image. Keep one.")
    (entries, names), wanted = documents[path], row.entry or row.images[0]
    places = names.find("") or names.find(wanted, by_number=False)  # A file of one image names none.
    best = [entries[place] for place in sorted(places)]
    if len({entry.image for entry in best}) != 1:
        raise UserError(
            f"{row.where}: {path} has {'several entries' if best else 'no entry'} for {Path(wanted).name}. "
            "Write what it calls the image in a column `entry`."
        )
    return geojson.laid_over(best[0], row.images[0], own) if best[0].draw is geojson.draw else best[0]
