"""What a check found, as plain values."""

from typing import Any

from segcli.data.dataset import Dataset
from segcli.data.loading import Split
from segcli.data.notes import Notes


def object_count(split: Split) -> int | None:
    """None where the labels hold only classes."""
    counts = [sample.object_count for sample in split.samples if sample.object_count is not None]
    return sum(counts) if any(counts) else None


def summary(dataset: Dataset | None, notes: Notes, list_files: bool = False) -> dict[str, Any]:
    """The same fields whether or not the data could be read."""
    return {
        "layout": dataset.layout if dataset else None,
        "channels": dataset.spec.channels if dataset else None,
        "classes": list(dataset.spec.classes) if dataset else [],
        "colors": [list(color) for color in dataset.spec.colors] if dataset else [],
        "instances": dataset.spec.instances if dataset else None,
        "splits": {
            name: {
                "images": len(split),
                "pixels": split.class_pixels.sum(0).tolist(),
                "ignored": int(split.ignored.sum()),
                "objects": object_count(split),
                **({"files": split.names} if list_files else {}),
            }
            for name, split in (dataset.splits if dataset else {}).items()
        },
        "guesses": notes.guesses,
        "warnings": notes.warnings,
        "problems": notes.problems,
    }
