"""Expands `KEY=a,b` into every combination, and ranks the runs that come of it."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segcli import checkpoint
from segcli.config import flatten


def _alternatives(text: str) -> list[str]:
    """Split at the commas that are outside brackets and quotes."""
    if len(text) > 1 and text[0] in "'\"":
        quoted = re.findall(r"""'[^']*'|"[^"]*"|[^,]+""", text)
        return quoted
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def combinations(overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each combination's settings, by a folder name that shows the values that vary."""
    choices = []
    for override in overrides:
        key, equals, text = override.partition("=")
        choices.append([key + equals + value for value in _alternatives(text)])
    runs = {}
    for number, chosen in enumerate(itertools.product(*choices), 1):
        varied = [setting for setting, options in zip(chosen, choices, strict=True) if len(options) > 1]
        runs[re.sub(r"[^\w.=-]+", "_", "_".join([str(number), *varied]))[:100]] = list(chosen)
    return runs


@dataclass(frozen=True)
class Entry:
    run: str
    step: int
    scores: dict[str, float | None]
    settings: dict[str, Any]  # only those in which the runs differ


def rank(runs: Sequence[Path]) -> list[Entry]:
    """The runs by the validation mIoU of their best checkpoints, highest first."""
    entries = []
    for run in runs:
        saved = checkpoint.load(run)
        entries.append(Entry(str(run), saved.step, saved.scores, flatten(saved.config)))
    differing = [key for key in entries[0].settings if len({repr(e.settings[key]) for e in entries}) > 1]
    if "model.name" in differing:
        # Different models differ in most of their settings; those follow from the name.
        by_model = [
            [e for e in entries if e.settings["model.name"] == name]
            for name in {e.settings["model.name"] for e in entries}
        ]
        differing = [
            key
            for key in differing
            if key == "model.name"
            or not key.startswith("model.")
            or any(len({repr(e.settings[key]) for e in same}) > 1 for same in by_model)
        ]
    entries = [Entry(e.run, e.step, e.scores, {key: e.settings[key] for key in differing}) for e in entries]
    return sorted(entries, key=lambda entry: -(entry.scores.get("mean_iou") or 0))
