"""Pairs masks with images: by a key that their names share, by the image's name, or by their looks."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from segcli.data.grouping import grouped
from segcli.data.io.bands import bands_of
from segcli.data.io.decoding import LOSSY_SUFFIXES, Decoding, decode
from segcli.data.layouts.entries import UNRELATED, Entry, Folder, distance
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import MASK_WORDS, SEPARATORS, VISUALISATION_WORDS, folded
from segcli.data.notes import Notes
from segcli.errors import UserError
from segcli.wording import some

_ENDING = re.compile(r"(.+?)([ _.-]+[^\W\d_]+)")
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


def per_folder(entries: Iterable[Entry]) -> dict[Folder, list[Entry]]:
    return grouped((entry.folder, entry) for entry in entries)


class Matcher:
    """Each way of matching leads from a mask to the key of its image. The nearest images of that key win."""

    def __init__(self, images: list[Entry], reach: int = UNRELATED - 1) -> None:
        self._images, self._reach, self._index = images, reach, cache(self._indexed)

    def _indexed(self, keys: Keys) -> dict[Hashable, list[Entry]]:
        """Images under their key, and also with their place, since many folders may hold the same names."""
        return grouped(
            (place, image)
            for folder, images in per_folder(self._images).items()
            for image, key in zip(images, keys(images), strict=True)
            for place in ((key, folder.split, folder.place), (key,))
        )

    def _named(self, stem: str) -> list[Entry]:
        return self._index(_stems).get((stem,), [])

    def by_key(self, masks: list[Entry]) -> list[Match]:
        return [match for group in per_folder(masks).values() for match in self._by_best_rule(group)]

    def _by_best_rule(self, masks: list[Entry]) -> list[Match]:
        """The one that pairs the most images with the masks of this folder."""
        best, best_score, folder = list[Match](), (0, 0), masks[0].folder
        for mask_keys, image_keys in _RULES + _LOOSE_RULES:
            # A loose rule must not find a partner for a mask whose image is merely missing.
            is_loose = (mask_keys, image_keys) in _LOOSE_RULES
            if best_score[0] == len(masks) or (is_loose and best_score[0] > len(masks) / 2):
                break
            index, matches = self._index(image_keys), []
            for mask, key in zip(masks, mask_keys(masks), strict=True):
                images = index.get((key, folder.split, folder.place)) or index.get((key,), [])
                matches += _nearest(mask, {i: distance(folder, i.folder) for i in images}, self._reach)
            for match in (match for match in matches if len(match.images) > 1):
                top = max(_merit(image, match.mask) for image in match.images)
                match.images = [image for image in match.images if _merit(image, match.mask) == top]
            score = (images_in([match for match in matches if len(match.images) == 1]), len(matches))
            if score > best_score:
                best, best_score = matches, score
        return best

    def by_prefix(self, masks: list[Entry]) -> list[Match]:
        """Masks that are named as their image and then something more, as in x-cat-0.png."""
        matches = []
        for mask in masks:
            stem, folder = folded(mask.stem), mask.folder
            for cut in reversed(list(SEPARATORS.finditer(stem))):
                near = (
                    i for i in self._named(stem[: cut.start()]) if folder.role == "mask" or i.folder is folder
                )
                if found := _nearest(mask, {image: distance(folder, image.folder) for image in near}):
                    matches += found
                    break
        return matches

    def by_folder(self, masks: list[Entry], by_key: list[Match]) -> list[Match]:
        """masks/x/0.png and x/masks/f00d.png, unless the files' own names explain them better."""
        twins = {match.mask.folder for match in by_key if match.distance <= 1}
        matches, counted_up = [], True
        for folder, group in per_folder(masks).items():
            name = next(filter(self._named, reversed(folded(folder.path).split("/"))), None)
            if name is None or folder in twins:
                continue
            place, area = (tuple(w for w in words if w != name) for words in (folder.place, folder.area))
            outer = replace(folder, place=place, area=area)
            gaps = {
                i: distance(folder if name in i.folder.area else outer, i.folder) for i in self._named(name)
            }
            matches += [replace(match, is_object=True) for mask in group for match in _nearest(mask, gaps)]
            counted_up &= all(mask.stem.isdecimal() and int(mask.stem) <= len(group) for mask in group)
        # In masks/1/7.png, 1 may be a class and 7 the image. Objects are counted up from 0 or 1.
        taken = {match.mask for match in matches}
        others = images_in([match for match in by_key if match.mask in taken])
        return (
            [] if others > images_in(matches) and (not counted_up or others == len(self._images)) else matches
        )

    def by_looks(self, tree: Tree) -> list[Match]:
        """Among themselves, as x.jpg and x.png or 1.png and 1_L.png. The kind most like a mask wins."""
        kinds = defaultdict(list)
        for entry in self._images:
            ending = _ENDING.fullmatch(stem := folded(entry.stem))
            if ending and ending[2].strip(" _.-") not in VISUALISATION_WORDS and self._named(ending[1]):
                kinds[ending[2], entry.suffix].append(Match(entry, self._named(ending[1]), 0))
            elif entry.suffix not in LOSSY_SUFFIXES and len(namesakes := self._named(stem)) > 1:
                kinds["", entry.suffix].append(Match(entry, [e for e in namesakes if e is not entry], 0))
        for (ending_text, _), matches in sorted(kinds.items(), key=lambda kind: -len(kind[1])):
            beside_jpeg = not ending_text and all(m.images[0].suffix in LOSSY_SUFFIXES for m in matches)
            if beside_jpeg or any(_is_plainer(match, tree) for match in matches[:3]):
                return matches
        return []


def _nearest(mask: Entry, gaps: dict[Entry, int | None], reach: int = UNRELATED - 1) -> list[Match]:
    """The match with the images at the least distance, if that is within reach."""
    gap = min((gap for gap in gaps.values() if gap is not None), default=reach + 1)
    return [Match(mask, [image for image in gaps if gaps[image] == gap], gap)] if gap <= reach else []


def _merit(image: Entry, mask: Entry) -> tuple[bool, bool, bool, bool, bool]:
    return (
        image.folder is mask.folder,
        "depth" not in image.marker + image.folder.kind,
        image.folder.role == "image",
        image.stem == mask.stem,
        image.stem in mask.stem,
    )


def _is_plainer(match: Match, tree: Tree) -> bool:
    try:
        (mask_levels, mask_flat), (image_levels, image_flat) = (
            _plainness(tree.path(entry.file)) for entry in (match.mask, match.images[0])
        )
    except UserError:
        return False
    return mask_levels < min(image_levels, 64) or mask_flat > max(0.8, image_flat + 0.1)


def _plainness(path: str) -> tuple[int, float]:
    """The number of levels, and the share of pixels that equal their neighbour."""
    pixels = bands_of(decode(path, Decoding()))
    rows = pixels[:: max(1, len(pixels) // 256)]
    return len(np.unique(rows)), np.count_nonzero(rows[:, 1:] == rows[:, :-1]) / rows.size
