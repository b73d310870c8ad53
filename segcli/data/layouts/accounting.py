"""Accounts for the files that no layout has used. It knows no format, and goes by what they hold."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from segcli.config.data import DataConfig
from segcli.data.classes.table_search import find_table
from segcli.data.formats import FORMATS
from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.io.text import head
from segcli.data.layouts import given_splits, unread
from segcli.data.layouts.finding import Finding
from segcli.data.layouts.names import Names
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import SPLIT_WORDS, split_of
from segcli.data.notes import Notes
from segcli.data.samples import Sample
from segcli.errors import UserError
from segcli.wording import counted, some

# Prose, programs, and the outlines that Cellpose adds to its masks.
_PASSED_OVER = re.compile(
    r"(?i).*(read_?me|licen[cs]e|copying|citation|changelog|_cp_outlines"
    r"|\.(md|rst|html?|pdf|py|ipynb|log)$)"
)
# The search for classes reads these, and the search for a place on the map.
_READ_LATER = re.compile(
    r"(?i).*(class|label_?(map|name|colou?r)|labels\.|names|colou?r|palette|\.(..w|wld|aux\.xml)$)"
)
_OWN_OUTPUT = re.compile(r'"(segcli|guesses|miou)"')
_RUN_FILES = ("/metrics.jsonl", "/folds.json")
_GEOMETRY = re.compile(
    r"(?i)polygon|points|segmentation|vert(ex|ices)|contour|outline|coordinates|\brle\b|wkt"
)
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_ONLY_NUMBERS = re.compile(r"(?m)^\S{0,40}(?:[ \t,]++[\d.]++){6,}+\s*$")
_NUMBERS_IN_A_CELL = re.compile(r"(?<![\d.])(?:\d[\d.]*+[,)\]]*+ [(\[]*+){5}")
_SPLIT_TITLE = re.compile(r"(?i)split|subset|partition|is_?(train|val|test)\w*")
_CELL = re.compile(r"[\w.\-/\\ ]+")
_READ_BYTES = 1 << 20
_READ_PER_KIND = 30


def account_for_files(tree: Tree, finding: Finding, config: DataConfig) -> None:
    samples, notes = finding.pairs, finding.notes
    used = tree.used | finding.accounted | tree.label_files(samples + finding.predicted)
    runs = tuple(file.rpartition("/")[0] + "/" for file in tree.files if file.endswith(_RUN_FILES))
    left = [
        file
        for file, (_, _, suffix) in tree.files.items()
        if suffix not in IMAGE_SUFFIXES and file not in used and not file.startswith(runs)
        if not _PASSED_OVER.match(file.rpartition("/")[2])
    ]
    if not left:
        return
    # Those who say where the labels are need not be asked about others.
    is_chosen = config.layout != "auto" or config.masks or config.mask_pattern
    names, with_labels = Names(sample.name for sample in samples), []
    label_suffixes = set(FORMATS[finding.layout].suffixes if finding.layout in FORMATS else ()) - {".txt"}
    for file, text in _texts(tree, left):
        words = set(_words(text, names))
        splits = {SPLIT_WORDS.get(word.lower()) for word in words} - {None}
        may_label = not is_chosen and file not in tree.without_outlines
        if not text and tree.files[file][2] in label_suffixes:
            finding.doubts.problems.append(f"{tree.path(file)} is empty. Export it again, or remove it.")
        elif splits and given_splits.apply_table(tree, file, samples, names, notes):
            used.add(file)
        elif may_label and _gives_labels(tree, file, text, words, names):
            with_labels.append(file)
        elif _gives_splits(tree.files[file][1], len(splits), words, samples, names):
            finding.doubts.problems.append(
                f"{tree.path(file)} seems to give the images splits, in a way that segcli cannot read. "
                f"To do without it, set data.exclude={file}. {unread.WAY_OUT}"
            )
    _refuse_labels(tree, finding, with_labels)
    others = [file for file in left if file not in used and not _READ_LATER.match(file.rpartition("/")[2])]
    with suppress(UserError):  # A class table may have any name. Its faults are told when it is used.
        if others and (table := find_table(tree.root, tree.files, Notes())):
            others = [file for file in others if file != table.source]
    if others:
        notes.guesses.append(
            f"No labels or splits are taken from {counted(len(others), 'file')}: {some(others, 3)}."
        )


def _texts(tree: Tree, files: list[str]) -> Iterator[tuple[str, str]]:
    """The start of each text file that segcli did not write. Of many alike, the first few stand for all."""
    seen = Counter[tuple[str, str]]()
    for file in files:
        seen[kind := tree.files[file][::2]] += 1
        if seen[kind] <= _READ_PER_KIND and "\0" not in head(tree.path(file), 512):
            text = head(tree.path(file), _READ_BYTES)
            if not _OWN_OUTPUT.search(text):
                yield file, text


def _words(text: str, names: Names) -> Iterator[str]:
    """Those that may be data. In a sentence, a number is no image, and `test` alone is no split."""
    for words in map(str.split, set(_CELL.findall(text))):
        if len(words) == 1 or all(word.isdigit() or word.lower() in (*SPLIT_WORDS, "-") for word in words):
            yield from words
        elif any(map(names.find, texts := [word for word in words if not word.isdigit()])):
            yield from texts


def _are_points(text: str) -> bool:
    """Whether it starts with numbers between which the same marks recur, as between each x and y."""
    gaps = _NUMBER.split(text)[1:16]
    return any(
        gaps[i : i + 3] == gaps[i + step : i + step + 3]
        for step in (2, 3, 4)
        for i in range(min(4, len(gaps) - step - 2))
    )


def _gives_labels(tree: Tree, file: str, text: str, words: set[str], names: Names) -> bool:
    """Whether it holds outlines, and names an image or is named after one."""
    stem = tree.files[file][1]
    is_named = any(tree.same_stem(stem[: cut.start()]) for cut in re.finditer(r"[ _.-]|$", stem))
    if (suffix := tree.files[file][2]) == ".txt" and is_named and _ONLY_NUMBERS.match(text):
        return True
    if suffix in (".csv", ".tsv"):  # The title of a column lies far from its numbers.
        has_outlines = bool(_GEOMETRY.search(text) and _NUMBERS_IN_A_CELL.search(text))
    else:
        has_outlines = any(_are_points(text[m.end() : m.end() + 1000]) for m in _GEOMETRY.finditer(text))
    return has_outlines and (is_named or any(names.find(word) for word in words if not word.isdigit()))


def _gives_splits(stem: str, splits: int, words: set[str], samples: list[Sample], names: Names) -> bool:
    divides = splits > 1 or any(map(_SPLIT_TITLE.fullmatch, words))
    if given_splits.has_splits(samples) or not (divides or split_of(stem)):
        return False
    # Among measurements, whole numbers are not those of images.
    has_fractions = any(re.fullmatch(r"-?\d*\.\d+", word) for word in words)
    named = set().union(*(names.find(word) for word in words if not (has_fractions and word.isdigit())))
    if divides:
        return len(named) > len(samples) / 2 or (len(named) > 1 and "split" in stem.lower())
    return 0 < len(named) < len(samples) and not has_fractions


def _refuse_labels(tree: Tree, finding: Finding, files: list[str]) -> None:
    for kind, alike in unread.kinds_of(tree, files, or_unknown=True).items():
        # These sets come with the polygons that their masks were drawn from.
        if finding.layout != "cityscapes" and (kind, finding.layout) != (unread.SUPERVISELY, "folders"):
            finding.doubts.doubt(
                f"{tree.root} holds {unread.describe(kind, alike)}, whose outlines are not read. "
                + kind.cure,
                {"to use only the other labels": f"data.layout={finding.layout}"},
            )
