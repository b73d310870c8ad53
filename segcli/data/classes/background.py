"""Which class holds no objects."""

from segcli.data.classes.tables import UNNAMED_BACKGROUND, is_background
from segcli.data.spec import IGNORE, DataSpec


def background_of(spec: DataSpec) -> int | None:
    """The class of that name, or among unnamed classes that of 0 or black. A street scene has none."""
    named = (index for index, name in enumerate(spec.classes) if is_background(name))
    index = next(named, None if spec.labels.named else spec.labels.class_of(0))
    return None if index == IGNORE else index


def class_names(spec: DataSpec) -> list[str]:
    """With the background under a name by which it is known as that."""
    background = background_of(spec)
    return [
        UNNAMED_BACKGROUND if index == background and not is_background(name) else name
        for index, name in enumerate(spec.classes)
    ]
