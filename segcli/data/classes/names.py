"""The one rule by which class names are matched, and which class is the background."""

from collections.abc import Sequence

from segcli.data.classes.tables import UNNAMED_BACKGROUND, class_key, is_background
from segcli.data.spec import IGNORE, DataSpec


def find_class(name: str, names: Sequence[str]) -> int | None:
    """The place of that very name, or else of another spelling of it."""
    if name in names:
        return names.index(name)
    key = class_key(name)
    return next((index for index, other in enumerate(names) if class_key(other) == key), None)


def background_of(spec: DataSpec) -> int | None:
    """The class of that name, or among unnamed classes that of 0 or black. A street scene has none."""
    index = find_class("background", spec.classes)
    if index is None and (spec.labels.numbered or not spec.labels.named):
        index = spec.labels.class_of(0)
    return None if index == IGNORE else index


def class_names(spec: DataSpec) -> list[str]:
    """With the background under a name by which it is known as that."""
    background = background_of(spec)
    return [
        UNNAMED_BACKGROUND if index == background and not is_background(name) else name
        for index, name in enumerate(spec.classes)
    ]


def class_in(spec: DataSpec, name: str) -> int | None:
    """A model's class of that name. Its background also answers to `background`."""
    index = find_class(name, spec.classes)
    return background_of(spec) if index is None and is_background(name) else index


def match_classes(spec: DataSpec, other: DataSpec) -> list[int | None]:
    """For each class of `spec`, its index in `other`."""
    matches = [class_in(other, name) for name in spec.classes]
    if (background := background_of(spec)) is not None and matches[background] is None:
        matches[background] = background_of(other)
    return matches
