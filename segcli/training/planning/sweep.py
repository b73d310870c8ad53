"""Expands `KEY=a,b` into every combination, and ranks the runs that come of it."""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from segcli import checkpoint, console
from segcli.config import flatten
from segcli.config.values import SWEEP_CALLS, as_typed
from segcli.errors import UserError, first_line
from segcli.evaluation.intervals import leading
from segcli.evaluation.several_runs import on_the_same_images
from segcli.files import expand_home

MAX_RUNS = 10_000


def _alternatives(text: str) -> list[str]:
    """Those of Hydra's `range` or `choice`, or else the parts between commas outside brackets and quotes."""
    if text.startswith(SWEEP_CALLS):
        from hydra.core.override_parser.overrides_parser import OverridesParser
        from hydra.errors import HydraException

        try:
            values = OverridesParser.create().parse_override(f"key={text}").sweep_string_iterator()
            return list(itertools.islice(values, MAX_RUNS + 1))
        except (HydraException, ValueError) as error:
            raise UserError(f"{text} is no sweep: {first_line(error)}. Write a,b or range(3).") from None
    if len(text) > 1 and text[0] in "'\"":
        return re.findall(r"""'.*?'(?=,|$)|".*?"(?=,|$)|[^,]+""", text)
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
    parts = (override.partition("=") for override in overrides)
    return _named([[key + equals + value for value in _alternatives(text)] for key, equals, text in parts])


def combinations_of(fixed: Sequence[str], choices: Mapping[str, Sequence[Any]]) -> dict[str, list[str]]:
    """As `combinations`, for lists of values from Python."""
    if not isinstance(choices, Mapping):
        raise UserError(f"The choices are {choices!r}. Give a dict, such as {{'train.lr': [1e-3, 1e-2]}}.")
    for key, values in choices.items():
        if isinstance(values, str) or not isinstance(values, Sequence):
            raise UserError(f"The choices for {key} are {values!r}. Give a list of values.")
    varied = [[f"{key}={as_typed(value)}" for value in values] for key, values in choices.items()]
    return _named([*([setting] for setting in fixed), *varied])


def _named(choices: list[list[str]]) -> dict[str, list[str]]:
    if not 0 < math.prod(map(len, choices)) <= MAX_RUNS:
        raise UserError(f"A sweep takes from 1 to {MAX_RUNS:,} runs. Check its lists of values.")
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


def rank(paths: Sequence[Path]) -> list[Entry]:
    """The runs by the validation score of their best checkpoints, highest first."""
    entries = []
    for run in itertools.chain.from_iterable(map(_runs_in, paths)):
        saved = checkpoint.load(run)
        entries.append(Entry(str(run), saved.step, saved.scores, flatten(saved.config)))
    keys = _differing([entry.settings for entry in entries])
    entries = [replace(entry, settings={key: entry.settings[key] for key in keys}) for entry in entries]
    return sorted(entries, key=lambda entry: -(entry.scores.get(leading(entry.scores)) or 0))


def compared(paths: Sequence[Path]) -> list[dict[str, Any]]:
    """Best first, scored anew on the same images. Runs of other classes or splits keep their own scores."""
    entries = [asdict(entry) for entry in rank(paths)]
    try:
        results = on_the_same_images([Path(entry["run"]) for entry in entries], None, None)
    except UserError as error:
        console.warn(f"These runs' scores do not compare. {error}")
        return entries
    entries = [entry | result for entry, result in zip(entries, results, strict=True)]
    return sorted(entries, key=lambda entry: -(entry["scores"][leading(entry["scores"])] or 0))


def _runs_in(path: Path) -> list[Path]:
    """The runs below a folder such as a sweep's or `runs`, or else the path itself."""
    folder, names = expand_home(path), (checkpoint.BEST, checkpoint.LAST)
    with suppress(OSError):  # loading the path reports it
        for depth in (0, 2):
            patterns = ["*/" * level + name for level in range(depth + 1) for name in names]
            if found := {file.parent for pattern in patterns for file in folder.glob(pattern)}:
                return sorted(found)
    return [path]


def _differing(runs: Sequence[dict[str, Any]]) -> list[str]:
    """Different models differ in most of their settings, so those count only between runs of one model."""

    def follows_from_name(key: str) -> bool:
        return key.startswith("model.") and key != "model.name"

    return [
        key
        for key in runs[0]
        if any(
            one[key] != other[key]
            and (one["model.name"] == other["model.name"] or not follows_from_name(key))
            for one, other in itertools.combinations(runs, 2)
        )
    ]
