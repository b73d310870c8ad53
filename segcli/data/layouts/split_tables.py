"""Splits that a table's column gives, or the lists under train, val and test in a YAML or JSON file."""

import re
from collections import defaultdict
from contextlib import suppress

from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.io.text import cells_of, read_json, read_lines, read_yaml
from segcli.data.layouts.tree import Tree, parts_of
from segcli.data.layouts.words import SPLIT_WORDS, folded
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError

Column = list[tuple[str, str]]
"""Names, each with its split."""


class Names:
    """Finds the samples that a file may mean by a path, a stem or a number."""

    def __init__(self, samples: list[Sample]) -> None:
        self._samples: dict[str, set[int]] = defaultdict(set)
        for index, sample in enumerate(samples):
            name = folded(sample.name)
            stem = parts_of(name)[1]
            numbers = re.findall(r"\d+", stem)
            for key in (name, stem, *(numbers if len(numbers) == 1 else ())):
                self._samples[key.lstrip("0") or "0"].add(index)

    def __getitem__(self, text: str) -> set[int]:
        text = folded(text.strip().replace("\\", "/")).removeprefix("./")
        _, stem, suffix = parts_of(text)
        keys = (text, stem if suffix in IMAGE_SUFFIXES else text.rpartition("/")[2]) if text else ()
        return next(filter(None, (self._samples.get(key.lstrip("0") or "0") for key in keys)), set())


def _columns(path: str) -> list[Column]:
    if not path.lower().endswith((".json", ".yaml", ".yml")):
        rows = [cells_of(line) for line in read_lines(path)]
        stated = [(row, {SPLIT_WORDS.get(cell.lower()) for cell in row} - {None}) for row in rows]
        columns = defaultdict(list)
        for row, splits in stated:
            for place, cell in enumerate(row if len(splits) == 1 else ()):
                columns[place].append((cell, str(*splits)))
        return list(columns.values())
    document = read_json(path) if path.lower().endswith(".json") else read_yaml(path)
    lists = document.items() if isinstance(document, dict) else ()
    named = [(SPLIT_WORDS.get(str(key).lower()), names) for key, names in lists if isinstance(names, list)]
    return [[(str(name), split) for split, names in named if split for name in names]]


def apply_split_table(tree: Tree, file: str, samples: list[Sample], names: Names, notes: Notes) -> bool:
    """Whether the file is such a table, and leaves no doubt which image has which split."""
    columns: list[Column] = []
    with suppress(UserError):
        columns = _columns(tree.path(file))
    # Numbers may count rows rather than images, so names come first, and no number may be left over.
    for column in sorted(filter(None, columns), key=lambda column: column[0][0].isdigit()):
        meant = [(names[name], split) for name, split in column if names[name] or name.isdigit()]
        splits = {index: split for indices, split in meant for index in indices}
        is_clear = all(len(indices) == 1 and splits[min(indices)] == split for indices, split in meant)
        if not splits or not is_clear or (len(splits) < len(samples) and "train" in splits.values()):
            continue
        has_splits = len({sample.split for sample in samples}) > 1
        for index, sample in enumerate(samples):
            split = splits.get(index, sample.split if has_splits else "train")
            if has_splits and sample.split not in (split, None) and (sample.split, split) != ("train", "val"):
                raise UserError(
                    f"{tree.path(file)} puts {sample.name} in {split}, but it is also in {sample.split}. "
                    f"Correct the file, or leave it out with data.exclude={file}."
                )
            sample.split = split
        notes.guesses.append(f"The splits are those in {file} (data.exclude).")
        return True
    return False
