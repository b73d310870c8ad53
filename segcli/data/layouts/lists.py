"""List files: lines of an image and its mask, or lines of names that make up a split."""

import re
from collections import Counter, defaultdict
from dataclasses import replace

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
from segcli.wording import counted, some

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
    paths = {}
    for index, cell in enumerate(
        [] if line.lstrip().startswith("#") or len(line) > _MAX_LINE else cells_of(line)
    ):
        position, place = 0, 0
        while match := _PATH.match(cell, position):
            paths[index, place] = match[1]
            position, place = match.end(), place + 1
    return paths


def _list_files(tree: Tree) -> list[str]:
    files = tree.with_suffix(*_SUFFIXES)
    crowds = Counter(tree.files[file][0] for file in files)
    return [
        f for f in files if crowds[tree.files[f][0]] <= _MAX_LISTS or folded(tree.files[f][1]) in SPLIT_WORDS
    ]


def _specific_first(file: str) -> tuple[bool, int, int]:
    """train.txt and val.txt speak before trainval.txt, and that before all.txt."""
    stem = parts_of(file)[1]
    return split_of(stem) is None, len(split_words(stem)) + ("trainval" in stem.lower()), len(words_of(stem))


def _mask_likeness(path: str) -> int:
    return sum(word in MASK_WORDS for word in words_of(path))


def find(tree: Tree, config: DataConfig) -> Finding:
    finding = Finding()
    if config.layout == "auto" and (
        config.mask_pattern or config.image_pattern or config.class_from != "auto"
    ):
        return finding
    chosen = set(tree.annotation_files(*_SUFFIXES))
    seen: dict[str, tuple[str, str | None]] = {}
    used = []
    for file in sorted(
        chosen.intersection(_list_files(tree)), key=lambda file: (_specific_first(file), file)
    ):
        if any(len(paths_in(line)) >= 2 for line in lines_of(head(tree.path(file)))):
            before = len(finding.pairs)
            tree.used.add(file)
            _read_pairs(tree, file, finding, seen)
            used += [file] * (len(finding.pairs) > before)
    finding.notes.guesses.append(f"The pairs are those listed in {some(used)} (data.layout).")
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
        notes.guesses.append(f"Of the {len(paths)} files on each line of {file}, the first two are the pair.")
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
    if (
        len(multiclass) > 1
        or len(set(chosen.values())) < len(chosen)
        or (not multiclass and "" in chosen.values())
    ):
        raise UserError(
            f"{tree.path(file)}: several columns hold masks ({some(titles[n] for n in masks)}). "
            "Choose the folder of one with data.masks."
        )
    unused = [title for n, title in titles.items() if n != image and n not in chosen]
    notes.guesses.append(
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
        columns = _choose_columns(tree, file, header, list(rows.values()), finding.notes)
    stem_split = split_of(tree.files[file][1])
    broad = _specific_first(file)[:2] != (False, 1)
    for line, paths in rows.items():
        image_column, mask_columns = columns or (list(paths)[swapped], {list(paths)[not swapped]: ""})
        named = [(name, paths[column]) for column, name in mask_columns.items() if column in paths]
        if not named or image_column not in paths:
            continue
        mask_path = named[0][1]
        try:
            image = tree.locate(paths[image_column], file)
            masks = [(name, tree.locate(path, file, mask=True)) for name, path in named]
        except UserError as error:
            finding.notes.problems.append(str(error))
            continue
        mask = masks[0][1]
        if image is None or mask is None or any(found is None for _, found in masks) or image == mask:
            finding.orphans += [mask_path] * (image is None)
            continue
        stated = next(
            (SPLIT_WORDS[cell] for cell in map(folded, cells_of(line)) if cell in SPLIT_WORDS), None
        )
        split = stated or stem_split or split_of(tree.files[file][0]) or split_of(parts_of(image)[0])
        if image in seen and seen[image][0] != mask:
            finding.notes.problems.append(
                f"{tree.path(file)}: {image} is listed with {mask}, but also with {seen[image][0]}. "
                "Remove one, or choose a list with data.masks."
            )
        elif image not in seen or not (broad or seen[image][1] == split):
            seen[image] = mask, split
            finding.accounted.add(mask)
            by_class = class_masks((name, tree.path(str(found))) for name, found in masks)
            finding.pairs.append(
                Sample(image, by_class if named[0][0] else MaskFiles((tree.path(mask),)), split)
            )


def apply_split_lists(tree: Tree, pairs: list[Sample], notes: Notes) -> list[Sample]:
    """Splits the pairs by lists such as ImageSets/Segmentation/val.txt, unless they have splits."""
    if len({pair.split for pair in pairs}) > 1:
        return pairs
    labels = {file for pair in pairs for file in pair.labels.files}
    lists = [f for f in _list_files(tree) if _is_split_list(tree, f) and tree.path(f) not in labels]
    if any("imagesets/" in file.lower() for file in lists):
        lists = [file for file in lists if not re.search("imagesets/(main|layout|action)/", file.lower())]
    stated: dict[str, str] = {}
    for path, stated_split in tree.project.splits:
        ending = folded(f"/{path}")
        stated |= {f: stated_split for f in tree.with_suffix(".txt") if folded(f"/{f}").endswith(ending)}
    lists = list(stated) or lists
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
        split, broad = (stated[file], False) if stated else (split, broad)
        fresh = [index for index in listed if index not in splits or not (broad or split in splits[index])]
        for index in fresh:
            splits[index].append(split)
        used += [file] * bool(fresh)
        tree.used.update([file] if listed else [])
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
    listed_pairs = [replace(pairs[i], split=split) for i in sorted(splits) for split in splits[i]]
    return listed_pairs + [replace(pair, split="train") for pair in unlisted]


def _is_split_list(tree: Tree, file: str) -> bool:
    stem = tree.files[file][1].removeprefix("autosplit_")
    others = set(words_of(stem)) - SPLIT_WORDS.keys()
    fillers = {"list", "set", "split", "ids", "files", "names", "images", "aug"}
    return split_of(stem) is not None and others <= fillers


def _named(line: str, file: str, by_stem: dict[str, list[int]], pairs: list[Sample]) -> list[int]:
    cells = [] if line.lstrip().startswith("#") else list(filter(None, cells_of(line)))
    for name in (*paths_in(line)[:1], *cells[:1], *"".join(cells[:1]).split()[:1]):
        name = folded(name.replace("\\", "/"))
        folder, stem, suffix = parts_of(name)
        found = by_stem.get(stem if suffix in IMAGE_SUFFIXES else name.rpartition("/")[2])
        if found:
            clues = {*folder.split("/"), *folded(file).split("/")}
            fits = [len(clues.intersection(folded(pairs[index].name).split("/"))) for index in found]
            return [index for index, fit in zip(found, fits, strict=True) if fit == max(fits)]
    return []
