"""Masks that each hold one class, which their folder or their file name tells."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from segcli.data.classes.masks import RawMask, load_mask
from segcli.data.classes.tables import clean_name
from segcli.data.formats.csv_table import find_header, read_table, squeezed
from segcli.data.formats.painting import Shapes
from segcli.data.formats.records import Patch, Size, cropped
from segcli.data.grouping import grouped
from segcli.data.io.decoding import Decoding
from segcli.data.io.text import head
from segcli.data.layouts.matching import Match
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import SEPARATORS, TELLING_WORDS, folded, rank, role_of, words_of
from segcli.data.notes import Notes
from segcli.data.spec import brightness
from segcli.errors import UserError
from segcli.wording import some

_NO_NAMES = TELLING_WORDS | {"png", "tif", "tiff", "jpg", "jpeg"}
_MAX_CLASSES = 100
_SAMPLES = 3
_DARWIN_TITLES = {"maskid", "classname"}


def class_masks(
    named_paths: Iterable[tuple[str, str]], objects: bool = False, guessed: bool = False
) -> Shapes:
    """The labels of one image, from each file's class and path. With `objects`, each file is one."""
    names, paths = zip(*named_paths, strict=True)
    record = names, paths, objects, guessed
    return Shapes(paths, _draw, record, settings=f"{objects}:{guessed}", file_classes=names)


def _levels(mask: RawMask) -> tuple[np.ndarray, np.ndarray, float]:
    """Its codes, their brightness, and the level to cut at if it is blurred, or else 0."""
    codes = np.unique(mask.codes)
    levels = np.array([brightness(mask.label(code)) for code in codes.tolist()])
    is_blurred = levels.max() >= 128 and (mask.lossy or len(levels) > 8) and mask.palette is None
    return codes, levels, levels.max() / 2 * is_blurred


def _draw(
    record: tuple[tuple[str, ...], tuple[str, ...], bool, bool], size: Size, how: Decoding
) -> Iterator[Patch]:
    names, paths, objects, guessed = record
    for name, path in zip(names, paths, strict=True):
        mask = load_mask(path, how)
        if mask.codes.shape != size:
            raise UserError(
                f"{path} is {mask.codes.shape[1]}×{mask.codes.shape[0]}, but its image is "
                f"{size[1]}×{size[0]}. Save both at the same size."
            )
        codes, levels, cut = _levels(mask)
        drawn = codes[levels > cut]
        if cut or objects or len(drawn) < 2:
            yield replace(cropped(name, np.isin(mask.codes, drawn)), one_object=objects)
        elif guessed:
            raise UserError(
                f"{path} holds several values, but masks like it hold only the class {name}. If they "
                "are classes, set data.class_from=values; if they all mean that class, set "
                "data.class_from=folder or data.class_from=name."
            )
        else:  # Its values number the objects of that class.
            yield from (cropped(name, mask.codes == code) for code in drawn)


def are_binary(paths: list[str]) -> bool:
    """Whether a few of these masks, from first to last, hold one value besides 0."""
    values: set[int] = set()
    for path in paths[:: -(-len(paths) // _SAMPLES)]:
        with suppress(UserError):  # The scan names damaged files.
            _, levels, cut = _levels(load_mask(path, Decoding()))
            values.update([] if cut else levels.tolist())
    return len(values - {0}) <= 1


def class_in(text: str, beside: str = "") -> str:
    """What is left of a name without the parts of `beside`, words such as "mask", and object numbers."""
    parts, known = SEPARATORS.split(text), SEPARATORS.split(folded(beside))
    kept = []
    for before, part in zip(["", *parts], parts, strict=False):
        if folded(part) in known:
            known.remove(folded(part))
        elif number := re.fullmatch(r"class(\d+)", folded(before + part) if part.isdigit() else folded(part)):
            kept.append(f"class {number[1]}")
        elif any(word not in _NO_NAMES and not word.isdigit() for word in words_of(part)):
            kept.append(part)
    return " ".join(kept)


def _from_name(match: Match) -> str:
    name = class_in(match.mask.stem, match.images[0].stem)
    return re.sub(r"(?<=[^\d ])\d+$", "", name) if match.is_object else name  # cell1 and cell2 are cells.


def _from_folder(match: Match, beside: str = "") -> str:
    for part in reversed(match.mask.folder.path.split("/")):
        if match.is_object and part == match.images[0].stem:
            continue
        is_numbered = part.isdigit() and part not in beside.split("/")
        if name := part if is_numbered else class_in(part, beside.replace("/", " ")):
            return name
    return ""


def _as_classes(names: dict[Match, str], tree: Tree) -> dict[Match, str]:
    """The masks, if each holds one class. One such as BIDS's axonmyelin only repeats the others."""
    files = grouped((name, tree.path(match.mask.file)) for match, name in names.items())
    if not 2 <= len(files) <= _MAX_CLASSES or "" in files:
        return {}
    combined = set()
    for name, paths in files.items():
        if not are_binary(paths):
            if sum(other in name for other in files) < 3:
                return {}
            combined.add(name)
    return {match: name for match, name in names.items() if name not in combined}


def _only_numbered(names: dict[Match, str]) -> bool:
    """As batch1 and batch2."""
    stripped = {re.sub(r"\d", "", name) for name in names.values()}
    return len(stripped) == 1 and stripped != {"class "}


def name_classes(
    matches: list[Match], by_prefix: list[Match], choice: str, tree: Tree, notes: Notes
) -> dict[Match, str]:
    """The class of each mask, or nothing if the masks' values are the classes."""
    if choice == "auto" and (listed := _listed_classes(matches, tree)):
        return listed
    by_prefix = [m for m in by_prefix if rank(word for word in m.mask.marker if word != "class") <= 0]
    prefixed = {match.mask for match in by_prefix}
    both = by_prefix + [match for match in matches if match.mask not in prefixed]
    if choice in ("folder", "name"):
        names = {match: (_from_folder if choice == "folder" else _from_name)(match) for match in both}
        if lacking := [match.mask.file for match, name in names.items() if not name]:
            raise UserError(
                f"data.class_from={choice}, but the {choice} of {some(lacking, 3)} tells no class. "
                "Rename such masks, or leave them out with data.exclude."
            )
    elif choice == "auto":
        choice, names = _guess(matches, both, tree, notes)
    elif choice == "values":
        return {}
    else:
        raise UserError(
            f"data.class_from={choice} does not apply to mask files. Use auto, folder, name or values."
        )
    if names:
        notes.guess(
            f"Each mask holds one class, which its {choice} tells: {some(sorted(set(names.values())), 8)} "
            "(data.class_from). data.remap=foreground makes them one class."
        )
        if combined := [match.mask.file for match in both if match not in names and choice == "name"]:
            notes.guess(f"Skipped, as they combine those classes: masks like {combined[0]}.")
    return names


def _guess(matches: list[Match], both: list[Match], tree: Tree, notes: Notes) -> tuple[str, dict[Match, str]]:
    names = {m: _from_name(m) if m.mask.stem != m.images[0].stem else "" for m in both}
    # A name that each object has to itself is an identifier.
    recur = 2 * len(set(names.values())) <= len(names) or len(names) <= 4
    if recur and not any(rank(m.mask.marker) > 0 for m in both[:50]) and (kept := _as_classes(names, tree)):
        return "name", kept
    if len({match.mask.folder for match in matches if not match.is_object}) < 2:
        return "", {}
    examples = {(match.mask.folder, match.images[0].folder): match for match in matches}
    own = {folders: _from_folder(match, folders[1].path) for folders, match in examples.items()}
    names = {match: own[match.mask.folder, match.images[0].folder] for match in matches}
    # masks/cat and masks/dog. Of "lung masks" and "infection masks", either may be the one that is wanted.
    nested = all(mask.role == "mask" and not role_of(mask.path.rpartition("/")[2]) for mask, _ in own)
    overlap = max(Counter(match.images[0] for match in matches).values()) > 1
    if nested and (overlap or not _only_numbered(names)) and (kept := _as_classes(names, tree)):
        return "folder", kept
    own = {folders: _from_folder(match) for folders, match in examples.items()}
    names = {match: own[match.mask.folder, match.images[0].folder] for match in matches}
    if not overlap and not _only_numbered(names) and _as_classes(names, tree):
        notes.guess(
            f"The masks in the folders {some(sorted(set(names.values())))} are read as one set of labels. "
            "If each folder is a class, set data.class_from=folder."
        )
    return "", {}


def _darwin_classes(path: str) -> dict[str, str]:
    """Each mask's class, if this is the table that V7 Darwin exports."""
    if not find_header(head(path), _DARWIN_TITLES.issubset):
        return {}
    titles, rows = read_table(path, _DARWIN_TITLES.issubset)
    mask, name = (list(map(squeezed, titles)).index(title) for title in ("maskid", "classname"))
    end = None if name == len(titles) - 1 else name + 1  # It does not quote a last cell that holds a comma.
    return {folded(cells[mask]): ", ".join(filter(None, cells[name:end])) for cells in rows.values()}


def _listed_classes(matches: list[Match], tree: Tree) -> dict[Match, str]:
    """The class of each object's file, if a table beside the masks' folder lists them."""
    files = tree.with_suffix(".csv") if any(match.is_object for match in matches) else []
    tables = {file: rows for file in files if (rows := _darwin_classes(tree.path(file)))}
    tree.used.update(tables)
    by_place = {tree.files[file][0]: rows for file, rows in tables.items()}
    names = {}
    for match in matches if tables else ():
        name = by_place.get(match.mask.folder.path.rpartition("/")[0], {}).get(folded(match.mask.stem))
        if not name:
            raise UserError(f"{tree.path(min(tables))} gives no class for {match.mask.file}. Add its row.")
        names[match] = clean_name(name)
    return names
