"""How long files take for an image."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

MIN_TURNS, MAX_TURNS, ENOUGH_SECONDS = 1, 25, 0.5


@torch.no_grad()
def median_seconds(
    runs: Sequence[Callable[[Any], object]], image: Any, turns: int | None = None
) -> list[float]:
    """The runs take turns, so that a busy machine slows them alike. The first turn only warms them up."""

    def turn() -> list[float]:
        times = []
        for run in runs:
            started = time.perf_counter()
            run(image)
            times.append(time.perf_counter() - started)
        return times

    affordable = int(ENOUGH_SECONDS / sum(turn()))
    measured = [turn() for _ in range(turns or min(max(affordable, MIN_TURNS), MAX_TURNS))]
    return [statistics.median(times) for times in zip(*measured, strict=True)]
