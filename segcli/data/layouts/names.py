"""Finds what a list or a table means by a name, among paths that it may write otherwise."""

import re
from collections import defaultdict
from collections.abc import Iterable

from segcli.data.io.decoding import IMAGE_SUFFIXES
from segcli.data.layouts.tree import parts_of
from segcli.data.layouts.words import folded


def _parts(path: str) -> list[str]:
    """Its folders, and its name without the suffix of a picture."""
    path = folded(path.strip().replace("\\", "/")).removeprefix("./")
    return (path.rpartition(".")[0] if parts_of(path)[2] in IMAGE_SUFFIXES else path).split("/")


class Names:
    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = [folded(path).replace("\\", "/") for path in paths]
        self._places: dict[object, list[int]] = defaultdict(list)
        for place, path in enumerate(self._paths):
            parts = _parts(path)
            numbers = re.findall(r"\d{1,100}", parts[-1])
            endings = (tuple(parts[start:]) for start in range(len(parts)))
            for key in (path, *endings, *(map(int, numbers) if len(numbers) == 1 else ())):
                self._places[key].append(place)

    def find(self, text: str, source: str = "", by_number: bool = True) -> set[int]:
        """The places of the paths that end most like the text, or else that hold just its number.

        Of several, those that share the most folders with the text and with `source`, the file that it is in.
        """
        parts = _parts(text)
        keys: list[object] = [folded(text), *(tuple(parts[start:]) for start in range(len(parts)))]
        keys += [int(parts[-1])] if by_number and re.fullmatch(r"\d{1,100}", parts[-1]) else []
        found = next(filter(None, map(self._places.get, keys)), [])
        clues = {*parts[:-1], *folded(source).split("/")}
        fits = {place: len(clues.intersection(self._paths[place].split("/"))) for place in found}
        best = max(fits.values(), default=0)
        return {place for place, fit in fits.items() if fit == best}
