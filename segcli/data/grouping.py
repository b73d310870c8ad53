"""Sorts things into lists by a key."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


def grouped(keyed: Iterable[tuple[Key, Item]]) -> defaultdict[Key, list[Item]]:
    groups = defaultdict(list)
    for key, item in keyed:
        groups[key].append(item)
    return groups
