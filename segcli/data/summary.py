"""What a check found, as plain values."""

from typing import Any

from segcli.data.dataset import Dataset
from segcli.data.notes import Notes


def summary(dataset: Dataset | None, notes: Notes, list_files: bool = False) -> dict[str, Any]:
    """The same fields whether or not the data could be read."""
    return {
        "layout": dataset.layout if dataset else None,
        "channels": dataset.spec.channels if dataset else None,
        "classes": list(dataset.spec.classes) if dataset else [],
        "colors": [list(color) for color in dataset.spec.colors] if dataset else [],
        "splits": {
            name: {
                "images": len(split),
                "pixels": split.class_pixels.sum(0).tolist(),
                "ignored": int(split.ignored.sum()),
                **({"files": split.names} if list_files else {}),
            }
            for name, split in (dataset.splits if dataset else {}).items()
        },
        "guesses": notes.guesses,
        "warnings": notes.warnings,
        "problems": notes.problems,
    }
