"""List files whose lines name an image and its masks."""

import re
from collections import Counter

from segcli.config.data import DataConfig
from segcli.data.classes.masks import MaskFiles
from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.io.text import cells_of, head, lines_of, read_lines
from segcli.data.layouts.class_files import are_binary, class_in, class_masks
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.layouts.words import (
    MASK_WORDS,
    SPLIT_WORDS,
    folded,
    rank,
    role_of,
    split_of,
    split_words,
    words_of,
)
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import some

_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_ENDING = "(?:" + "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES)) + ")"
_PATH = re.compile(rf"""[\s,;|"']*+(.+?{_ENDING})(?=[\s,;|"']|$)""", re.IGNORECASE)
_MAX_LINE = 10_000
# A folder with more text files than this holds one for each image.
_MAX_LISTS = 40

Column = tuple[int, int]
"""A cell of a line, and a place among the paths in that cell."""


def paths_in(line: str) -> list[str]:
    return list(_paths_by_column(line).values())


def _paths_by_column(line: str) -> dict[Column, str]:
    """The picture paths on a line. They may hold spaces, since their suffixes show where they end."""
    paths, is_plain = {}, len(line) <= _MAX_LINE and not line.lstrip().startswith("#")
    for index, cell in enumerate(cells_of(line) if is_plain else []):
        position, place = 0, 0
        while match := _PATH.match(cell, position):
            paths[index, place] = match[1]
            position, place = match.end(), place + 1
    return paths


def list_files(tree: Tree) -> list[str]:
    files = tree.with_suffix(*_SUFFIXES)
    crowds = Counter(tree.files[file][0] for file in files)
    return [
        f for f in files if crowds[tree.files[f][0]] <= _MAX_LISTS or folded(tree.files[f][1]) in SPLIT_WORDS
    ]


def specific_first(file: str) -> tuple[bool, int, int, str]:
    """train.txt and val.txt speak before trainval.txt, and that before all.txt."""
    stem = parts_of(file)[1]
    splits = len(split_words(stem)) + ("trainval" in stem.lower())
    return split_of(stem) is None, splits, len(words_of(stem)), file


def _mask_likeness(path: str) -> int:
    return sum(word in MASK_WORDS for word in words_of(path))


def find(tree: Tree, config: DataConfig) -> Finding:
    finding, used = Finding(), []
    names_files = config.mask_pattern or config.image_pattern or config.class_from != "auto"
    if config.layout == "auto" and names_files:
        return finding
    seen: dict[str, tuple[str, str | None]] = {}
    for file in sorted(set(tree.annotation_files(*_SUFFIXES)) & set(list_files(tree)), key=specific_first):
        if any(len(paths_in(line)) >= 2 for line in lines_of(head(tree.path(file)))):
            before = len(finding.pairs)
            tree.used.add(file)
            _read_pairs(tree, file, finding, seen)
            used += [file] * (len(finding.pairs) > before)
    finding.guess(f"The pairs are those listed in {some(used)} (data.layout).")
    finding.accounted |= {file for file in tree.images if _mask_likeness(file) and file not in seen}
    return finding


def _choose_columns(
    tree: Tree, file: str, header: list[str], rows: list[dict[Column, str]], notes: Notes
) -> tuple[Column, dict[Column, str]] | None:
    """Of three or more paths on a line, the image and the masks. Masks of one class each have its name."""
    paths = max(rows, key=len)
    titled = all(cell < len(header) and not place for cell, place in paths)
    titles = {n: header[n[0]] if titled else parts_of(p)[0] or parts_of(p)[1] for n, p in paths.items()}
    masks = [n for n, path in paths.items() if role_of(titles[n]) == "mask" or _mask_likeness(path)]
    if not 0 < len(masks) < len(paths):
        notes.guess(f"Of the {len(paths)} files on each line of {file}, the first two are the pair.")
        return None
    image = min(paths.keys() - masks)
    masks = [n for n in masks if rank(words_of(titles[n])) <= 0] or masks
    spread = rows[:: len(rows) // 20 + 1]
    samples = {
        n: [tree.path(f) for row in spread if n in row and (f := tree.locate(row[n], file, mask=True))]
        for n in masks
    }
    multiclass = masks if len(masks) == 1 else [n for n in masks if samples[n] and not are_binary(samples[n])]
    chosen = dict.fromkeys(multiclass, "") or {
        n: class_in(titles[n].replace("/", " "), "path file") for n in masks
    }
    are_named = "" not in chosen.values() and len(set(chosen.values())) == len(chosen)
    if len(multiclass) != 1 and not are_named:
        raise UserError(
            f"{tree.path(file)}: several columns hold masks ({some(titles[n] for n in masks)}). "
            "Choose the folder of one with data.masks."
        )
    unused = [title for n, title in titles.items() if n != image and n not in chosen]
    notes.guess(
        f"The masks of {file} are those under {some(titles[n] for n in chosen)}"
        + ", a class each" * (not multiclass)
        + f", not {some(unused)}" * bool(unused)
        + " (data.masks)."
    )
    return image, chosen


def _read_pairs(tree: Tree, file: str, finding: Finding, seen: dict[str, tuple[str, str | None]]) -> None:
    lines = read_lines(tree.path(file))
    rows = {line: paths for line in lines if len(paths := _paths_by_column(line)) >= 2}
    heads = (cells_of(line) for line in lines[:5] if not paths_in(line))
    header = next((cells for cells in heads if sum(map(bool, cells)) > 1), [])
    pairs = [list(paths.values()) for paths in rows.values()]
    lean = sum(_mask_likeness(paths[0]) - _mask_likeness(paths[1]) for paths in pairs)
    swapped = lean > 0 or (lean == 0 and list(filter(None, map(role_of, header))) == ["mask", "image"])
    columns = None
    if any(len(paths) > 2 for paths in pairs):
        columns = _choose_columns(tree, file, header, list(rows.values()), finding)
    stem_split = split_of(tree.files[file][1])
    broad = specific_first(file)[:2] != (False, 1)
    for line, paths in rows.items():
        image_column, mask_columns = columns or (list(paths)[swapped], {list(paths)[not swapped]: ""})
        named = [(name, paths[column]) for column, name in mask_columns.items() if column in paths]
        if not named or image_column not in paths:
            continue
        try:
            image = tree.locate(paths[image_column], file)
            masks = [(name, found) for name, path in named if (found := tree.locate(path, file, mask=True))]
        except UserError as error:
            finding.problems.append(str(error))
            continue
        if image is None or len(masks) < len(named) or image == (mask := masks[0][1]):
            finding.orphans += [named[0][1]] * (image is None)
            continue
        stated = next(filter(None, map(SPLIT_WORDS.get, map(folded, cells_of(line)))), None)
        split = stated or stem_split or split_of(tree.files[file][0]) or split_of(parts_of(image)[0])
        if image in seen and seen[image][0] != mask:
            finding.problems.append(
                f"{tree.path(file)}: {image} is listed with {mask}, but also with {seen[image][0]}. "
                "Remove one, or choose a list with data.masks."
            )
        elif image not in seen or not (broad or seen[image][1] == split):
            seen[image] = mask, split
            finding.accounted.add(mask)
            files = [(name, tree.path(found)) for name, found in masks]
            labels = class_masks(files) if named[0][0] else MaskFiles((tree.path(mask),))
            finding.pairs.append(Sample(image, labels, split))
