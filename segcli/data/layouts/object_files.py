"""Masks that come several to an image: named after it, or in a folder that is named after it."""

import re
from collections import defaultdict
from dataclasses import replace

from segcli.data.classes.tables import clean_name
from segcli.data.formats.csv_table import find_header, read_table, squeezed
from segcli.data.io.text import head
from segcli.data.layouts.keys import Entry, Match, by_folder, distance, images_in, nearest
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import folded
from segcli.errors import UserError

SEPARATORS = re.compile(r"[\s_.()-]+")
_DARWIN_TITLES = {"maskid", "classname"}


def _by_stem(images: list[Entry]) -> dict[str, list[Entry]]:
    index = defaultdict(list)
    for image in images:
        index[folded(image.stem)].append(image)
    return index


def match_by_prefix(entries: list[Entry], images: list[Entry]) -> list[Match]:
    """Masks that are named as their image and then something more, as in x-cat-0.png."""
    by_stem, matches = _by_stem(images), []
    for mask in entries:
        stem = folded(mask.stem)
        for cut in reversed([found.start() for found in SEPARATORS.finditer(stem)]):
            named = by_stem.get(stem[:cut], ())
            near = (image for image in named if mask.folder.role == "mask" or image.folder is mask.folder)
            if found := nearest(mask, {image: distance(mask.folder, image.folder) for image in near}):
                matches += found
                break
    return matches


def is_numbered(match: Match) -> bool:
    """Whether the mask is x_00001.png or x_object1.png, and no photo's copy such as `x (1).png`."""
    rest = folded(match.mask.stem).removeprefix(folded(match.images[0].stem))
    found = re.fullmatch(r"[\W_]+(?:(mask|object|obj|inst|instance)[\W_]*)?\d+\)?", rest)
    return found is not None and (match.mask.folder.role == "mask" or found[1] is not None)


def match_by_folder(masks: list[Entry], images: list[Entry], by_name: list[Match]) -> list[Match]:
    """masks/x/0.png and x/masks/f00d.png, unless the files' own names explain them better."""
    by_stem, matches = _by_stem(images), []
    twins = {match.mask.folder for match in by_name if match.distance <= 1}
    counted_up = True
    for folder, group in by_folder(masks).items():
        name = next((part for part in reversed(folded(folder.path).split("/")) if part in by_stem), None)
        if name is None or folder in twins:
            continue
        outer = replace(folder, place=_without(folder.place, name), area=_without(folder.area, name))
        gaps = {
            image: distance(folder if name in image.folder.area else outer, image.folder)
            for image in by_stem[name]
        }
        matches += [
            replace(match, mask=mask, is_object=True) for match in nearest(group[0], gaps) for mask in group
        ]
        counted_up &= all(mask.stem.isdecimal() and int(mask.stem) <= len(group) for mask in group)
    # In masks/1/7.png, 1 may be a class and 7 the image. Objects are counted up from 0 or 1.
    taken = {match.mask for match in matches}
    others = [match for match in by_name if match.mask in taken]
    if images_in(others) > images_in(matches) and (not counted_up or images_in(others) == len(images)):
        return []
    return matches


def _without(words: tuple[str, ...], name: str) -> tuple[str, ...]:
    return tuple(word for word in words if word != name)


def _darwin_classes(path: str) -> dict[str, str]:
    """Each mask's class, if this is the table that V7 Darwin exports."""
    if not find_header(head(path), _DARWIN_TITLES.issubset):
        return {}
    titles, rows = read_table(path, _DARWIN_TITLES.issubset)
    mask, name = (list(map(squeezed, titles)).index(title) for title in ("maskid", "classname"))
    end = None if name == len(titles) - 1 else name + 1  # It does not quote a last cell that holds a comma.
    return {folded(cells[mask]): ", ".join(filter(None, cells[name:end])) for cells in rows.values()}


def listed_classes(matches: list[Match], tree: Tree) -> dict[Match, str]:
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
