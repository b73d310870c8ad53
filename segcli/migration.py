"""Brings what an earlier release stored to today's form. Nothing else knows the earlier forms."""

from copy import deepcopy
from typing import Any

FORMAT = 2
"""That of checkpoints. Exports store the same `spec`."""


def migrate(description: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's description, or an export's as `{"spec": ...}`. One of today's comes back as it is."""
    if "listing" in description["spec"]:
        return description
    # Format 1 stored no list. It knew at most its validation images, and the rules that it read by.
    spec = {
        key: value for key, value in description["spec"].items() if key not in ("revision", "uncorrected")
    }
    spec["listing"] = [["", "", "val", key, ""] for key in spec.pop("held_out", ())]
    migrated = deepcopy(description) | {"spec": spec}
    if "config" in migrated and migrated["config"]["model"]["name"] == "dinov2" and spec["channels"] > 3:
        migrated["config"]["model"]["encoder_bands"] = 3  # It saw no others then.
    return migrated
