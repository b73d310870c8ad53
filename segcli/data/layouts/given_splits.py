"""Splits that files state: a list for each split, a table, or the first word of each image's name."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from segcli.data.io.text import cells_of, read_json, read_lines, read_yaml
from segcli.data.layouts.lists import list_files, paths_in, specific_first
from segcli.data.layouts.names import Names
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.layouts.words import SPLIT_WORDS, folded, split_of, words_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

_LIST_WORDS = {*SPLIT_WORDS, "list", "set", "split", "ids", "files", "names", "images", "aug"}


def has_splits(samples: list[Sample]) -> bool:
    return len({sample.split for sample in samples}) > 1


def apply_file_names(samples: list[Sample], notes: Notes) -> None:
    """GlaS keeps train_1.bmp and testA_1.bmp in one folder."""
    if any(sample.split for sample in samples):
        return
    splits = [SPLIT_WORDS.get("".join(words_of(parts_of(sample.name)[1])[:1])) for sample in samples]
    if all(splits) and "train" in splits and len(set(splits)) > 1:
        notes.guess("The splits are those that the file names start with.")
        for sample, split in zip(samples, splits, strict=True):
            sample.split = split


def _split_lists(tree: Tree) -> dict[str, tuple[str | None, bool]]:
    """Each list's split, and whether it only adds what others lack, as trainval.txt does."""
    stated: dict[str, tuple[str | None, bool]] = {
        file: (split, False)
        for path, split in tree.project.splits
        for file in tree.with_suffix(".txt")
        if folded(f"/{file}").endswith(folded(f"/{path}"))
    }
    stems = {file: tree.files[file][1].removeprefix("autosplit_") for file in list_files(tree)}
    return stated or {
        file: (split_of(stem), specific_first(file)[1:3] != (1, 1))
        for file, stem in stems.items()
        if split_of(stem) and _LIST_WORDS.issuperset(words_of(stem))
        if not re.search("imagesets/(main|layout|action)/", file.lower())
    }


def _listed(line: str, file: str, names: Names) -> set[int]:
    cell = "" if line.lstrip().startswith("#") else next(filter(None, cells_of(line)), "")
    texts = (*paths_in(line)[:1], cell, *cell.split()[:1])
    return next(filter(None, (names.find(text, file, by_number=False) for text in texts)), set())


def apply_lists(tree: Tree, samples: list[Sample], notes: Notes) -> list[Sample]:
    """Splits the samples by lists such as ImageSets/Segmentation/val.txt, unless they have splits."""
    if has_splits(samples) or not (lists := _split_lists(tree)):
        return samples
    names, used = Names(sample.name for sample in samples), []
    splits: dict[int, list[str | None]] = defaultdict(list)
    for file in sorted(lists.keys() - tree.label_files(samples), key=specific_first):
        lines, (split, only_adds) = read_lines(tree.path(file)), lists[file]
        if not (listed := {index for line in lines for index in _listed(line, file, names)}):
            videos = {folded(line.strip()) for line in lines} - {""}  # DAVIS lists folders of frames.
            listed = {i for i, s in enumerate(samples) if folded(f"/{s.name}").split("/")[-2] in videos}
        added = [
            index for index in listed if index not in splits or not (only_adds or split in splits[index])
        ]
        for index in added:
            splits[index].append(split)
        used += [file] * bool(added)
        tree.used.update([file] if listed else [])
    if not used:
        return samples
    notes.guess(f"The splits are those listed in {some(used)}.")
    unlisted = [sample.name for index, sample in enumerate(samples) if index not in splits]
    if unlisted and any("train" in each for each in splits.values()):
        notes.warnings.append(
            f"Left out, being in no split's list: {counted(len(unlisted), 'pair')} ({some(unlisted)})."
        )
        return [replace(samples[index], split=split) for index in sorted(splits) for split in splits[index]]
    return [
        replace(s, split=split) for index, s in enumerate(samples) for split in splits.get(index, ["train"])
    ]


def _rows(path: str) -> list[list[str]]:
    """Those of a table. In YAML or JSON, a row is a record, or a key with its value or one of its list."""
    if not path.lower().endswith((".json", ".yaml", ".yml")):
        return [cells_of(line) for line in read_lines(path)]
    document = read_json(path) if path.lower().endswith(".json") else read_yaml(path)
    if isinstance(document, list):
        return [list(map(str, item.values())) for item in document if isinstance(item, dict)]
    items = document.items() if isinstance(document, dict) else ()
    return [
        [str(key), str(v)] for key, value in items for v in (value if isinstance(value, list) else [value])
    ]


def apply_table(tree: Tree, file: str, samples: list[Sample], names: Names, notes: Notes) -> bool:
    """Whether the file has rows of an image and its split, and leaves no doubt which image has which."""
    columns, others = defaultdict(list), set[str]()
    with suppress(UserError):
        for row in _rows(tree.path(file)):
            stated = [SPLIT_WORDS[word] for word in map(str.lower, row) if word in SPLIT_WORDS]
            others.update(row if not stated and all(row) else ())
            for place, cell in enumerate(row if len(set(stated)) == 1 else ()):
                columns[place].append((cell, stated[0]))
    # Beside images under `control`, `test` is no split. A few numbers may be counts.
    has_other_values = any(names.find(cell, by_number=False) for cell in others)
    takes_numbers = "split" in tree.files[file][1].lower()
    # Numbers may count rows rather than images, so names come first, and no number may be left over.
    for column in sorted(columns.values(), key=lambda column: column[0][0].isdigit()):
        meant = [(found, split) for name, split in column if (found := names.find(name)) or name.isdigit()]
        splits = {index: split for indices, split in meant for index in indices}
        is_clear = all(len(indices) == 1 and splits[min(indices)] == split for indices, split in meant)
        is_doubtful = (
            "train" in splits.values() or has_other_values or (column[0][0].isdigit() and not takes_numbers)
        )
        if not splits or not is_clear or (len(splits) < len(samples) and is_doubtful):
            continue
        were_split = has_splits(samples)
        for index, sample in enumerate(samples):
            split = splits.get(index, sample.split if were_split else "train")
            if were_split and sample.split not in (split, None) and (sample.split, split) != ("train", "val"):
                raise UserError(
                    f"{tree.path(file)} puts {sample.name} in {split}, but it is also in {sample.split}. "
                    f"Correct the file, or leave it out with data.exclude={file}."
                )
            sample.split = split
        notes.guess(f"The splits are those in {file} (data.exclude).")
        return True
    return False
