"""Pairs masks with images by the key that their names share and the folders that they lie in."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

from segcli.data.layouts.tree import Tree, shared_parts
from segcli.data.layouts.words import (
    MARKER_WORDS,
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
from segcli.wording import some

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
    folders = {}
    for path, names in parts.items():
        own = names[:-1] if tuple(names[:-1]) in wrappers else names
        folders[path] = _describe(path, own, shared, containers, chosen_words)
    return folders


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


Keys = Callable[[list[Entry]], list[Hashable]]
"""Gives the keys of the files in one folder."""


def _stems(entries: list[Entry]) -> list[Hashable]:
    return [folded(entry.stem) for entry in entries]


def _cores(entries: list[Entry]) -> list[Hashable]:
    return [entry.core for entry in entries]


def _numbered_masks(entries: list[Entry]) -> list[Hashable]:
    """x_mask_1 and 21_manual1."""
    return [
        e.core[:-1] if len(e.core) > 1 and e.words[-2] in MASK_WORDS and e.words[-1].isdigit() else e.core
        for e in entries
    ]


def _constant_words(entries: list[Entry]) -> set[str]:
    """Words that nearly every name in the folder has, and which therefore identify none."""
    counts = Counter(word for entry in entries for word in set(entry.core))
    return {w for w, count in counts.items() if count >= 0.8 * len(entries) and not w.isdigit()}


def _without_constants(start: int, entries: list[Entry]) -> list[Hashable]:
    """Drops them from the word at `start` on, which counts from the end if it is negative."""
    constant = _constant_words(entries)
    return [e.core[:start] + tuple(w for w in e.core[start:] if w not in constant) or e.core for e in entries]


def _first_channels(entries: list[Entry]) -> list[Hashable]:
    """nnU-Net's x_0000, as long as there is no x_0001 to go with it."""
    single = all(entry.core[-1:] == ("0000",) for entry in entries)
    return [entry.core[:-1] if single else entry.core for entry in entries]


def _without_last_part(entries: list[Entry]) -> list[Hashable]:
    """x_S2Hand and x_LabelHand: a last part that every name in the folder ends in."""
    parts = [re.split(r"[ _.-](?=[^ _.-]*$)", folded(entry.stem)) for entry in entries]
    endings = {part[-1] for part in parts}
    constant = len(endings) == 1 and not endings.pop().isdigit()
    return [part[0] if constant else "/".join(part) for part in parts]


def _numbers(entries: list[Entry]) -> list[Hashable]:
    """The words that vary, with 7 and 0007 alike."""
    constant = _constant_words(entries) if len(entries) > 1 else set()
    return [tuple(word.lstrip("0") for word in e.core if word not in constant) or e.core for e in entries]


# (keys of masks, keys of images), from the strictest to the loosest.
_RULES: list[tuple[Keys, Keys]] = [
    (_stems, _stems),
    (_cores, _cores),
    (_numbered_masks, _cores),
    (partial(_without_constants, -1), _cores),
    (partial(_without_constants, -2), _cores),
    (partial(_without_constants, 1), partial(_without_constants, 1)),
    (_cores, partial(_without_constants, 0)),
    (_cores, _first_channels),
]
_LOOSE_RULES: list[tuple[Keys, Keys]] = [(_without_last_part, _without_last_part), (_numbers, _numbers)]


@dataclass(eq=False)
class Match:
    mask: Entry
    images: list[Entry]
    """More than one if the mask fits them equally well."""
    distance: int
    is_object: bool = False
    """Whether the mask is one of a file for each object."""

    def only_image(self, tree: Tree, notes: Notes) -> Entry:
        if len(self.images) > 1:
            notes.problems.append(
                f"{tree.path(self.mask.file)} fits {some(image.file for image in self.images)}. "
                "Choose with data.images or data.image_pattern."
            )
        return self.images[0]


def images_in(matches: list[Match]) -> int:
    return len({match.images[0] for match in matches})


def nearest(mask: Entry, gaps: dict[Entry, int | None], reach: int = UNRELATED - 1) -> list[Match]:
    """The match with the images at the least distance, if that is within reach."""
    gap = min((gap for gap in gaps.values() if gap is not None), default=reach + 1)
    return [Match(mask, [image for image in gaps if gaps[image] == gap], gap)] if gap <= reach else []


def by_folder(entries: Iterable[Entry]) -> dict[Folder, list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[entry.folder].append(entry)
    return groups


class Matcher:
    def __init__(self, images: list[Entry], reach: int) -> None:
        self._folders = by_folder(images)
        self._reach = reach
        self._indices: dict[Keys, dict[Hashable, list[Entry]]] = {}

    def match(self, masks: list[Entry]) -> list[Match]:
        return [match for group in by_folder(masks).values() for match in self._match_folder(group)]

    def _match_folder(self, masks: list[Entry]) -> list[Match]:
        """By the one rule that pairs the most images."""
        best: list[Match] = []
        best_score = (0, 0)
        for mask_keys, image_keys in _RULES + _LOOSE_RULES:
            # A loose rule must not find a partner for a mask whose image is merely missing.
            if (mask_keys, image_keys) in _LOOSE_RULES and best_score[0] > len(masks) / 2:
                break
            index = self._index(image_keys)
            matches = [
                m for pair in zip(masks, mask_keys(masks), strict=True) for m in self._best(*pair, index)
            ]
            score = (images_in([match for match in matches if len(match.images) == 1]), len(matches))
            if score > best_score:
                best, best_score = matches, score
            if score[0] == len(masks):
                break
        return best

    def _index(self, keys: Keys) -> dict[Hashable, list[Entry]]:
        if keys not in self._indices:
            index = self._indices[keys] = defaultdict(list)
            for folder, entries in self._folders.items():
                for entry, key in zip(entries, keys(entries), strict=True):
                    index[key, folder.split, folder.place].append(entry)
                    index[key, None].append(entry)
        return self._indices[keys]

    def _best(self, mask: Entry, key: Hashable, index: dict[Hashable, list[Entry]]) -> list[Match]:
        images = index.get((key, mask.folder.split, mask.folder.place)) or index.get((key, None), [])
        matches = nearest(mask, {image: distance(mask.folder, image.folder) for image in images}, self._reach)
        if matches and len(images := matches[0].images) > 1:
            best = max(_merit(image, mask) for image in images)
            matches[0].images = [image for image in images if _merit(image, mask) == best]
        return matches


def _merit(image: Entry, mask: Entry) -> tuple[bool, bool, bool, bool, bool]:
    return (
        image.folder is mask.folder,
        "depth" not in image.marker + image.folder.kind,
        image.folder.role == "image",
        image.stem == mask.stem,
        image.stem in mask.stem,
    )
