"""List files: lines of an image and its mask, or lines of names that make up a split."""

import csv
import re
from collections import Counter, defaultdict

from segcli.config.data import DataConfig
from segcli.data.decoding import IMAGE_SUFFIXES
from segcli.data.masks import MaskFiles
from segcli.data.notes import Notes, counted, some
from segcli.data.pairing.finding import Finding, Pair
from segcli.data.pairing.tree import Tree, parts_of
from segcli.data.pairing.words import (
    MASK_WORDS,
    SPLIT_WORDS,
    folded,
    role_of,
    split_of,
    split_words,
    words_of,
)
from segcli.data.textfiles import head, lines_of, read_lines
from segcli.errors import UserError

_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".list")
_ENDING = "(?:" + "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES)) + ")"
_PATH = re.compile(rf"""[\s,;|"']*+(.+?{_ENDING})(?=[\s,;|"']|$)""", re.IGNORECASE)
_LONGEST_LINE = 10_000
# A folder with more text files than this holds one for each image.
_MOST_LISTS = 40


def _cells(line: str) -> list[str]:
    delimiter = next((mark for mark in "\t;,|" if mark in line), None)
    if delimiter is None:
        return [line.strip().strip('"')]
    try:
        cells = next(csv.reader([line.strip()], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells if cell.strip()]


def paths_in(line: str) -> list[str]:
    """The picture paths on a line. They may hold spaces, since their suffixes show where they end."""
    if line.lstrip().startswith("#") or len(line) > _LONGEST_LINE:
        return []
    paths = []
    for cell in _cells(line):
        position = 0
        while match := _PATH.match(cell, position):
            paths.append(match[1])
            position = match.end()
    return paths


def _list_files(tree: Tree) -> list[str]:
    files = tree.with_suffix(*_SUFFIXES)
    crowds = Counter(tree.files[file][0] for file in files)
    return [
        f for f in files if crowds[tree.files[f][0]] <= _MOST_LISTS or folded(tree.files[f][1]) in SPLIT_WORDS
    ]


def _specific_first(file: str) -> tuple[bool, int, int]:
    """train.txt and val.txt speak before trainval.txt, and that before all.txt."""
    stem = parts_of(file)[1]
    return split_of(stem) is None, len(split_words(stem)) + ("trainval" in stem.lower()), len(words_of(stem))


def _mask_likeness(path: str) -> int:
    return sum(word in MASK_WORDS for word in words_of(path))


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    if config.layout == "auto" and (config.mask_pattern or config.image_pattern):
        return finding
    chosen = set(tree.annotation_files(*_SUFFIXES))
    seen: dict[str, tuple[str, str | None]] = {}
    used = []
    for file in sorted(
        chosen.intersection(_list_files(tree)), key=lambda file: (_specific_first(file), file)
    ):
        if any(len(paths_in(line)) >= 2 for line in lines_of(head(tree.path(file)))):
            before = len(finding.pairs)
            _read_pairs(tree, file, finding, seen)
            used += [file] * (len(finding.pairs) > before)
    finding.notes.guesses.append(f"The pairs are those listed in {some(used)} (data.layout).")
    finding.accounted |= {file for file in tree.images if _mask_likeness(file) and file not in seen}
    return finding


def _read_pairs(tree: Tree, file: str, finding: Finding, seen: dict[str, tuple[str, str | None]]) -> None:
    lines = read_lines(tree.path(file))
    rows = [(line, paths[:2]) for line in lines if len(paths := paths_in(line)) >= 2]
    header = next((_cells(line) for line in lines[:5] if not paths_in(line) and len(_cells(line)) > 1), [])
    roles = [role for cell in header if (role := role_of(cell))]
    lean = sum(_mask_likeness(first) - _mask_likeness(second) for _, (first, second) in rows)
    swapped = lean > 0 or (lean == 0 and roles == ["mask", "image"])
    stem_split = split_of(tree.files[file][1])
    broad = _specific_first(file)[:2] != (False, 1)
    for line, paths in rows:
        image_path, mask_path = paths[::-1] if swapped else paths
        try:
            image, mask = tree.locate(image_path, file), tree.locate(mask_path, file, mask=True)
        except UserError as error:
            finding.notes.problems.append(str(error))
            continue
        if image is None or mask is None or image == mask:
            finding.orphans += [mask_path] * (image is None)
            continue
        stated = next((SPLIT_WORDS[cell] for cell in map(folded, _cells(line)) if cell in SPLIT_WORDS), None)
        split = stated or stem_split or split_of(tree.files[file][0]) or split_of(parts_of(image)[0])
        if image in seen and seen[image][0] != mask:
            finding.notes.problems.append(
                f"{tree.path(file)}: {image} is listed with {mask}, but also with {seen[image][0]}. "
                "Remove one, or choose a list with data.masks."
            )
        elif image not in seen or not (broad or seen[image][1] == split):
            seen[image] = mask, split
            finding.accounted.add(mask)
            finding.pairs.append(Pair(image, MaskFiles((tree.path(mask),)), split))


def apply_split_lists(tree: Tree, pairs: list[Pair], notes: Notes) -> list[Pair]:
    """Splits the pairs by lists such as ImageSets/Segmentation/val.txt, unless they have splits."""
    if len({pair.split for pair in pairs}) > 1:
        return pairs
    labels = {file for pair in pairs for file in pair.labels.files}
    lists = [f for f in _list_files(tree) if _is_split_list(tree.files[f][1]) and tree.path(f) not in labels]
    if any("imagesets/" in file.lower() for file in lists):
        lists = [file for file in lists if not re.search("imagesets/(main|layout|action)/", file.lower())]
    by_stem, by_folder = defaultdict(list), defaultdict(list)
    for index, pair in enumerate(pairs if lists else []):
        folder, stem, _ = parts_of(folded(pair.name))
        by_stem[stem].append(index)
        by_folder[folder.rpartition("/")[2]].append(index)
    splits: dict[int, list[str | None]] = defaultdict(list)
    used = []
    for file in sorted(lists, key=_specific_first):
        lines = read_lines(tree.path(file))
        listed = {index for line in lines for index in _named(line, file, by_stem, pairs)}
        # DAVIS lists videos, each a folder of frames.
        listed = listed or {i for line in lines if line.strip() for i in by_folder[folded(line.strip())]}
        split, broad = split_of(tree.files[file][1]), _specific_first(file)[1:] != (1, 1)
        fresh = [index for index in listed if index not in splits or not (broad or split in splits[index])]
        for index in fresh:
            splits[index].append(split)
        used += [file] * bool(fresh)
    if not used:
        return pairs
    notes.guesses.append(f"The splits are those listed in {some(used)}.")
    unlisted = [pair for index, pair in enumerate(pairs) if index not in splits]
    if unlisted and any("train" in names for names in splits.values()):
        names = some(pair.name for pair in unlisted)
        notes.warnings.append(
            f"Left out, being in no split's list: {counted(len(unlisted), 'pair')} ({names})."
        )
        unlisted = []
    listed_pairs = [
        Pair(pairs[i].name, pairs[i].labels, split) for i in sorted(splits) for split in splits[i]
    ]
    return listed_pairs + [Pair(pair.name, pair.labels, "train") for pair in unlisted]


def _is_split_list(stem: str) -> bool:
    others = set(words_of(stem)) - SPLIT_WORDS.keys()
    usual = {"list", "set", "split", "ids", "files", "names", "images", "aug"}
    return split_of(stem) is not None and others <= usual


def _named(line: str, file: str, by_stem: dict[str, list[int]], pairs: list[Pair]) -> list[int]:
    cells = [] if line.lstrip().startswith("#") else _cells(line)
    for name in (*paths_in(line)[:1], *cells[:1], *"".join(cells[:1]).split()[:1]):
        name = folded(name.replace("\\", "/"))
        folder, stem, suffix = parts_of(name)
        found = by_stem.get(stem if suffix in IMAGE_SUFFIXES else name.rpartition("/")[2])
        if found:
            clues = {*folder.split("/"), *folded(file).split("/")}
            fits = [len(clues.intersection(folded(pairs[index].name).split("/"))) for index in found]
            return [index for index, fit in zip(found, fits, strict=True) if fit == max(fits)]
    return []
