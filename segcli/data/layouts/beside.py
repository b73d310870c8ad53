"""Masks that lie beside their images with no word to mark them: x.jpg + x.png, or 1.png + 1_L.png."""

import re
from collections import defaultdict

import numpy as np

from segcli.data.io.bands import bands_of
from segcli.data.io.decoding import LOSSY_SUFFIXES, Decoding, decode
from segcli.data.layouts.keys import Entry, Match
from segcli.data.layouts.tree import Tree
from segcli.data.layouts.words import VISUALISATION_WORDS, folded
from segcli.errors import UserError

_ENDING = re.compile(r"(.+?)([ _.-]+[^\W\d_]+)")


def match_beside(entries: list[Entry], tree: Tree) -> list[Match]:
    """Matches within one folder. Of each kind of companion file, the one most like a mask wins."""
    by_stem = defaultdict(list)
    for entry in entries:
        by_stem[folded(entry.stem)].append(entry)
    kinds = defaultdict(list)
    for entry in entries:
        stem = folded(entry.stem)
        ending = _ENDING.fullmatch(stem)
        if ending and ending[2].strip(" _.-") not in VISUALISATION_WORDS and ending[1] in by_stem:
            kinds[ending[2], entry.suffix].append(Match(entry, by_stem[ending[1]], 0))
        elif entry.suffix not in LOSSY_SUFFIXES and len(by_stem[stem]) > 1:
            kinds["", entry.suffix].append(Match(entry, [e for e in by_stem[stem] if e is not entry], 0))
    for (ending_text, _), matches in sorted(kinds.items(), key=lambda kind: -len(kind[1])):
        beside_jpeg = not ending_text and all(m.images[0].suffix in LOSSY_SUFFIXES for m in matches)
        if beside_jpeg or any(_is_plainer(match, tree) for match in matches[:3]):
            return matches
    return []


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
