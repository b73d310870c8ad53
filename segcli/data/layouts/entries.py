"""What a picture's folder and name say about its role, and how near two folders are."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from segcli.data.layouts.tree import Tree, shared_parts
from segcli.data.layouts.words import (
    MARKER_WORDS,
    SPLIT_WORDS,
    folded,
    rank,
    role_of,
    split_of,
    split_words,
    words_of,
)

Words = tuple[str, ...]
UNRELATED = 6
_PLAIN_MASK_WORDS = frozenset({"mask", "masks", "label", "labels", "annotation", "annotations", "gt"})


@dataclass(eq=False)
class Folder:
    path: str
    role: str | None
    split: str | None
    kind: Words
    """The words of the folder name that gave the role, and any ranked words below it."""
    place: Words
    """The path without the words for roles and splits."""
    area: Words
    """The path without the folders that have such words."""


def _describe_folders(paths: Iterable[str], chosen_words: frozenset[str]) -> dict[str, Folder]:
    parts = {path: path.split("/") if path else [] for path in paths}
    shared = shared_parts(*parts.values())
    # In crack_segmentation/{train,trainannot}, the outer name says nothing about roles.
    containers = {
        tuple(names[:depth])
        for names in parts.values()
        for depth in range(len(names))
        if role_of(names[depth]) or depth < shared
    }
    wrappers = _wrapped_masks(parts.values(), shared)
    own = {path: names[:-1] if tuple(names[:-1]) in wrappers else names for path, names in parts.items()}
    return {path: _describe(path, names, shared, containers, chosen_words) for path, names in own.items()}


def _wrapped_masks(paths: Iterable[list[str]], shared: int) -> set[Words]:
    """Mask folders that hold nothing but a folder named like images, as Keras and iSAID have it."""
    inner_roles = defaultdict(set)
    for names in paths:
        for depth in range(shared + 1, len(names) + 1):
            words = set(words_of(names[depth - 1])).difference(SPLIT_WORDS)
            if words & _PLAIN_MASK_WORDS and words <= MARKER_WORDS:
                inner_roles[tuple(names[:depth])].add(tuple(map(role_of, names[depth:])))
    return {folder for folder, roles in inner_roles.items() if roles == {("image",)}}


def _describe(
    path: str, names: list[str], shared: int, containers: set[Words], chosen: frozenset[str]
) -> Folder:
    role = None
    kind: Words = ()
    place: list[str] = []
    area: list[str] = []
    for depth, name in enumerate(names[shared:], shared + 1):
        words, own_role, splits = words_of(name), role_of(name), split_words(name)
        if own_role and (depth == len(names) or tuple(names[:depth]) not in containers):
            role, kind = own_role, tuple(word for word in words if word not in splits)
        elif rank(words):
            kind += words
        if own_role or splits or rank(words) or not chosen.isdisjoint(words):
            place += [w for w in words if w not in MARKER_WORDS and w not in splits and w not in chosen]
        else:
            place.append(folded(name))
            area.append(folded(name))
    split = split_of("/".join(names[shared:])) or split_of(path)
    return Folder(path, role, split, kind, tuple(place), tuple(area))


def _within(short: Words, long: Words) -> bool:
    rest = iter(long)
    return all(word in rest for word in short)


def distance(mask: Folder, image: Folder) -> int | None:
    """0 for twin folders, more the less they have in common, and None across splits."""
    if mask.split and image.split and mask.split != image.split:
        return None
    one_sided = mask.split != image.split
    if mask.place == image.place:
        return 0 + one_sided
    if mask.area == image.area:
        return 2 + one_sided
    if _within(mask.area, image.area) or _within(image.area, mask.area):
        return 4 + one_sided
    return UNRELATED


@dataclass(eq=False)
class Entry:
    file: str
    folder: Folder
    stem: str
    suffix: str
    bands: tuple[str, ...] = ()
    """The files of an image that has one for each band."""

    @cached_property
    def words(self) -> Words:
        return words_of(self.stem)

    @cached_property
    def marker(self) -> Words:
        return tuple(word for word in self.words if word in MARKER_WORDS)

    @cached_property
    def core(self) -> Words:
        """The name without words like mask and image, or a last word like training."""
        core = tuple(word for word in self.words if word not in MARKER_WORDS)
        return core[:-1] if len(core) > 1 and core[-1] in SPLIT_WORDS else core


def entries_of(tree: Tree, files: list[str], chosen_words: frozenset[str] = frozenset()) -> list[Entry]:
    folders = _describe_folders({tree.files[file][0] for file in files}, chosen_words)
    return [Entry(file, folders[tree.files[file][0]], *tree.files[file][1:]) for file in files]
